"""Rerun one of the papers' tables, and print our figures beside the published ones.

    python benchmarks/papers.py pgp-5 --only l2p l2p-pgp cifar100 --seeds 0 1 2

Options that this script does not know go to `avl-prompts compare`. A published figure is shown
only beside a run of its own protocol, so not if they choose a subset or another backbone.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from rich.console import Console
from tyro.conf import Positional

from avl_prompts.cli import parse
from avl_prompts.evaluation.matrix import mean
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.runner import run_all
from avl_prompts.reports.published import Published, published
from avl_prompts.reports.rows import deviation
from avl_prompts.reports.tables import with_deviation

Table = Literal[
    "pgp-5",
    "pgp-7",
    "pgp-8",
    "pgp-9",
    "pgp-10",
    "pgp-11",
    "pgp-12",
    "pgp-thresholds",
    "contrastive-1",
    "contrastive-3",
    "contrastive-5",
    "contrastive-7",
    "contrastive-8",
]
_HEADER = ("Data", "Stream", "Preset", "Method", "Accuracy", "Published", "Forgetting", "Published")


@dataclass(frozen=True)
class Rerun:
    """Rerun one of the papers' tables."""

    table: Positional[Table]
    """docs/guides/reproducing.md says what each is."""
    only: tuple[str, ...] = ()
    """Keep only these methods, and only these datasets."""
    out: Path = Path("runs/papers")
    """Tables that share a run find it here, and do not repeat it."""
    dry_run: bool = False
    """Print the commands instead."""


def cells_of(rerun: Rerun) -> list[Published]:
    cells = [cell for cell in published() if cell.table == rerun.table]
    methods, data = {cell.method for cell in cells}, {cell.data for cell in cells}
    if unknown := sorted(set(rerun.only) - methods - data):
        raise SystemExit(f"{rerun.table} has no method or dataset {', '.join(unknown)}")
    methods, data = methods & set(rerun.only) or methods, data & set(rerun.only) or data
    return [cell for cell in cells if cell.method in methods and cell.data in data]


def arguments(cell: Published, out: Path) -> list[str]:
    stream = {"data": cell.data, "scenario": cell.scenario, "tasks": cell.tasks}
    stream["preset"] = cell.preset
    stream["out"] = out / "_".join(map(str, stream.values()))
    options = [word for name, value in stream.items() for word in (f"--{name}", str(value))]
    return [f"{cell.method} {cell.options}".strip(), *options]


def row(cell: Published, runs: list[Results]) -> str:
    cells = [cell.data, f"{cell.scenario}, {cell.tasks}", cell.preset]
    cells.append(f"`{cell.method} {cell.options}".strip() + "`")
    comparable = all(cell.shares_protocol(run) for run in runs)
    for key, theirs in (("average_accuracy", cell.accuracy), ("forgetting", cell.forgetting)):
        ours = [getattr(run, key) for run in runs]
        cells.append(with_deviation(mean(ours), deviation(ours)) if runs else "failed")
        cells.append(with_deviation(theirs, None) if comparable else "other protocol")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    rerun, extra = tyro.cli(Rerun, return_unknown_args=True)
    plans: list[tuple[Published, list[RunConfig]]] = []
    for cell in cells_of(rerun):
        words = [*arguments(cell, rerun.out), *extra]
        plans.append((cell, parse(["compare", *words])))
        if rerun.dry_run:
            print(shlex.join(["avl-prompts", "compare", *words]))
    if rerun.dry_run:
        return
    console = Console(markup=False, emoji=False, highlight=False, stderr=True)
    outcomes = run_all([run for _, runs in plans for run in runs], console)
    failed = {path: error for path, error in outcomes.items() if isinstance(error, str)}
    print(f"| {' | '.join(_HEADER)} |\n{'|---' * len(_HEADER)}|")
    for cell, runs in plans:
        print(row(cell, [outcomes[run.run.out] for run in runs if run.run.out not in failed]))
    if failed:
        raise SystemExit("\n".join(f"{path}: {error}" for path, error in failed.items()))


if __name__ == "__main__":
    main()
