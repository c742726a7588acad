"""What calibration, teaching, saving and export ask of a head.

The constants of every head's calibration were chosen on held-out training images, as
docs/guides/handing-over.md describes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SOFTNESS = 0.1  # This is a share of an image's largest score.


class Calibration(NamedTuple):
    """Turns scores into probabilities, and keeps the order of each image's classes.

    The probabilities are the softmax of `scale` times the scores. With `as_power`, they are in
    proportion to the scores raised to the power `scale`. That suits ridge scores, which are
    probabilities that have leaked to other classes. Only their ratios then count, and not their
    size, which the penalty and drift change.
    """

    scale: float = 1.0
    as_power: bool = False

    def __call__(self, scores: Tensor, seen: Tensor) -> Tensor:
        """Return probabilities over the classes in the mask `seen`."""
        scores = scores.masked_fill(~seen, 0)
        if self.as_power:  # The softplus leaves a class with a negative score a small chance.
            largest = scores.abs().amax(dim=1, keepdim=True).clamp(min=1e-20)
            scores = F.softplus(scores / (_SOFTNESS * largest)).log()
        return (self.scale * scores).masked_fill(~seen, -torch.inf).softmax(dim=1)


class Head(nn.Module):
    """Maps pooled features to class scores. The defaults suit a head that cross-entropy trains."""

    learns_from: Literal["gradients", "features", "names"] = "gradients"
    """What the head needs to learn a class. If it is features, `update` takes them."""
    layers: tuple[int, ...] = ()
    """The inner layers whose features it reads, after the last layer's."""

    @property
    def reads_names(self) -> bool:
        """Whether a class's name counts in its score."""
        return self.learns_from == "names"

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Learn from labelled features without a gradient step."""
        raise NotImplementedError

    def solve(self, taught: Sequence[int] = ()) -> None:
        """Prepare to predict after `update`. `taught` are the classes that `teach` has added."""

    def clear_statistics(self) -> None:
        """Empty the class statistics, if the head has any."""

    def solution(self) -> dict[str, Any]:
        """Return the checkpoint's entries for what the head has solved."""
        return {"solved": None, "leverage": None}

    def load_solution(self, saved: Mapping[str, Any]) -> None:
        """Take the entries that `solution` returned."""

    def last_layer(self, features: Tensor) -> Tensor:
        """Return the part of the head's input that is not from inner layers."""
        return features

    def calibration(self, seen: Tensor) -> Calibration:
        """Return the rule that gives probabilities to the classes in the mask `seen`."""
        return Calibration()

    def exported(self) -> Callable[[Tensor], Tensor]:
        """Return the scores as a function that reads only what an exported file must hold."""
        return self.forward


class _PlainHead(Head):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, features: Tensor) -> Tensor:
        return self.module.forward(features)


def as_head(module: nn.Module) -> Head:
    """Wrap a linear layer or a user's own module, so that it answers with `Head`'s defaults."""
    return module if isinstance(module, Head) else _PlainHead(module)
