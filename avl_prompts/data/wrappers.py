"""Look through Avalanche's and torch's dataset wrappers to the datasets that they hide."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.transform_groups import (
    DefaultTransformGroups,
    EmptyTransformGroups,
    TransformGroups,
)
from avalanche.benchmarks.utils.transforms import TupleTransform
from torch import nn
from torch.utils.data import ConcatDataset, Subset, default_collate

from avl_prompts.data.images import Images

_PLAIN_GROUPS = (TransformGroups, DefaultTransformGroups, EmptyTransformGroups)


def base_datasets(dataset: Any, group: str = "eval") -> Iterator[tuple[Any, list[Any]]]:
    """Yield each innermost dataset, with the transforms that its images go through in `group`."""
    attributes = getattr(dataset, "__dict__", {})
    transforms = _image_transforms(attributes.get("transform"))
    for name in ("_frozen_transform_groups", "_transform_groups"):
        transforms += _image_transforms(attributes[name][group]) if name in attributes else []
    if (parts := _wrapped_datasets(dataset)) is None:
        yield dataset, transforms
    for part in parts or ():
        yield from ((source, [*inner, *transforms]) for source, inner in base_datasets(part, group))


def locate_item(dataset: Any, index: int) -> tuple[Any, int] | None:
    """Return the innermost dataset that holds an item and the index there, or None if unknown."""
    while (parts := _wrapped_datasets(dataset)) is not None:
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


def _wrapped_datasets(dataset: Any) -> list[Any] | None:
    """Return the datasets that a wrapper holds, or None if `dataset` is not a wrapper."""
    attributes = getattr(dataset, "__dict__", {})
    if "_flat_data" in attributes:
        return [attributes["_flat_data"]]
    if "_datasets" in attributes:
        return attributes["_datasets"]
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return (
        [attributes["dataset"]]
        if "dataset" in attributes and not hasattr(dataset, "classes")
        else None
    )


def _image_transforms(transform: Any) -> list[Any]:
    """Flatten a transform into the steps that act on the image, in order."""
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
    return [step for part in inner for step in _image_transforms(part)]


@dataclass(frozen=True)
class Selection:
    """A dataset whose item i is image `rows[i]` of `images`, and entry i of each column.

    Reading a whole minibatch from it is much faster than going through Avalanche's wrappers.
    """

    images: Images
    rows: Sequence[int]
    columns: list[Sequence[Any]]

    def minibatch(self, indices: Sequence[int], threads: int) -> list[Any]:
        pixels = self.images.gather([self.rows[i] for i in indices], threads)
        return [pixels, *(default_collate([column[i] for i in indices]) for column in self.columns)]

    def count_undecoded(self, indices: Sequence[int]) -> int:
        return self.images.count_undecoded([self.rows[i] for i in indices])


def as_selection(dataset: Any) -> Selection | None:
    """Unwrap a dataset that only picks from one `Images` and perhaps renumbers the classes.

    For any other dataset, return None.
    """
    is_plain = type(dataset).__getitem__ is AvalancheDataset.__getitem__
    if not is_plain or dataset.collate_fn is not default_collate:
        return None
    data = dataset._flat_data
    selection = _select(data, range(len(dataset)), data._transform_groups.current_group)
    if selection is not None:
        selection.columns.extend(a for a in dataset._data_attributes.values() if a.use_in_getitem)
    return selection


def _select(data: Any, rows: Sequence[int], group: str) -> Selection | None:
    if type(data) is Images:
        return Selection(data, rows, [[data.targets[row] for row in rows]])
    if type(data) is not _FlatDataWithTransform or len(data._datasets) != 1:
        return None
    if (mappings := _label_mappings(data, group)) is None:
        return None
    if data._indices is not None:
        rows = [int(data._indices[row]) for row in rows]
    if (selection := _select(data._datasets[0], rows, group)) is not None:
        for mapping in mappings:
            selection.columns[0] = [mapping(label) for label in selection.columns[0]]
    return selection


def _label_mappings(data: Any, group: str) -> list[Any] | None:
    """Return the class mappings that `nc_benchmark` adds, or None if there are other transforms."""
    mappings = []
    for groups in (data._frozen_transform_groups, data._transform_groups):
        if type(groups) not in _PLAIN_GROUPS:
            return None
        match groups[group]:
            case None | TupleTransform(transforms=[None, None]):
                pass
            case TupleTransform(transforms=[None, partial() as mapping]) if mapping.func is lookup:
                mappings.append(mapping)
            case _:
                return None
    return mappings
