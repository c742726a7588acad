"""`best` beside the frozen backbone with the same head, on protocols with small tasks.

python benchmarks/against_frozen.py --cifar data/cifar100
"""

import contextlib
import sys
from pathlib import Path

import tyro

import avl_prompts

DIGITS = {"data": "digits"}
CIFAR = {"first_classes": 40, "train_per_class": 20, "test_per_class": 25}
PROTOCOLS = {
    "Digits: 4 classes, then 6 of one image": DIGITS
    | {"first_task_classes": 4, "tasks": 7, "shots": 1},
    "Digits: 5 tasks of 2 classes": DIGITS | {"tasks": 5},
    "Digits: online, 5 tasks": DIGITS | {"tasks": 5, "scenario": "online"},
    "Digits: online, one class after another": DIGITS | {"tasks": 10, "scenario": "online"},
    "CIFAR-100: 40 tasks of one class": CIFAR | {"tasks": 40},
    "CIFAR-100: 10 tasks of 4 classes": CIFAR | {"tasks": 10},
    "CIFAR-100: 20 classes, then 10 tasks of 2 with one image each": CIFAR
    | {"first_task_classes": 20, "tasks": 11, "shots": 1},
    "CIFAR-100: online, 20 tasks": CIFAR | {"tasks": 20, "scenario": "online"},
    "CIFAR-100: online, one class after another": CIFAR | {"tasks": 40, "scenario": "online"},
    "CIFAR-100: task-free": CIFAR | {"tasks": 1, "scenario": "task-free"},
}


def main(cifar: Path, out: Path = Path("runs/against-frozen"), backbone: str | None = None) -> None:
    """Print the final accuracies on validation images as a table.

    Args:
        cifar: CIFAR-100, as class folders.
        out: The folder for the runs. Finished ones are kept.
        backbone: In place of that of the preset `small`.
    """
    shared = {"data": cifar, "preset": "small", "backbone": backbone, "validation": True}
    print("| Protocol | `best` | Frozen |\n|---|--:|--:|")
    for number, (name, protocol) in enumerate(PROTOCOLS.items()):
        frozen = ("simplecil", {"statistics": True})
        if "scenario" in protocol:  # simplecil takes no stream, but best without a prefix does.
            frozen = ("best", {"prompts": {"layers": []}})
        with contextlib.redirect_stdout(sys.stderr):
            runs = avl_prompts.compare(
                ["best", frozen], out=out / str(number), final_only=True, **shared | protocol
            )
        figures = " | ".join(f"{run.final_accuracy:.1f}" for run in runs.values())
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
