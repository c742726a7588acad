"""Split a dataset's classes into an Avalanche benchmark."""

import random
from collections.abc import Callable, Iterable
from typing import Any

from avalanche.benchmarks import nc_benchmark

from avl_prompts.checks import check_counts
from avl_prompts.data.images import ImageData


def split_benchmark(
    data: ImageData,
    tasks: int,
    *,
    task_labels: bool = False,
    class_order_seed: int | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> Any:
    """An `nc_benchmark` of `tasks` experiences, in label order unless a seed shuffles it.

    Labels keep their meaning in `data.class_names`. If the classes do not divide evenly, the
    first tasks get one more each. `transform` is applied to every uint8 image. This library's
    strategies need none, and Avalanche's own need one such as `TimmTransform`.
    """
    order = shuffled(set(data.train.targets), class_order_seed)
    return split_classes(data.train, data.test, order, tasks, task_labels, transform)


def shuffled(classes: Iterable[int], seed: int | None) -> list[int]:
    """Without a seed, label order."""
    order = sorted(classes)
    if seed is not None:
        random.Random(seed).shuffle(order)
    return order


def split_classes(
    train: Any, test: Any, order: list[int], tasks: int, task_labels: bool, transform: Any = None
) -> Any:
    check_counts(tasks=tasks)
    if tasks > len(order):
        raise ValueError(f"Cannot split {len(order)} classes into {tasks} tasks")
    size, extra = divmod(len(order), tasks)
    return nc_benchmark(
        train,
        test,
        tasks,
        task_labels=task_labels,
        train_transform=transform,
        eval_transform=transform,
        fixed_class_order=order,
        per_exp_classes=dict.fromkeys(range(extra), size + 1) or None,
    )
