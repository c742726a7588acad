"""A classifier in two parts: pooled features, and a head that reads them.

Avalanche's EWC, LwF, A-GEM and others call `model(x)` during training, in either module mode and
on deep copies, and expect the logits that the loss reads. Everyone else expects predictions. The
difference belongs to the call and not to the model, so `learning` marks it, and neither an
exception nor a copy can leave a model answering in the wrong way.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from torch import Tensor, nn

from avl_prompts.checks import check_counts
from avl_prompts.heads.solved import SolvedHead, training_logits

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
        features = self.features(x)
        return self.training_logits(features) if is_learning(self.identity) else self.head(features)

    @abstractmethod
    def features(self, x: Tensor) -> Tensor:
        """The pooled features that the head reads."""

    def training_logits(self, features: Tensor) -> Tensor:
        """The head's output in a training step."""
        return training_logits(self.head, features)

    @property
    def trained_head(self) -> Any:
        """The head that gradients train, whether or not a solved one predicts."""
        return self.head.trained if isinstance(self.head, SolvedHead) else self.head


def linear_head(width: int, num_classes: int) -> nn.Linear:
    check_counts(num_classes=num_classes)
    head = nn.Linear(width, num_classes)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head
