"""A model's view of a fixed set of images, at one point in training."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.manifold import TSNE
from torch import Tensor

from avl_prompts.checks import check_counts
from avl_prompts.models.probing import HeadInput, evaluating
from avl_prompts.passes import ImageSet
from avl_prompts.plugins.contrast.plugin import PromptContrastPlugin
from avl_prompts.view import StrategyView


@dataclass(frozen=True)
class Checkpoint:
    """The `features`, `logits` and `labels` of some images, on the CPU, with one row per image."""

    features: Tensor
    logits: Tensor
    labels: Tensor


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
    """The outputs of the contrastive plugin's projector and predictor for `features`, on the
    CPU."""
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
