"""Avalanche's buffers of old images, and their form in a checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, concat_datasets
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.benchmarks.utils.data_attribute import TensorDataAttribute
from avalanche.training.storage_policy import ExperienceBalancedBuffer, ReservoirSamplingBuffer
from torch import Tensor

from avl_prompts.snapshot import preserving_random_state


def _update(self: Any, strategy: Any, **kwargs: Any) -> None:
    """A buffer's `update`, without the deprecation warning that Avalanche's plugins set off."""
    self.post_adapt(strategy, strategy.experience)


class PerTaskBuffer(ExperienceBalancedBuffer):
    update = _update


class Reservoir(ReservoirSamplingBuffer):
    update = _update


class SortedSet(set[int]):
    """Buffers share their room in the order of a set, which must be the same after resuming."""

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(super().__iter__()))


def stored(value: Any, augmented: bool) -> Any:
    """Turn buffers and datasets into tensors. If `augmented`, their test transforms are used."""
    match value:
        case ExperienceBalancedBuffer():
            return {"size": value.max_size, "tasks": stored(value.buffer_groups, augmented)}
        case ReservoirSamplingBuffer():
            images = stored(value.buffer, augmented)
            return {"size": value.max_size, "weights": value._buffer_weights, "images": images}
        case AvalancheDataset():
            with preserving_random_state():
                return _columns(value.eval() if augmented else value)
        case dict():
            return {key: stored(item, augmented) for key, item in value.items()}
    return [stored(item, augmented) for item in value]


def restored(value: Any) -> Any:
    match value:
        case {"size": size, "tasks": tasks}:
            policy = PerTaskBuffer(size)
            policy.buffer_groups, policy._num_exps = restored(tasks), len(tasks)
            return policy
        case {"size": size, "weights": weights, "images": images}:
            reservoir = Reservoir(size)
            reservoir.buffer, reservoir._buffer_weights = restored(images), weights
            return reservoir
        case {"columns": columns, "attributes": attributes}:
            return _dataset(columns, attributes) if columns else concat_datasets([])
        case dict():
            return {key: restored(item) for key, item in value.items()}
    return list(map(restored, value))


def _columns(dataset: Any) -> dict[str, Any]:
    items = [dataset._flat_data[index] for index in range(len(dataset))]
    attributes = {
        name: [_column([own[index] for index in range(len(own))]), own.use_in_getitem]
        for name, own in dataset._data_attributes.items()
    }
    return {"columns": list(map(_column, zip(*items, strict=True))), "attributes": attributes}


def _column(values: Sequence[Any]) -> Any:
    """Labels keep their type, since a minibatch cannot mix numbers with tensors."""
    alike = all(isinstance(value, Tensor) and value.shape == values[0].shape for value in values)
    return torch.stack([*values]) if values and alike else values


def _dataset(columns: list[Any], attributes: dict[str, Any]) -> Any:
    own = [
        (TensorDataAttribute if name == "logits" else DataAttribute)(list(values), name, in_items)
        for name, (values, in_items) in attributes.items()
    ]
    has_labels = {"targets", "targets_task_labels"} <= attributes.keys()
    kind = TaskAwareSupervisedClassificationDataset if has_labels else AvalancheDataset
    return kind([list(zip(*columns, strict=True))], data_attributes=own)
