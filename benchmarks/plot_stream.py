"""Draw a task-free stream's classes beside the accuracy of the runs that learned from it.

python benchmarks/plot_stream.py RUN_FOLDER... --out docs/images/task-free.png
"""

import json
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avl_prompts import gaussian_benchmark, load_images

ACCURACY = "Average_Accuracy/eval_phase/test_stream"


def main(runs: list[Path], /, out: Path = Path("task-free.png")) -> None:
    """The left panel shows the first run's stream."""
    figure = Figure(figsize=(9.6, 3.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    settings = [json.loads((run / "results.json").read_text("utf-8"))["settings"] for run in runs]
    first = settings[0]
    data = load_images(first["data"], train_per_class=first["train_per_class"], seed=first["seed"])
    stream = {name: first[name] for name in ("epochs", "batch_size", "class_order_seed", "seed")}
    episodes = gaussian_benchmark(data.train, data.test, **stream).train_stream
    points = [(5 * i, label) for i, e in enumerate(episodes) for label in set(e.dataset.targets)]
    left.scatter(*zip(*points, strict=True), s=3, marker="s", linewidths=0, color="dimgrey")
    left.set(title="Classes in each episode", xlabel="batch", ylabel="class")
    for run, own in zip(runs, settings, strict=True):
        events = EventAccumulator(str(run / "tensorboard")).Reload()
        curve = [(p.step, 100 * p.value) for p in events.Scalars(ACCURACY)]
        right.plot(*zip(*curve, strict=True), marker="o", markersize=4, label=own["method"])
    right.set(title="Accuracy on the whole test set", xlabel="batch", ylabel="percent")
    right.set(xlim=(0, None), ylim=(0, None))
    right.grid(alpha=0.3)
    right.legend()
    figure.savefig(out)


if __name__ == "__main__":
    tyro.cli(main)
