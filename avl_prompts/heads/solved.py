"""A head that predicts from class statistics, and holds the head that trains the prompts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.heads.base import Calibration, Head, as_head
from avl_prompts.heads.statistics import ClassStatistics

_FIRST_POWER, _POWER_GROWTH = 2.25, 1 / 3
_DRAWS, _HALVINGS = 4096, 10


class SolvedHead(Head):
    """`head(features)` predicts, and `head.training_logits(features)` trains.

    Until the first `update` there is nothing to solve, and the trained head predicts.
    """

    learns_from = "features"

    def __init__(self, trained: nn.Module, statistics: ClassStatistics) -> None:
        super().__init__()
        if isinstance(trained, nn.Sequential):
            raise ValueError(
                "Class statistics replace one layer. Pass the name of the model's last layer as "
                "head=."
            )
        self.trained = trained
        self.statistics = statistics
        self.out_features = len(statistics.counts)

    def forward(self, features: Tensor) -> Tensor:
        if self.statistics.is_empty:
            return self.trained.forward(features)  # Hooks on both heads must see one call.
        return self.statistics(features)

    def training_logits(self, features: Tensor) -> Tensor:
        return training_logits(self.trained, features)

    def update(self, features: Tensor, labels: Tensor) -> None:
        self.statistics.add(features, labels)

    def solve(self, taught: Sequence[int] = ()) -> None:
        self.statistics.taught[list(taught)] = True
        self.statistics.solve()

    def clear_statistics(self) -> None:
        self.statistics.clear()

    def solution(self) -> dict[str, Any]:
        if self.statistics.weight is None:
            return super().solution()
        return {"solved": self.statistics.weight, "leverage": self.statistics.leverage}

    def load_solution(self, saved: Mapping[str, Any]) -> None:
        if self.statistics.is_empty:
            return
        if saved["solved"] is None:
            self.solve()
        else:
            self.statistics.weight = saved["solved"].to(self.statistics.projection)
            self.statistics.leverage = saved["leverage"]

    def calibration(self, seen: Tensor) -> Calibration:
        if self.statistics.is_empty:
            return as_head(self.trained).calibration(seen)
        return Calibration(_power(self.statistics), as_power=True)

    def exported(self) -> Callable[[Tensor], Tensor]:
        if self.statistics.is_empty:
            return as_head(self.trained).exported()
        return self.statistics.exported()


def training_logits(head: nn.Module, features: Tensor) -> Tensor:
    """Return the logits for the loss. A head without `training_logits` trains as it predicts."""
    return getattr(head, "training_logits", head)(features)


def _power(statistics: ClassStatistics) -> float:
    """Return the usual power for so many classes, or a lower one if that is overconfident.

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

    def is_overconfident(power: float) -> bool:
        return Calibration(power, as_power=True)(scores, seen).amax(dim=1).mean().item() > limit

    low, high = 0.0, _FIRST_POWER + _POWER_GROWTH * math.log(len(means))
    for _ in range(_HALVINGS if is_overconfident(high) else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if is_overconfident(middle) else (middle, high)
    return high
