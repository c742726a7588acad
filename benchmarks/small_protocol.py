"""Run the timm methods on the small Split-CIFAR-100 protocol, and print their table.

    python benchmarks/small_protocol.py --data DIR

Options that this script does not know go to `avl-prompts run`.
"""

import json
from pathlib import Path

import tyro

from avl_prompts import cli

PROTOCOL = """
    --tasks 10 --train-per-class 100 --test-per-class 50 --epochs 2 --min-crop-area 0.3
    --backbone vit_tiny_patch16_224.augreg_in21k_ft_in1k --image-size 128
"""
METHODS = {
    "single": ["--lr", "0.005"],
    "contrastive": ["--lr", "0.005"],
    "dualprompt": [],
    "dualprompt-pgp": [],
    "l2p": [],
    "l2p-pgp": [],
}


def parse(data: str = "cifar100", out: Path = Path("runs/small")) -> tuple[str, Path]:
    """Run the small protocol.

    Args:
        data: cifar100, or CIFAR-100 as class folders.
        out: Gets one folder per method.
    """
    return data, out


def main() -> None:
    (data, out), extra = tyro.cli(parse, return_unknown_args=True)
    rows = ["| Method | Learning rate | Accuracy | Forgetting | Drift |", "|---|---|---|---|---|"]
    for method, options in METHODS.items():
        places = ["--data", data, "--out", str(out / method)]
        cli.main(["run", method, *places, *PROTOCOL.split(), *options, *extra])
        results = json.loads((out / method / "results.json").read_text(encoding="utf-8"))
        figures = (results[key] for key in ("average_accuracy", "forgetting", "feature_drift"))
        cells = [f"`{method}`", str(results["settings"]["lr"]), *(f"{x:.1f}" for x in figures)]
        rows.append(f"| {' | '.join(cells)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
