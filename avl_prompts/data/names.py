"""Class names by label, for benchmarks that may have renumbered their classes."""

from collections.abc import Sequence
from typing import Any


def class_names_of(benchmark: Any, names: Sequence[str] | None = None) -> list[str]:
    """The name of each label that the benchmark's streams yield.

    `names` is in the original dataset's order, and by default is that dataset's `classes`.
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


def extended_names(known: list[str] | None, experience: Any) -> list[str] | None:
    """The class names so far with those of the experience's benchmark, where it has any."""
    benchmark = getattr(experience, "benchmark", None)
    if not hasattr(benchmark, "classes_order"):  # Other builders may change the labels unseen.
        return known
    try:
        names = class_names_of(benchmark)
    except ValueError:
        return known
    names, known = [str(name) for name in names], known or []
    for label, (old, new) in enumerate(zip(known, names, strict=False)):
        if old != new:
            raise ValueError(
                f"Label {label} has meant {old!r}, and means {new!r} in this benchmark. To add new "
                "classes, build it from images.after(strategy.class_names). If they are the same "
                "classes, set strategy.class_names = None."
            )
    return max(known, names, key=len)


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
    """Avalanche's wrappers hide `classes`, so look for it in the datasets beneath them."""
    own = vars(dataset)
    if "_flat_data" in own:
        parts = [own["_flat_data"]]
    elif "_datasets" in own:
        parts = own["_datasets"]
    elif classes := list(getattr(dataset, "classes", ())):
        return classes
    else:
        parts = [own["dataset"]] if "dataset" in own else []  # A torch Subset.
    found = [_dataset_classes(part) for part in parts]
    return found[0] if found and found.count(found[0]) == len(found) else None
