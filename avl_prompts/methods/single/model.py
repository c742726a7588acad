"""One prefix shared by all tasks, with no query pass."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from avl_prompts.backbones.edits import Edits
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.methods.single import SinglePromptOptions
from avl_prompts.models.blocks import LowRankChanges, Prefixes
from avl_prompts.models.prompt_model import PromptModel

if TYPE_CHECKING:
    from avl_prompts.passes import ImageSet


class SinglePromptModel(PromptModel):
    options: SinglePromptOptions

    def __init__(self, backbone: FrozenViT, num_classes: int, options: SinglePromptOptions) -> None:
        super().__init__(backbone, num_classes, options)
        self.experiences, self.is_prompted = 0, True
        self.prompt = Prefixes(backbone, options.by_layer(backbone.depth))
        self.changes = self._new_changes()

    def edits(self, x: Tensor) -> Edits:
        return self.prompt() | self.changes()

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        if self.is_prompted:
            return super().features(x, layers=layers)
        return self.backbone(self.backbone.embed(x), layers=layers)

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        if self.options.first_task_only and self.experiences:
            self._freeze()
        self.experiences, self._classes = self.experiences + 1, len(classes)

    def read_experience(self, images: "ImageSet") -> None:
        """A prefix starts at random, and harms the features until a task has trained it."""
        least = self.options.min_first_task
        if self.experiences == 1 and least and (len(images) < least or self._classes == 1):
            self.is_prompted = False
            self._freeze()
            warnings.warn(
                f"The first task has {len(images)} images of {self._classes} class(es), too little "
                "to train a prompt on, so only the head will learn. To train one anyway, pass "
                "min_first_task=0 or --prompts.min-first-task 0.",
                stacklevel=2,
            )

    def training_logits(self, features: Tensor) -> Tensor:
        return super().training_logits(features) / self.options.temperature

    def stored_options(self) -> dict[str, Any]:
        lengths = self.options.by_layer(self.backbone.depth)
        return super().stored_options() | {"layers": [*lengths], "lengths": [*lengths.values()]}

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        if next(map(len, self.changes.down), 0) != self.options.rank:  # It is the checkpoint's.
            self.changes = self._new_changes().to(next(self.parameters()).device)
        super().restore(weights)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.experiences, self.is_prompted])

    def set_extra_state(self, state: Tensor) -> None:
        self.experiences, *prompted = state.flatten().tolist()
        self.is_prompted = all(prompted)

    def _freeze(self) -> None:
        for part in (self.prompt, self.changes):
            part.requires_grad_(False).zero_grad()

    def _new_changes(self) -> LowRankChanges:
        rank, scale = self.options.rank, self.options.rank_scale
        layers = range(self.backbone.depth if rank else 0)
        return LowRankChanges(self.backbone, layers, rank or 1, scale=scale)
