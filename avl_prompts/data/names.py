"""Class names by label, for benchmarks that may have renumbered their classes."""

from collections.abc import Sequence
from typing import Any

import torch

from avl_prompts.data.experiences import is_online, whole_number
from avl_prompts.data.items import read_item
from avl_prompts.data.wrappers import locate, sources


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
    """The names that the experience's dataset gives to labels, for any builder and any stream.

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
    with torch.random.fork_rng(devices=[]):  # The dataset's transforms may draw.
        traced = _traced_names(experience.dataset.eval())
    if traced is None:
        return {}
    return listed if traced.items() <= listed.items() else traced


def _listed_names(benchmark: Any, dataset: Any) -> dict[int, str]:
    if not hasattr(benchmark, "classes_order") or (own := _dataset_classes(dataset)) is None:
        return {}  # Other builders may change the labels unseen.
    names = class_names_of(benchmark, own)
    return {label: str(name) for label, name in enumerate(names) if name is not None}


def _traced_names(dataset: Any) -> dict[int, str] | None:
    """None if a label stands for several of the dataset's classes."""
    if not any(hasattr(source, "classes") for source, _ in sources(dataset)):
        return {}
    examples = {}
    for index in range(len(dataset)):
        source, place = locate(dataset, index) or (None, 0)
        try:
            name = source.classes[int(source.targets[place])]  # type: ignore[union-attr]
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return {}  # Its attributes do not mean what torchvision's do.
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
    found = [list(getattr(source, "classes", ())) for source, _ in sources(dataset)]
    return found[0] if found and found[0] and found.count(found[0]) == len(found) else None
