"""Compare the settings of online and task-free training on a validation split.

    python benchmarks/stream_settings.py --data DIR

Each class's first 100 training images are learned, and its next 25 validate. No test image is
used. The figures are in docs/results.md.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import tyro
from avalanche.benchmarks import split_online_stream

from avl_prompts import (
    CropAndFlip,
    GradientProjectionPlugin,
    PromptContrastPlugin,
    SinglePrompt,
    gaussian_benchmark,
    load_images,
    split_benchmark,
)

PLUGINS = {
    "none": lambda every: [],
    "contrast": lambda every: [PromptContrastPlugin(1, 1, consolidate_every=every)],
    "projection": lambda every: [GradientProjectionPlugin(consolidate_every=every)],
}


@dataclass
class Sweep:
    """One run for each stream, window and interval."""

    data: str = "cifar100"
    streams: tuple[Literal["task-free", "online"], ...] = ("task-free",)
    recent_batches: tuple[int, ...] = (1,)
    plugin: Literal["none", "contrast", "projection"] = "none"
    consolidate_every: tuple[int, ...] = (100,)
    backbone: str = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    image_size: int = 96
    train_per_class: int = 100
    seed: int = 0


def validation_split(sweep):
    count = sweep.train_per_class
    data = load_images(sweep.data, train_per_class=count + count // 4, test_per_class=1)
    return replace(
        data, train=data.train.first_per_class(count), test=data.train.after_first_per_class(count)
    )


def accuracy(sweep, data, stream, window, every):
    torch.manual_seed(sweep.seed)
    if stream == "task-free":
        benchmark = gaussian_benchmark(data.train, data.test, epochs=2, seed=sweep.seed)
        train, batch_size = benchmark.train_stream, benchmark.batch_size
    else:
        benchmark, batch_size = split_benchmark(data, len(data.class_names) // 10), 24
        train = split_online_stream(benchmark.train_stream, 20 * batch_size, seed=sweep.seed)
    strategy = SinglePrompt(
        backbone=sweep.backbone,
        image_size=sweep.image_size,
        num_classes=len(data.class_names),
        lr=0.005,
        train_mb_size=batch_size,
        augment=CropAndFlip(min_area=0.3),
        recent_batches=window,
        plugins=PLUGINS[sweep.plugin](every),
        evaluator=None,
    )
    strategy.train(train)
    return 100 * strategy.eval(benchmark.test_stream)["Average_Accuracy/eval_phase/test_stream"]


def main(sweep):
    data = validation_split(sweep)
    print(
        "| Stream | recent_batches | Plugin | consolidate_every | Accuracy |\n" + "|---" * 5 + "|"
    )
    for stream in sweep.streams:
        for window in sweep.recent_batches:
            for every in sweep.consolidate_every:
                found = accuracy(sweep, data, stream, window, every)
                interval = "" if sweep.plugin == "none" else every
                row = f"| {stream} | {window} | {sweep.plugin} | {interval} | {found:.1f} |"
                print(row, flush=True)


if __name__ == "__main__":
    main(tyro.cli(Sweep))
