"""VPT-NSP²: prompt tokens in every layer, which all tasks share."""

from collections.abc import Collection

import torch
from torch import Tensor

from avl_prompts import Edits, FrozenViT, LayerTokens, PromptModel
from avl_prompts.methods.nsp2 import NSP2Options


class NSP2Model(PromptModel):
    """`earlier` has the tokens as the last task left them. The projection is the plugin's."""

    options: NSP2Options
    earlier: Tensor

    def __init__(self, backbone: FrozenViT, num_classes: int, options: NSP2Options) -> None:
        super().__init__(backbone, num_classes, options)
        self.prompts = LayerTokens(backbone, dict.fromkeys(range(backbone.depth), options.length))
        self.register_buffer("earlier", torch.zeros(backbone.depth, options.length, backbone.width))
        self.begun, self.first_classes = 0, list[int]()

    def edits(self, x: Tensor) -> Edits:
        return self.prompts()

    @torch.no_grad()
    def begin_experience(self, classes: Collection[int] = ()) -> None:
        self.earlier.copy_(torch.stack([*self.prompts.tokens]))
        self.begun, self.first_classes = self.begun + 1, self.first_classes or sorted(classes)
        if self.begun == 2 and self.options.copy_first_head:
            new = sorted({*classes} - {*self.first_classes})[: len(self.first_classes)]
            for rows in self.trained_head.parameters():
                rows[new] = rows[self.first_classes[: len(new)]]

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """Both sides take the same operations, so that a task's first loss is exactly zero."""
        if self.begun < 2:
            return self.features(x), 0.0
        change = _shape_of(torch.stack([*self.prompts.tokens])) - _shape_of(self.earlier)
        return self.features(x), self.options.shape_weight * change.abs().mean(dim=-1).sum()

    def training_logits(self, features: Tensor) -> Tensor:
        return super().training_logits(features) / self.options.temperature

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.begun, *self.first_classes])

    def set_extra_state(self, state: Tensor) -> None:
        self.begun, *self.first_classes = state.tolist()


def _shape_of(tokens: Tensor) -> Tensor:
    return torch.stack(torch.std_mean(tokens, dim=-1, correction=0))
