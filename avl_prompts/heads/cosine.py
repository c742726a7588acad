"""Heads that score a class by the cosine between its weights and the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.checks import check_counts
from avl_prompts.heads.base import Calibration, Head

_MEAN_LOG_ODDS = 10.0  # An image at its class's mean has these against a typical other class.


class ClassMeans(Head):
    """A class's weights are the sum of its features, which points where their mean does."""

    learns_from = "features"

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        check_counts(num_classes=num_classes)
        self.in_features, self.out_features = width, num_classes
        self.weight = nn.Parameter(torch.zeros(num_classes, width), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return _cosines(features, self.weight)

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        self.weight.addmm_(F.one_hot(labels, self.out_features).T.to(features), features)

    def calibration(self, seen: Tensor) -> Calibration:
        if seen.sum() < 2:
            return Calibration()
        # This variance is one minus the mean cosine between two classes.
        distance = F.normalize(self.weight[seen]).var(dim=0).sum().item()
        return Calibration(_MEAN_LOG_ODDS / max(distance, 1e-6))


class CosineHead(Head):
    """Scores a class by the cosine between its weights and the features, times a learned scale."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        check_counts(num_classes=num_classes)
        self.in_features, self.out_features = width, num_classes
        self.weight = nn.Parameter(torch.empty(num_classes, width).uniform_(-1, 1) / width**0.5)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * _cosines(features, self.weight)


class NearestMean(Head):
    """iCaRL's scores: minus the distance from the unit feature to each class's mean."""

    means: Tensor

    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.out_features = len(means)
        self.register_buffer("means", means)

    def forward(self, features: Tensor) -> Tensor:
        return -(F.normalize(features)[:, None] - self.means).norm(dim=2)


def _cosines(features: Tensor, weight: Tensor) -> Tensor:
    return F.normalize(features) @ F.normalize(weight).T
