"""Losses between a prediction and its target, each (batch, width), whose rows are pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.checks import check_non_negative, check_positive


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
