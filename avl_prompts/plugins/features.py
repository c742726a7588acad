"""An experience's features, under the model's parameters or under earlier ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.plugins.stages import sharded_batches
from avl_prompts.probing import evaluating, run_with, stop_at_head

Version = dict[str, Tensor]
"""Parameters by name, to stand in for the model's own. Empty is the model as it is."""


def current_version(model: nn.Module, head: str) -> Version:
    """A copy of the trainable parameters outside the head."""
    return {
        name: parameter.detach().clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not name.startswith(f"{head}.")
    }


def has_moved(model: nn.Module, version: Version) -> bool:
    return not all(torch.equal(value, model.get_parameter(name)) for name, value in version.items())


def feature_batches(
    strategy: Any, head: str, workers: int, indices: list[int], *versions: Version
) -> Iterator[list[Tensor]]:
    """Per minibatch, its labels and its features under each version, from all ranks."""
    model, dataset = strategy.model, strategy.experience.dataset.subset(indices)
    for x, labels, shard in sharded_batches(strategy, dataset, workers) if indices else ():
        with evaluating(model):
            passes = (partial(run_with, model, own, partial(model, x)) for own in versions)
            features = [stop_at_head(model, head, run).float() for run in passes]
        yield [shard.gather(rows) for rows in (labels, *features)]
