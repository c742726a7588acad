"""Read Avalanche experiences, whichever benchmark builder made them."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.benchmarks import OnlineCLExperience
from torch import Tensor

from avl_prompts.data.loader import BatchLoader


def is_online(experience: Any) -> bool:
    """Whether this is a piece of a stream, whose start and end are no task boundaries."""
    return isinstance(experience, OnlineCLExperience)


def ordered_loader(dataset: Any, batch_size: int, **options: Any) -> BatchLoader:
    """Whole minibatches in order, on every rank."""
    return BatchLoader(dataset, batch_size, sharded=False, **options)


def image_batches(dataset: Any, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """The dataset's images on `device`, with its evaluation transforms."""
    for batch in ordered_loader(dataset.eval(), batch_size):
        yield batch[0].to(device)


def read_labels(dataset: Any, with_tasks: bool) -> set[tuple[int, int]]:
    """The distinct (class, task) pairs of a dataset. Without `with_tasks`, every task is 0.

    They come from the dataset's attributes where these match what it yields. A dataset without
    them, or with a target transform, is read in full.
    """
    dataset = dataset.eval()

    def yielded(index: int) -> tuple[int, int]:
        item = dataset[index]
        if with_tasks and len(item) < 3:
            raise ValueError(
                "scenario='task' needs task labels, and this stream has none. Build it with "
                "nc_benchmark(task_labels=True) or task_incremental_benchmark."
            )
        return whole_number(item[1]), whole_number(item[-1]) if with_tasks else 0

    labels = getattr(dataset, "targets", None)
    tasks = getattr(dataset, "targets_task_labels", None) if with_tasks else [0] * len(dataset)
    if labels is not None and tasks is not None:
        examples = {
            (whole_number(label), whole_number(task)): index
            for index, (label, task) in enumerate(zip(labels, tasks, strict=True))
        }
        if all(yielded(index) == pair for pair, index in examples.items()):
            return set(examples)
    return {yielded(index) for index in range(len(dataset))}


def whole_number(label: Any) -> int:
    try:
        if int(label) == label:
            return int(label)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"Labels must be whole numbers, got {label!r}")
