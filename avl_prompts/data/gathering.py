"""Read whole minibatches from our own images, bypassing Avalanche's per-item wrappers."""

from collections.abc import Sequence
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
from torch.utils.data import default_collate

from avl_prompts.data.images import Images

_PLAIN_GROUPS = (TransformGroups, DefaultTransformGroups, EmptyTransformGroups)


@dataclass(frozen=True)
class Selection:
    """A dataset whose item i is image `rows[i]` of `images`, and entry i of each column."""

    images: Images
    rows: Sequence[int]
    columns: list[Sequence[Any]]

    def minibatch(self, indices: Sequence[int], threads: int) -> list[Any]:
        pixels = self.images.gather([self.rows[i] for i in indices], threads)
        return [pixels, *(default_collate([column[i] for i in indices]) for column in self.columns)]

    def count_undecoded(self, indices: Sequence[int]) -> int:
        return self.images.count_undecoded([self.rows[i] for i in indices])


def as_selection(dataset: Any) -> Selection | None:
    """None unless the dataset only picks from one `Images`, and at most renumbers the classes."""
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
    """The class mappings that `nc_benchmark` adds, or None if there is any other transform."""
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
