"""Read the tasks, labels and class names of experiences from any Avalanche benchmark."""

from collections.abc import Mapping, Sequence, Sized
from copy import copy
from typing import Any

import torch
from avalanche.benchmarks import OnlineCLExperience
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from torch.utils.data import default_collate

from avl_prompts.data.loader import BatchLoader, as_stream_piece
from avl_prompts.data.wrappers import as_selection, base_datasets, locate_item


def is_online(experience: Any) -> bool:
    """Whether the experience is a piece of a stream, whose ends are not task boundaries."""
    return isinstance(experience, OnlineCLExperience)


def origin_task(experience: Any) -> Any:
    """Return the whole experience that a piece was cut from, or None on a task-free stream."""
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
    """Return a copy of the experience with another dataset."""
    experience = copy(experience)
    experience._dataset = as_stream_piece(dataset) if is_online(experience) else dataset
    return experience


def with_attributes(experience: Any) -> Any:
    """Copy an experience, adding the labels, task labels and class list of an `nc_benchmark`.

    Many of Avalanche's plugins and metrics need those, and its newer builders leave them out.
    Missing task labels become 0.
    """
    experience = with_dataset(experience, with_label_attributes(experience.dataset))
    if not hasattr(experience, "classes_in_this_experience"):
        experience.classes_in_this_experience = sorted(experience.dataset.targets.uniques)
    return experience


def with_label_attributes(dataset: Any) -> Any:
    """Wrap a dataset so that it has `targets` and `targets_task_labels`."""
    has_tasks = len(dataset.eval()[0]) > 2
    labels, tasks = map(list, zip(*item_labels(dataset, has_tasks), strict=True))
    appended = getattr(getattr(dataset, "targets_task_labels", None), "use_in_getitem", False)
    attributes = [
        DataAttribute(labels, "targets"),
        DataAttribute(tasks, "targets_task_labels", use_in_getitem=appended or not has_tasks),
    ]
    return TaskAwareSupervisedClassificationDataset([dataset], data_attributes=attributes)


def ordered_loader(dataset: Any, batch_size: int, **options: Any) -> BatchLoader:
    """Build a loader that yields whole minibatches in order, on every rank."""
    return BatchLoader(dataset, batch_size, sharded=False, **options)


def item_labels(dataset: Any, with_tasks: bool) -> list[tuple[int, int]]:
    """Return the (class, task) pair of each item. Without `with_tasks`, every task is 0.

    No image is read from a dataset that `load_images` made. For another dataset the pairs come from
    its attributes, if these match a sample of its items. Otherwise every item is read.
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


def read_item(dataset: Any, index: int) -> Sequence[Any]:
    """Read one (image, label, ...) item, passing it through the dataset's own `collate_fn`."""
    item = dataset[index]
    if dataset.collate_fn is not default_collate:
        batch = dataset.collate_fn([item])
        item = batch if isinstance(batch, Mapping) else [column[0] for column in batch]
    if not isinstance(item, list | tuple) or len(item) < 2:
        raise ValueError(
            f"The dataset's items must be (image, label), and are {type(item).__name__}. For "
            "others, give it a collate_fn that returns (images, labels)."
        )
    return item


def whole_number(label: Any) -> int:
    try:
        if int(label) == label:
            return int(label)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"Labels must be whole numbers, got {label!r}")


def class_names_of(benchmark: Any, names: Sequence[str] | None = None) -> list[str]:
    """The class name of each label in a benchmark, even if it has renumbered its classes.

    Args:
        benchmark: An Avalanche benchmark.
        names: The names in the original dataset's order. The default is that dataset's `classes`.

    Returns:
        A list whose entry i names label i, to pass as `class_names` to the CLIP methods.
    """
    _check_distinct_labels(benchmark)
    names = _dataset_classes(benchmark.train_stream[0].dataset) if names is None else names
    if names is None:
        raise ValueError(
            "The benchmark is not built on one dataset with a `classes` attribute. "
            "Pass the names, in the order of the original labels."
        )
    if not _renumbers(benchmark):
        return list(names)
    if missing := [i for i in benchmark.classes_order_original_ids if i >= len(names)]:
        raise ValueError(f"The original labels {sorted(missing)} have no name")
    return [names[i] for i in benchmark.classes_order_original_ids]


def label_names(experience: Any) -> dict[int, str]:
    """Return the class name of each label that the experience's dataset can name.

    Each label is traced back to the dataset's `classes` through one of its images. A benchmark
    that lists its classes also names the labels of its other experiences.
    """
    benchmark = getattr(experience.origin_stream, "benchmark", None)
    try:
        _check_distinct_labels(benchmark)
        listed = _listed_names(benchmark, experience.dataset)
    except ValueError:
        return {}
    if listed and is_online(experience):
        return listed
    with torch.random.fork_rng(devices=[]):  # The dataset's transforms may be random.
        traced = _traced_names(experience.dataset.eval())
    if traced is None:
        return {}
    return listed if traced.items() <= listed.items() else traced


def _listed_names(benchmark: Any, dataset: Any) -> dict[int, str]:
    """Name the labels from the benchmark's list of classes, if it has one."""
    if not hasattr(benchmark, "classes_order") or (own := _dataset_classes(dataset)) is None:
        return {}  # Other builders may change the labels without recording it.
    names = class_names_of(benchmark, own)
    return {label: str(name) for label, name in enumerate(names) if name is not None}


def _traced_names(dataset: Any) -> dict[int, str] | None:
    """Name each label through one of its images, or return None if a label has several names."""
    if not any(hasattr(source, "classes") for source, _ in base_datasets(dataset)):
        return {}
    examples = {}
    for index in range(len(dataset)):
        source, place = locate_item(dataset, index) or (None, 0)
        try:
            name = source.classes[int(source.targets[place])]  # type: ignore[union-attr]
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return {}  # These attributes do not mean what torchvision's do.
        examples[id(source), str(name)] = index
    pairs = {(whole_number(read_item(dataset, i)[1]), name) for (_, name), i in examples.items()}
    return dict(pairs) if len(dict(pairs)) == len(pairs) else None


def check_names_follow(experience: Any, names: Sequence[str]) -> None:
    """Refuse a dataset's own list of names for a benchmark that has renumbered its classes."""
    benchmark = getattr(experience, "benchmark", None)
    _check_distinct_labels(benchmark)
    if _renumbers(benchmark):
        original = _dataset_classes(experience.dataset)
        if list(names) == original and class_names_of(benchmark, names) != original:
            raise ValueError(
                "class_names is in the dataset's order, but this benchmark has renumbered the "
                "classes. Pass class_names=avl_prompts.class_names_of(benchmark)."
            )


def _renumbers(benchmark: Any) -> bool:
    return getattr(benchmark, "class_ids_from_zero_from_first_exp", False)


def _check_distinct_labels(benchmark: Any) -> None:
    if getattr(benchmark, "class_ids_from_zero_in_each_exp", False) and benchmark.n_experiences > 1:
        raise ValueError(
            "With class_ids_from_zero_in_each_exp=True a label stands for several classes, so it "
            "has no name. Give every class a label of its own."
        )


def _dataset_classes(dataset: Any) -> list[str] | None:
    found = [list(getattr(source, "classes", ())) for source, _ in base_datasets(dataset)]
    return found[0] if found and found[0] and found.count(found[0]) == len(found) else None
