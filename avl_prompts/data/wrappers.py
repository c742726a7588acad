"""Look through Avalanche's and torch's dataset wrappers, which hide what they are built on."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.data import ConcatDataset, Subset


def sources(dataset: Any, group: str = "eval") -> Iterator[tuple[Any, list[Any]]]:
    """Each dataset at the bottom, with the transforms that its images pass through in `group`."""
    own = getattr(dataset, "__dict__", {})
    transforms = _steps(own.get("transform"))
    for name in ("_frozen_transform_groups", "_transform_groups"):
        transforms += _steps(own[name][group]) if name in own else []
    if (parts := _parts(dataset)) is None:
        yield dataset, transforms
    for part in parts or ():
        yield from ((source, [*inner, *transforms]) for source, inner in sources(part, group))


def locate(dataset: Any, index: int) -> tuple[Any, int] | None:
    """The dataset at the bottom that holds an item and its index there, if that can be told."""
    while (parts := _parts(dataset)) is not None:
        number = 0
        if hasattr(dataset, "_get_idx"):
            number, index = dataset._get_idx(index)
        elif isinstance(dataset, Subset):
            index = int(dataset.indices[index])
        elif isinstance(dataset, ConcatDataset):
            number = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
        elif "_flat_data" not in vars(dataset):
            return None
        dataset = parts[number]
    return dataset, index


def _parts(dataset: Any) -> list[Any] | None:
    own = getattr(dataset, "__dict__", {})
    if "_flat_data" in own:
        return [own["_flat_data"]]
    if "_datasets" in own:
        return own["_datasets"]
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return [own["dataset"]] if "dataset" in own and not hasattr(dataset, "classes") else None


def _steps(transform: Any) -> list[Any]:
    """Those that act on the image, in order."""
    if transform is None:
        return []
    if hasattr(transform, "flat_transforms"):
        inner = transform.flat_transforms(0)
    elif isinstance(transform, nn.Sequential):
        inner = list(transform)
    elif type(transform).__name__ == "Compose":
        inner = transform.transforms
    else:
        return [transform]
    return [step for part in inner for step in _steps(part)]
