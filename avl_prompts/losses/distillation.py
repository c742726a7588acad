"""Losses between a student's and a teacher's pooled features, each (batch, width)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.checks import check_counts, check_positive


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
