"""EASE: each task has adapters of its own, and each class a prototype under every task's."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts import Adapters, CosineHead, FrozenViT, Head, PerTask, PromptModel
from avl_prompts.methods.ease import EASEOptions

if TYPE_CHECKING:
    from avl_prompts import ImageSet


class Prototypes(Head):
    """Predicts from all tasks' features, and trains a cosine head on the latest task's alone."""

    tasks: Tensor
    """The task of each class, or -1."""

    def __init__(self, width: int, num_classes: int, others_weight: float) -> None:
        super().__init__()
        self.width, self.out_features, self.others_weight = width, num_classes, others_weight
        self.trained, means = CosineHead(width, num_classes), nn.Module()
        means.register_buffer("rows", torch.zeros(num_classes, width))
        self.means = PerTask(means)
        self.register_buffer("tasks", torch.full((num_classes,), -1))

    def forward(self, features: Tensor) -> Tensor:
        means = F.normalize(torch.stack([own.rows for own in self.means], dim=1), dim=2)
        is_own = self.tasks[:, None] == torch.arange(means.shape[1], device=means.device)
        weights = torch.where(is_own, 1, self.others_weight / max(means.shape[1] - 1, 1))
        features = F.normalize(features.unflatten(1, (-1, self.width)), dim=2)
        return features.flatten(1) @ (weights[..., None] * means).flatten(1).T

    def training_logits(self, features: Tensor) -> Tensor:
        return self.trained(features[:, -self.width :])

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Set the latest task's prototypes, and estimate earlier classes' under later adapters."""
        means, tasks = [own.rows for own in self.means], self.tasks
        for label in labels.unique():
            tasks[label] = len(means) - 1
            own = features[labels == label].mean(dim=0).split(self.width)
            for rows, mean in zip(means, own, strict=True):
                rows[label] = mean
        for later in range(len(means)):
            for task, rows in enumerate(means[:later]):
                cosines = F.normalize(rows[tasks == task]) @ F.normalize(rows[tasks >= later]).T
                means[later][tasks == task] = cosines.softmax(dim=1) @ means[later][tasks >= later]


class EASEModel(PromptModel):
    """The features are those under each task's adapters, side by side, so they widen."""

    options: EASEOptions
    growing = ("head.trained.weight", "head.means.", "head.tasks")

    def __init__(self, backbone: FrozenViT, num_classes: int, options: EASEOptions) -> None:
        head = Prototypes(backbone.width, num_classes, options.others_weight)
        super().__init__(backbone, head, options)
        self.adapters = PerTask(Adapters(backbone, options.adapter_width, options.adapter_scale))

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        options, head = self.options, self.head
        self.adapters.begin_task(Adapters(self.backbone, options.adapter_width))
        head.means.begin_task()
        head.trained.load_state_dict(CosineHead(head.width, head.out_features).state_dict())

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:  # type: ignore[override]
        tokens = self.backbone.embed(x)
        return torch.cat([self.backbone(tokens, adapters()) for adapters in self.adapters], dim=1)

    def training_features(self, x: Tensor) -> tuple[Tensor, float]:
        edits = [*self.adapters][-1](self.options.dropout if self.training else 0.0)
        return self.backbone(self.backbone.embed(x), edits), 0.0

    def finish_experience(self, images: "ImageSet") -> None:
        labels, features = images.collect(lambda x: [self.features(x)])
        self.head.add(features, labels)
