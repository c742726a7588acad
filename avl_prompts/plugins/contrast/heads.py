"""The contrast's projector and predictor."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _BatchNorm(nn.BatchNorm1d):
    """A batch of one has no variance, so it is normalised with the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return super().forward(x)
        assert self.running_mean is not None
        assert self.running_var is not None
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class ContrastHeads(nn.Module):
    """A linear projector to half the width with batch normalisation, and a square predictor.

    `previous_projector` is None until `freeze_projector` is called.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        half = max(width // 2, 1)
        self.projector = nn.Sequential(nn.Linear(width, half, bias=False), _BatchNorm(half))
        self.predictor = nn.Linear(half, half)
        self.previous_projector: nn.Module | None = None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The projector's output z, and the predictor's q."""
        z = self.projector(features)
        return z, self.predictor(z)

    @torch.no_grad()
    def targets(self, previous_features: Tensor) -> list[Tensor]:
        """The features through the projector, and through the previous one if there is one."""
        projectors = (self.projector, self.previous_projector)
        return [projector(previous_features) for projector in projectors if projector is not None]

    def freeze_projector(self) -> None:
        self.previous_projector = copy.deepcopy(self.projector).requires_grad_(False).eval()
        self.previous_projector.zero_grad()
