"""Compare feature spaces by their eigenvectors.

Features are (images, width). Their space is that of the uncentred second moment, with the
largest eigenvalue first. Each result has one cosine per eigenvector, up to the lower rank, since
the eigenvectors of a zero eigenvalue are arbitrary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# As a share of the largest eigenvalue. Rounding in fp32 features makes ones of about 1e-14.
_NOISE = 1e-10


class Eigenspace(NamedTuple):
    values: Tensor
    vectors: Tensor
    """In columns."""


def eigenspace(features: Tensor) -> Eigenspace:
    """The non-zero eigenvalues of the features' second moment E[f fᵀ], and their eigenvectors."""
    if features.ndim != 2 or not features.numel():
        raise ValueError(f"Features must be (images, width), got {tuple(features.shape)}")
    if not features.isfinite().all() or not features.any():
        raise ValueError("Features must be finite, and not all zero")
    _, singular, rows = torch.linalg.svd(features.detach().cpu().double(), full_matrices=False)
    values = singular.square() / len(features)
    kept = values > _NOISE * values[0]
    return Eigenspace(values[kept], rows[kept].T)


def corresponding_angles(first: Tensor, second: Tensor) -> Tensor:
    """The absolute cosines between two sets of features' eigenvectors of the same index."""
    return _corresponding(*_eigenspaces([first, second]))


def angles_by_task_gap(checkpoints: Sequence[Tensor]) -> dict[int, Tensor]:
    """For each gap, the corresponding angles averaged over all checkpoints that far apart.

    `checkpoints` holds the features of the same images after each task.
    """
    spaces = _eigenspaces(checkpoints)
    rank = min((len(space.values) for space in spaces), default=0)
    return {
        gap: torch.stack(
            [_corresponding(a, b)[:rank] for a, b in zip(spaces, spaces[gap:], strict=False)]
        ).mean(dim=0)
        for gap in range(1, len(spaces))
    }


def weighted_projection_angles(reference: Tensor, features: Tensor) -> Tensor:
    """cos(v, M v) for each eigenvector v of `features`, where M is the reference's E[f fᵀ].

    Unlike the corresponding angle, it does not jump when two eigenvectors change places. An
    eigenvector that M maps to zero scores 0.
    """
    old, new = _eigenspaces([reference, features])
    overlaps = old.vectors.T @ new.vectors[:, : len(old.values)]
    projected = old.values[:, None] * overlaps
    lengths = projected.norm(dim=0).clamp(min=torch.finfo(torch.float64).tiny)
    return (overlaps * projected).sum(dim=0) / lengths


def eigenspace_alignment(projected: Tensor, predicted: Tensor) -> Tensor:
    """How close each eigenvector of the projector's outputs is to being one of the predictor's."""
    return weighted_projection_angles(predicted, projected)


def _eigenspaces(features: Sequence[Tensor]) -> list[Eigenspace]:
    spaces = [eigenspace(f) for f in features]
    if len(widths := sorted({len(space.vectors) for space in spaces})) > 1:
        raise ValueError(f"Feature spaces of the widths {widths} cannot be compared")
    return spaces


def _corresponding(first: Eigenspace, second: Eigenspace) -> Tensor:
    rank = min(len(first.values), len(second.values))
    return (first.vectors[:, :rank] * second.vectors[:, :rank]).sum(dim=0).abs()
