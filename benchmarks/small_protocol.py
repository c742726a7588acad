"""Run the small Split-CIFAR-100 protocol, and print the tables of docs/results.md.

    python benchmarks/small_protocol.py --data DIR

Finished runs are kept, and others resume. Options that this script does not know go to
`avl-prompts compare`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import tyro
from rich.console import Console

from avl_prompts.cli.arguments import parse
from avl_prompts.experiments.runner import run_all
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.reports.formats import with_deviation
from avl_prompts.reports.rows import deviation, mean

METHODS = (
    *("best", "single", "single-pgp", "contrastive"),
    *("dualprompt", "dualprompt-pgp", "l2p", "l2p-pgp"),
    *("coda", "simplecil", "ranpac", "inflora"),
)
CLIP_METHODS = ("zero-shot", "clip", "clip-pgp")
CONTROLS = {
    "Frozen backbone, same head": "--prompts.layers --epochs 1",
    "Adapted on the first task only": "--prompts.first-task-only True",
}
ABLATION = {
    "`best`": "",
    "No class statistics": "--statistics.enabled False",
    "No drift correction": "--statistics.correct-drift False",
    "No drift limit": "--prompts.drift-limit off",
    "The single prompt's prefix": "--prompts.layers 0 1 2 3 4 --prompts.lengths 5 5 20 20 20",
    "No temperature": "--prompts.temperature 1",
    "With flips": "--flip True",
    "The papers' crops": "--min-crop-area 0.05",
    "Half the learning rate": "--lr 0.01",
    "Twice the learning rate": "--lr 0.04",
    "With a cosine schedule": "--prompts.schedule cosine",
    "With the contrast": "--contrast.weight 0.5",
    "With a stronger contrast": "--contrast.weight 2 --contrast.previous-weight 2",
    "With projection": "--projection.threshold 0.5",
    "With stronger projection": "--projection.threshold 0.9",
    "With projection on a random basis": "--projection.space random",
    "With the paper's projection": "--projection.space summed --projection.project-step False",
}
TRANSFER = {
    "Shuffled classes": "--class-order-seed 0",
    "20 tasks": "--tasks 20",
    "ViT-Small": "--backbone vit_small_patch16_224.augreg_in21k_ft_in1k",
}
Part = Literal["methods", "clip", "controls", "ablation", "transfer"]
PARTS: dict[str, dict[str, str]] = {
    "methods": {f"`{method}`": method for method in METHODS},
    # They need another backbone, so their figures are not comparable with the others'.
    "clip": {f"`{method}`": method for method in CLIP_METHODS},
    "controls": {name: f"best {options}" for name, options in CONTROLS.items()},
    # It decides what `best` keeps, so it reads no test image.
    "ablation": {name: f"best --validation {options}" for name, options in ABLATION.items()},
    "transfer": {
        f"{name}, `{method}`": f"{method} {options}"
        for name, options in TRANSFER.items()
        for method in ("best", "dualprompt-pgp")
    },
}


@dataclass(frozen=True)
class Protocol:
    """Run the small protocol."""

    data: str = "cifar100"
    """cifar100, or CIFAR-100 as class folders."""
    out: Path = Path("runs/small")
    parts: tuple[Part, ...] = get_args(Part)
    seeds: tuple[int, ...] = (0, 1, 2)
    """The ablation and the transfer take only the first."""
    curves: int = 1
    """So many of a method's seeds are evaluated after each task, for forgetting and drift."""

    def runs(self, part: Part, entry: str, extra: list[str]) -> list[RunSettings]:
        runs = []
        for index, seed in enumerate(self.seeds[: 1 if part in ("ablation", "transfer") else None]):
            arguments = [entry, "--data", self.data, "--out", str(self.out / part), "--resume"]
            arguments += ["--preset", "small", "--seeds", str(seed), *extra]
            if part not in ("methods", "clip") or index >= self.curves:
                arguments[0] += " --final-only"
            runs += parse(["compare", *arguments])
        return runs


def main() -> None:
    protocol, extra = tyro.cli(Protocol, return_unknown_args=True)
    console = Console(markup=False, emoji=False, highlight=False, stderr=True)
    failures = {}
    for part in protocol.parts:
        lines = ["| Run | Accuracy | Forgetting | Drift |", "|---|---|---|---|"]
        for name, entry in PARTS[part].items():
            finished, failed = run_all(protocol.runs(part, entry, extra), console)
            failures |= failed
            cells = []
            for key in ("average_accuracy", "forgetting", "feature_drift"):
                values = [v for run in finished.values() if (v := getattr(run, key)) is not None]
                cell = with_deviation(mean(values), deviation(values)) if values else ""
                cells.append("failed" if failed else cell)
            lines.append(f"| {name} | {' | '.join(cells)} |")
        print("\n".join(lines), end="\n\n", flush=True)
    if failures:
        raise SystemExit(f"{len(failures)} run(s) failed")


if __name__ == "__main__":
    main()
