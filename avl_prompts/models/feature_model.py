"""A classifier in two parts: pooled features, and a head that reads them.

Avalanche's EWC, LwF, A-GEM and others call `model(x)` during training, in either module mode and
on deep copies, and expect the logits that the loss reads. Everyone else expects predictions. The
difference belongs to the call and not to the model, so `learning` marks it, and neither an
exception nor a copy can leave a model answering in the wrong way.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from avl_prompts.checks import check_counts
from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.heads.base import Head
from avl_prompts.heads.solved import SolvedHead, training_logits
from avl_prompts.heads.statistics import ClassStatistics, check_memory

_learner: ContextVar[str | None] = ContextVar("learner", default=None)


@contextmanager
def learning(identity: str | None) -> Iterator[None]:
    """Mark the model with this `identity` and its copies as being trained. None marks no model."""
    token = _learner.set(identity)
    try:
        yield
    finally:
        _learner.reset(token)


def is_learning(identity: str) -> bool:
    return _learner.get() == identity


class FeatureModel(nn.Module, ABC):
    backbone: Any
    head: Any

    def __init__(self) -> None:
        super().__init__()
        self.identity = uuid4().hex

    def forward(self, x: Tensor) -> Tensor:
        """Logits of all classes, unmasked. Plugins that call it in training get the loss's."""
        if is_learning(self.identity):
            return self.training_logits(self.features(x))
        return self.head(self.head_input(x))

    @abstractmethod
    def features(self, x: Tensor) -> Tensor:
        """The pooled features."""

    def head_input(self, x: Tensor, *experience: Tensor | None) -> Tensor:
        """`features`, followed by those of any inner layers that the head reads."""
        layers = self.head.layers if isinstance(self.head, Head) else ()
        return self.features(x, *experience, **({"layers": layers} if layers else {}))

    def training_logits(self, features: Tensor) -> Tensor:
        """The head's output in a training step."""
        return training_logits(self.head, features)

    @property
    def trained_head(self) -> Any:
        """The head that gradients train, whether or not a solved one predicts."""
        return self.head.trained if isinstance(self.head, SolvedHead) else self.head


def solved_head(
    model: nn.Module,
    trained: nn.Module,
    shape: tuple[int, int],
    options: StatisticsOptions,
    device: torch.device | None,
) -> SolvedHead:
    """An empty solved head, to stand in the place of the model's head `trained`.

    `shape` is the width of the features and the number of classes. `device` is where the head will
    be solved, which must have the memory for that. With None, it only has to predict.
    """
    has_layers = (
        isinstance(model, FeatureModel)
        and options.head == "head"
        and "layers" in inspect.signature(model.features).parameters
    )
    backbone: Any = model.backbone if has_layers else None
    layers, random_only = options.inner_layers, options.features == "random"
    if layers and not has_layers:
        raise ValueError(
            "inner_layers needs a PromptModel whose method `features` takes `layers`, and "
            f"{type(model).__name__} is none"
        )
    if layers is None and has_layers and not random_only:
        layers = (7 * backbone.depth // 12, 10 * backbone.depth // 12)
    layers = tuple(sorted(set(layers or ())))
    widths = [shape[0], *([backbone.width] * len(backbone.taps(layers)) if layers else ())]
    if device is not None:
        check_memory(options.size + (0 if random_only else sum(widths)), device)
    statistics = ClassStatistics(widths, shape[1], options.size, options.seed, random_only)
    return SolvedHead(trained, statistics.to(device), layers)


def linear_head(width: int, num_classes: int) -> nn.Linear:
    check_counts(num_classes=num_classes)
    head = nn.Linear(width, num_classes)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head
