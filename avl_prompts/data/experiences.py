"""Read Avalanche experiences, whichever benchmark builder made them."""

from collections.abc import Sized
from copy import copy
from typing import Any

from avalanche.benchmarks import OnlineCLExperience
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)

from avl_prompts.data.gathering import as_selection
from avl_prompts.data.loader import BatchLoader, as_stream_piece


def is_online(experience: Any) -> bool:
    """Whether this is a piece of a stream, whose start and end are no task boundaries."""
    return isinstance(experience, OnlineCLExperience)


def origin_task(experience: Any) -> Any:
    """The whole experience that this is or was cut from, or None on a task-free stream."""
    while is_online(experience):
        experience = experience.logging().origin_experience
    return experience


def stream_length(experience: Any) -> int | None:
    """The length of the benchmark's whole stream, even for an experience from a slice of it."""
    stream = experience.origin_stream
    if (benchmark := getattr(stream, "benchmark", None)) is not None:
        stream = benchmark.streams[stream.name]
    if hasattr(stream, "_full_length"):
        return stream._full_length()
    return len(stream) if isinstance(stream, Sized) else None


def with_dataset(experience: Any, dataset: Any) -> Any:
    """A copy of the experience. The benchmark's own stays as it is."""
    experience = copy(experience)
    experience._dataset = as_stream_piece(dataset) if is_online(experience) else dataset
    return experience


def with_attributes(experience: Any) -> Any:
    """With the labels, task labels and class list that `nc_benchmark` would have given it.

    Many of Avalanche's plugins and metrics take those for granted, and its newer builders leave
    them out. Where there are no task labels, all are 0.
    """
    experience = with_dataset(experience, with_label_attributes(experience.dataset))
    if not hasattr(experience, "classes_in_this_experience"):
        experience.classes_in_this_experience = sorted(experience.dataset.targets.uniques)
    return experience


def with_label_attributes(dataset: Any) -> Any:
    has_tasks = len(dataset.eval()[0]) > 2
    labels, tasks = map(list, zip(*item_labels(dataset, has_tasks), strict=True))
    appended = getattr(getattr(dataset, "targets_task_labels", None), "use_in_getitem", False)
    attributes = [
        DataAttribute(labels, "targets"),
        DataAttribute(tasks, "targets_task_labels", use_in_getitem=appended or not has_tasks),
    ]
    return TaskAwareSupervisedClassificationDataset([dataset], data_attributes=attributes)


def ordered_loader(dataset: Any, batch_size: int, **options: Any) -> BatchLoader:
    """Whole minibatches in order, on every rank."""
    return BatchLoader(dataset, batch_size, sharded=False, **options)


def item_labels(dataset: Any, with_tasks: bool) -> list[tuple[int, int]]:
    """The (class, task) pair of each item. Without `with_tasks`, every task is 0.

    Of our own images, none is read. Otherwise the pairs come from the dataset's attributes where
    these match what it yields. A dataset without them, or with a target transform, is read in full.
    """
    dataset = dataset.eval()
    if (selection := as_selection(dataset)) and len(selection.columns) > with_tasks:
        classes, last = selection.columns[0], selection.columns[-1]
        known_tasks = map(whole_number, last) if with_tasks else [0] * len(dataset)
        return list(zip(map(whole_number, classes), known_tasks, strict=True))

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
        pairs = list(zip(map(whole_number, labels), map(whole_number, tasks), strict=True))
        examples = {pair: index for index, pair in enumerate(pairs)}
        if all(yielded(index) == pair for pair, index in examples.items()):
            return pairs
    return [yielded(index) for index in range(len(dataset))]


def whole_number(label: Any) -> int:
    try:
        if int(label) == label:
            return int(label)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"Labels must be whole numbers, got {label!r}")
