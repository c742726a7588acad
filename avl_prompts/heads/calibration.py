"""From a head's scores to probabilities. No rule here changes the order of an image's classes.

The constants were chosen on held-out training images, as docs/guides/handing-over.md describes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.heads.cosine import ClassMeans
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.statistics import ClassStatistics

_FIRST_POWER, _POWER_GROWTH = 2.25, 1 / 3
_SOFTNESS = 0.1  # As a share of an image's largest score.
_DRAWS, _HALVINGS = 4096, 10
_MEAN_LOG_ODDS = 10.0  # Of an image at its class's mean, against a typical other class.


class Calibration(NamedTuple):
    """The softmax of `scale` times the scores. The default suits a head that cross-entropy trained.

    Ridge scores are probabilities that have leaked to other classes. With `as_power`, `scale` is
    the power that undoes this. Only their ratios then count, and not their size, which the
    penalty and drift change.
    """

    scale: float = 1.0
    as_power: bool = False

    def __call__(self, scores: Tensor, seen: Tensor) -> Tensor:
        """Probabilities over the classes in the mask `seen`."""
        scores = scores.masked_fill(~seen, 0)
        if self.as_power:  # The softplus leaves a class with a negative score a small chance.
            largest = scores.abs().amax(dim=1, keepdim=True).clamp(min=1e-20)
            scores = F.softplus(scores / (_SOFTNESS * largest)).log()
        return (self.scale * scores).masked_fill(~seen, -torch.inf).softmax(dim=1)


def calibration_of(head: nn.Module, seen: Tensor) -> Calibration:
    if isinstance(head, SolvedHead):
        if head.statistics.is_empty:
            return calibration_of(head.trained, seen)
        return Calibration(_power(head.statistics), as_power=True)
    if isinstance(head, ClassMeans) and seen.sum() > 1:
        # This variance is one minus the mean cosine between two classes.
        distance = F.normalize(head.weight[seen]).var(dim=0).sum().item()
        return Calibration(_MEAN_LOG_ODDS / max(distance, 1e-6))
    return Calibration()


def _power(statistics: ClassStatistics) -> float:
    """The usual power for so many classes, or less if the sums show that it claims too much.

    Gaussian scores with the held-out moments tell a weak model's accuracy well. They flatter a
    good one, whose mistakes lie in the tails, so they can only lower the power.
    """
    means, covariance = (moment.cpu() for moment in statistics.held_out_moments())
    values, vectors = torch.linalg.eigh(covariance)
    root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    labels, seen = torch.arange(_DRAWS) % len(means), torch.ones(len(means), dtype=torch.bool)
    noise = torch.randn(_DRAWS, len(means), generator=torch.Generator().manual_seed(0))
    scores = means[labels].float() + noise @ root.float()
    accuracy = (scores.argmax(dim=1) == labels).float().mean().item()
    accuracy = max(accuracy, 1 / len(means))
    limit = accuracy + math.sqrt(accuracy * (1 - accuracy) / int(statistics.counts.sum()))

    def claims_too_much(power: float) -> bool:
        return Calibration(power, as_power=True)(scores, seen).amax(dim=1).mean().item() > limit

    low, high = 0.0, _FIRST_POWER + _POWER_GROWTH * math.log(len(means))
    for _ in range(_HALVINGS if claims_too_much(high) else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if claims_too_much(middle) else (middle, high)
    return high
