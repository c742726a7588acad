"""A timm ViT whose own weights train."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.backbones.blocks import fuses_attention
from avl_prompts.backbones.frozen import probe_image
from avl_prompts.backbones.loading import load_vit, warn_if_slow
from avl_prompts.backbones.memo import FeatureStore
from avl_prompts.backbones.preprocess import preprocess_for
from avl_prompts.backbones.tokens import keeping_rows


class TunedViT(nn.Module):
    """Maps uint8 or prepared images to pooled features, by timm's own forward pass.

    The weights are fp32, and `dtype` is the format that a pass computes in. All of them train,
    unless the user has frozen some and not others. Its arguments are those of `FrozenViT`.

    Attributes:
        vit (nn.Module): The timm model, which you may change.
        width (int): The width of the features.
    """

    vit: Any
    activation = None
    fingerprint = ""  # A checkpoint holds all its weights.
    compiled_sizes: frozenset[int] = frozenset()

    def __init__(
        self,
        backbone: str | nn.Module,
        *,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        test_crop: float = 1.0,
    ) -> None:
        super().__init__()
        self.vit = load_vit(backbone, image_size)
        warn_if_slow(self.vit, image_size)
        if not any(weight.requires_grad for weight in self.vit.parameters()):
            self.vit.requires_grad_(True)
        self.width: int = self.vit.embed_dim
        self.preprocess, self.store = preprocess_for(self.vit, test_crop), FeatureStore()
        self.dtype = torch.float32
        with torch.no_grad():
            self.probes = {
                None: self(probe_image(len(self.preprocess.mean), *self.preprocess.size))
            }
        self.cast(dtype)

    def forward(self, images: Tensor) -> Tensor:
        rows, x = self.store.held(images, "rows"), self.preprocess.normalised(images).float()
        for block in self.vit.blocks:
            block.attn.fused_attn = fuses_attention(x.device, self.dtype)
        with (
            nullcontext() if rows is None else keeping_rows(self.vit, rows),
            torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32),
        ):
            return self.vit.forward_head(self.vit.forward_features(x), pre_logits=True).float()

    def cast(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def use_activation(self, activation: None) -> None:
        """It has only its own."""

    def setup(self) -> Hashable:
        preprocess = self.preprocess
        return self.dtype, preprocess.size, preprocess.test_crop, preprocess.interpolation
