"""Record a model's features for a fixed set of images, and compare them between tasks.

Features have the shape (images, width). Their space is described by the eigenvectors of their
uncentred second moment, with the largest eigenvalue first. A comparison gives one cosine per
eigenvector up to the lower rank, since the eigenvectors of a zero eigenvalue are arbitrary.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.manifold import TSNE
from torch import Tensor

from avl_prompts.checks import check_counts
from avl_prompts.models.probing import HeadInput, evaluating
from avl_prompts.passes import ImageSet
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.view import StrategyView

# An eigenvalue below this share of the largest is zero. Rounding in fp32 gives about 1e-14.
_NOISE = 1e-10


@dataclass(frozen=True)
class Checkpoint:
    """The `features`, `logits` and `labels` of some images, on the CPU, with one row per image."""

    features: Tensor
    logits: Tensor
    labels: Tensor


class Eigenspace(NamedTuple):
    """Eigenvalues, and their eigenvectors as the columns of a matrix."""

    values: Tensor
    vectors: Tensor


def take_checkpoint(
    strategy: StrategyView, experience: Any, max_images: int = 1000, head: str = "head"
) -> Checkpoint:
    """Compute the model's current features and logits for the images of a test experience.

    Args:
        strategy: The strategy whose model is read.
        experience: The test experience.
        max_images: The most images to use. They are evenly spaced, and the same at every call.
        head: The name of the model's submodule that reads the pooled features.
    """
    check_counts(max_images=max_images)
    images = ImageSet.of_test(strategy, experience)
    count = min(len(images), max_images)
    spaced = replace(images, indices=[i * len(images) // count for i in range(count)])

    def features_and_logits(x: Tensor) -> list[Tensor]:
        with closing(HeadInput(strategy.model, head)) as tap:
            logits = strategy.model(x)
            return [tap.take().float().cpu(), logits.float().cpu()]

    labels, features, logits = spaced.collect(features_and_logits)
    return Checkpoint(features, logits, labels.cpu())


def contrast_outputs(plugin: PromptContrastPlugin, features: Tensor) -> tuple[Tensor, Tensor]:
    """Pass `features` through the projector and predictor. The outputs are on the CPU."""
    if plugin.heads is None or not plugin.has_trained_projector:
        raise ValueError(
            "The plugin has no trained projector: that takes two stages, and a contrastive loss"
        )
    with evaluating(plugin.heads):
        z, q = plugin.heads(features.to(plugin.heads.predictor.weight))
    return z.cpu(), q.cpu()


def tsne(logits: Sequence[Tensor], seed: int = 0) -> Tensor:
    """Embed several checkpoints' logits in one t-SNE plane, as (checkpoints, images, 2)."""
    points = torch.stack(list(logits)).detach().cpu().flatten(0, 1).numpy().astype(np.float64)
    if len(points) < 2 or points.shape[1] < 2:
        raise ValueError(f"t-SNE needs two points and two classes, got {points.shape}")
    embedding = TSNE(perplexity=min(30, max((len(points) - 1) / 3, 1)), random_state=seed)
    return torch.from_numpy(embedding.fit_transform(points)).view(len(logits), -1, 2)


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
