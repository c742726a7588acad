"""Which models a call of `train` is teaching.

Avalanche's EWC, LwF, A-GEM and others call `model(x)` during training, in either module mode and
on deep copies, and expect the logits that the loss reads. Everyone else expects predictions. The
difference belongs to the call and not to the model, so neither an exception nor a copy can leave
a model answering in the wrong way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_learner: ContextVar[str | None] = ContextVar("learner", default=None)


@contextmanager
def learning(identity: str | None) -> Iterator[None]:
    """Within it, the model with this `identity` and its copies are being taught. None is none."""
    token = _learner.set(identity)
    try:
        yield
    finally:
        _learner.reset(token)


def is_learning(identity: str) -> bool:
    return _learner.get() == identity
