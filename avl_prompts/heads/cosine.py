"""Heads that score a class by the cosine between its weights and the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.checks import check_counts


class ClassMeans(nn.Module):
    """A class's weights are the sum of its features, which points where their mean does."""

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


class CosineHead(nn.Module):
    """Trained weights, and one trained scale for all classes."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        check_counts(num_classes=num_classes)
        self.in_features, self.out_features = width, num_classes
        self.weight = nn.Parameter(torch.empty(num_classes, width).uniform_(-1, 1) / width**0.5)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * _cosines(features, self.weight)


def _cosines(features: Tensor, weight: Tensor) -> Tensor:
    return F.normalize(features) @ F.normalize(weight).T
