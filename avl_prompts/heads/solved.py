"""A head that predicts from class statistics, and holds the head that trains the prompts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.heads.base import Calibration, Head, as_head
from avl_prompts.heads.statistics import ClassStatistics

_FIRST_POWER, _POWER_GROWTH = 2.25, 1 / 3
_TEXT_WEIGHT = 2.0
_DRAWS, _HALVINGS = 4096, 10


class SolvedHead(Head):
    """`head(features)` predicts, and `head.training_logits(features)` trains.

    Until the first `update` there is nothing to solve, and the trained head predicts.
    """

    learns_from = "features"

    def __init__(
        self, trained: nn.Module, statistics: ClassStatistics, layers: Sequence[int] = ()
    ) -> None:
        super().__init__()
        if isinstance(trained, nn.Sequential):
            raise ValueError(
                "Class statistics replace one layer. Pass the name of the model's last layer as "
                "head=."
            )
        self.trained = trained
        self.statistics = statistics
        self.layers = tuple(layers)
        self.out_features = len(statistics.counts)

    def forward(self, features: Tensor) -> Tensor:
        if self.statistics.is_empty:
            # Hooks on both heads must see one call.
            return self.trained.forward(self.last_layer(features))
        return self.exported()(features.to(self.statistics.means.device)).to(features.device)

    @property
    def reads_names(self) -> bool:
        return as_head(self.trained).reads_names and not self.statistics.random_only

    def last_layer(self, features: Tensor) -> Tensor:
        return features[:, : self.statistics.widths[0]] if self.layers else features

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
        if (weight := saved["solved"]) is not None:
            weight = F.pad(weight, (0, self.out_features - weight.shape[1]))
            self.statistics.weight = weight.to(self.statistics.projection)
            self.statistics.leverage = saved["leverage"]

    def calibration(self, seen: Tensor) -> Calibration:
        if self.statistics.is_empty:
            return as_head(self.trained).calibration(seen)
        statistics, labels = self.statistics, self.statistics.counts.nonzero()[:, 0]
        drawn, truths = _draw(*statistics.held_out_moments(with_last_layer=self.reads_names))
        if self.reads_names:
            scores, features = drawn.to(statistics.means).tensor_split([len(labels)], dim=1)
            scores = scores.new_zeros(_DRAWS, self.out_features).index_copy(1, labels, scores)
            drawn = self._with_texts()(scores, features)[:, labels].cpu()
        return Calibration(_power(drawn, truths, int(statistics.counts.sum())), as_power=True)

    def exported(self) -> Callable[[Tensor], Tensor]:
        if self.statistics.is_empty:
            scores = as_head(self.trained).exported()
            return lambda features: scores(self.last_layer(features))
        solved = self.statistics.exported()
        if not self.reads_names:
            return solved
        with_texts = self._with_texts()
        return lambda features: with_texts(solved(features), self.last_layer(features))

    def _with_texts(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function of solved scores and features, which mixes in the texts' probabilities.

        A text's share falls from 1 as its class gains images. It is smaller where the texts often
        mistake one class's mean for another's.
        """
        statistics, texts = self.statistics, as_head(self.trained).exported()
        counts, device = statistics.counts, next(self.trained.parameters()).device
        unknown = (counts == 0) & ~statistics.taught

        def chances(features: Tensor) -> Tensor:
            logits = texts(features.to(device)).to(counts.device)
            return logits.masked_fill(unknown, -torch.inf).softmax(dim=1)

        guesses = chances(statistics.means[:, statistics.last_layer]).argmax(dim=1)
        hits = ((guesses == torch.arange(len(counts), device=counts.device)) & (counts > 0)).sum()
        trust = _TEXT_WEIGHT * (hits + 1) / ((counts > 0).sum() + 2)
        share = trust / (trust + counts.sqrt())
        return lambda scores, features: (1 - share) * scores + share * chances(features)


def training_logits(head: nn.Module, features: Tensor) -> Tensor:
    """Return the logits for the loss. A head without `training_logits` trains as it predicts."""
    return getattr(head, "training_logits", head)(features)


def _draw(means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return Gaussian rows around each of the means in turn, and the index of each row's mean."""
    values, vectors = torch.linalg.eigh(covariance.cpu().double())
    root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    labels = torch.arange(_DRAWS) % len(means)
    noise = torch.randn(_DRAWS, len(root), generator=torch.Generator().manual_seed(0))
    return means.cpu()[labels] + noise @ root.float(), labels


def _power(scores: Tensor, labels: Tensor, images: int) -> float:
    """Return the usual power for so many classes, or a lower one if that is overconfident.

    Gaussian scores with the held-out moments tell a weak model's accuracy well. They flatter a
    good one, whose mistakes lie in the tails, so they can only lower the power.
    """
    seen = torch.ones(scores.shape[1], dtype=torch.bool)
    accuracy = (scores.argmax(dim=1) == labels).float().mean().item()
    accuracy = max(accuracy, 1 / len(seen))
    limit = accuracy + math.sqrt(accuracy * (1 - accuracy) / images)

    def is_overconfident(power: float) -> bool:
        return Calibration(power, as_power=True)(scores, seen).amax(dim=1).mean().item() > limit

    low, high = 0.0, _FIRST_POWER + _POWER_GROWTH * math.log(len(seen))
    for _ in range(_HALVINGS if is_overconfident(high) else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if is_overconfident(middle) else (middle, high)
    return high
