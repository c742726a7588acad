"""Losses that tie the current prompt's features to the previous prompt's.

Each takes two tensors of the shape (batch, width), whose rows are pairs. A contrastive loss takes
a prediction and its target, and a `Distillation` takes a student's and a teacher's features.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.checks import check_counts, check_non_negative, check_positive


class SimSiamLoss(nn.Module):
    """The mean negative cosine of the pairs (Chen and He, 2021).

    Examples:
        >>> SimSiamLoss()(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0]]))
        tensor(-0.6000)
    """

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return -F.cosine_similarity(prediction, target).mean()


class InfoNCELoss(nn.Module):
    """Cross-entropy of finding a prediction's own target in the batch (van den Oord et al., 2018).

    The logits are cosines over `temperature`.

    Examples:
        >>> InfoNCELoss(temperature=1.0)(torch.eye(2), torch.eye(2))
        tensor(0.3133)
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        check_positive(temperature=temperature)
        self.temperature = temperature

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        logits = F.normalize(prediction) @ F.normalize(target).T / self.temperature
        return (logits.logsumexp(dim=1) - logits.diagonal()).mean()


class BarlowTwinsLoss(nn.Module):
    """Pulls the cross-correlation of the two sides towards the identity (Zbontar et al., 2021).

    Examples:
        >>> twins = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
        >>> BarlowTwinsLoss()(twins, twins)
        tensor(0.0100)
    """

    def __init__(self, redundancy_weight: float = 0.005) -> None:
        super().__init__()
        check_non_negative(redundancy_weight=redundancy_weight)
        self.redundancy_weight = redundancy_weight

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        correlation = _standardised(prediction).T @ _standardised(target) / len(target)
        invariance = (correlation.diagonal() - 1).square().sum()
        return invariance + self.redundancy_weight * _off_diagonal_energy(correlation)


class VICRegLoss(nn.Module):
    """Squared error, with variance and covariance terms for each side (Bardes et al., 2022).

    Examples:
        >>> spread = torch.tensor([[2.0], [-2.0]])
        >>> VICRegLoss()(spread, spread + 1)
        tensor(25.)
    """

    def __init__(
        self,
        invariance_weight: float = 25.0,
        variance_weight: float = 25.0,
        covariance_weight: float = 1.0,
    ) -> None:
        super().__init__()
        check_non_negative(
            invariance_weight=invariance_weight,
            variance_weight=variance_weight,
            covariance_weight=covariance_weight,
        )
        self.invariance_weight = invariance_weight
        self.variance_weight = variance_weight
        self.covariance_weight = covariance_weight

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        invariance = self.invariance_weight * F.mse_loss(prediction, target)
        return invariance + self._spread(prediction) + self._spread(target)

    def _spread(self, x: Tensor) -> Tensor:
        x = x - x.mean(dim=0)
        covariance = x.T @ x / max(len(x) - 1, 1)
        collapse = (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean()
        redundancy = _off_diagonal_energy(covariance) / x.shape[1]
        return self.variance_weight * collapse + self.covariance_weight * redundancy


def _standardised(x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, dim=0, correction=0)
    return (x - mean) / (variance + 1e-5).sqrt()


def _off_diagonal_energy(matrix: Tensor) -> Tensor:
    return (matrix - matrix.diagonal().diag()).square().sum()


class Distillation(nn.Module):
    """The base class for a loss on the features themselves, without a projector or a predictor."""

    def observe(self, features: Tensor, task_loss: Tensor) -> None:
        """Called at every training step, from the first task on, before the backward pass."""

    def consolidate(self) -> None:
        """Called when the student becomes the teacher."""


class PODNetLoss(Distillation):
    """PODNet's flat term: the squared distance of unit features (Douillard et al., 2020).

    Examples:
        >>> PODNetLoss()(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0]]))
        tensor(0.8000)
    """

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _squared_differences(student, teacher).sum(dim=1).mean()


class VIDLoss(Distillation):
    """Variational information distillation (Ahn et al., 2019).

    The teacher's negative log-likelihood per channel, less its constant, under a Gaussian with a
    learned variance per channel. The mean is a linear map of the student, at first the identity.

    Examples:
        >>> VIDLoss(width=2, initial_variance=1.0)(torch.zeros(1, 2), torch.ones(1, 2)).detach()
        tensor(0.5000)
    """

    _MIN_VARIANCE = 1e-5

    def __init__(self, width: int, initial_variance: float = 5.0) -> None:
        super().__init__()
        check_counts(width=width)
        check_positive(initial_variance=initial_variance)
        self.weight = nn.Parameter(torch.eye(width))
        self.bias = nn.Parameter(torch.zeros(width))
        inverse_softplus = initial_variance + math.log(-math.expm1(-initial_variance))
        self.raw_variance = nn.Parameter(torch.full((width,), inverse_softplus))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        variance = F.softplus(self.raw_variance) + self._MIN_VARIANCE
        error = F.linear(student, self.weight, self.bias) - teacher
        return 0.5 * (error.square() / variance + variance.log()).mean()


class AFCLoss(Distillation):
    """Adaptive feature consolidation (Kang et al., 2022).

    The squared differences of unit features, weighted by each channel's importance. That is the
    squared gradient of each image's task loss, summed over all steps before the latest
    `consolidate` and scaled to a mean of 1. Until then all channels count equally.

    Examples:
        >>> AFCLoss(width=2)(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0]]))
        tensor(0.8000)
    """

    importance: Tensor
    squared_gradients: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        check_counts(width=width)
        self.register_buffer("importance", torch.ones(width))
        self.register_buffer("squared_gradients", torch.zeros(width))

    def observe(self, features: Tensor, task_loss: Tensor) -> None:
        (gradient,) = torch.autograd.grad(task_loss, features, retain_graph=True)
        per_image = len(features) * gradient  # The task loss is a mean over the batch.
        self.squared_gradients += per_image.square().sum(dim=0).nan_to_num(0, 0)

    def consolidate(self) -> None:
        if (mean := self.squared_gradients.mean()) > 0:
            self.importance.copy_(self.squared_gradients / mean)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (self.importance * _squared_differences(student, teacher)).sum(dim=1).mean()


def _squared_differences(student: Tensor, teacher: Tensor) -> Tensor:
    return (F.normalize(student) - F.normalize(teacher)).square()
