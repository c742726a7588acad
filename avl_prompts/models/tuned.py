"""A timm ViT whose own weights train, for the baselines."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.backbones.blocks import fuses_attention
from avl_prompts.backbones.loading import load_vit, warn_if_slow
from avl_prompts.backbones.preprocess import preprocess_for
from avl_prompts.backbones.tokens import dropping_patches
from avl_prompts.models.feature_model import FeatureModel, linear_head


class TunedViT(nn.Module):
    """Computes pooled features from uint8 or prepared images, with `FrozenViT`'s preprocessing.

    The weights are fp32, and `dtype` is the format that a pass computes in. All of them train,
    unless the user has frozen some and not others.
    """

    def __init__(
        self,
        backbone: str | nn.Module,
        *,
        image_size: int | None,
        dtype: torch.dtype,
        test_crop: float,
    ) -> None:
        super().__init__()
        self.vit = load_vit(backbone, image_size)
        warn_if_slow(self.vit, image_size)
        if not any(weight.requires_grad for weight in self.vit.parameters()):
            self.vit.requires_grad_(True)
        self.preprocess = preprocess_for(self.vit, test_crop)
        self.dtype = dtype

    def keeping_patches(self, share: float) -> AbstractContextManager[None]:
        """Return a context in which a pass reads a random `share` of each image's patches."""
        return dropping_patches(self.vit, share) if share < 1 else nullcontext()

    def forward(self, x: Tensor) -> Tensor:
        x = self.preprocess.normalised(x).float()
        for block in self.vit.blocks:
            attention: Any = block.attn
            attention.fused_attn = fuses_attention(x.device, self.dtype)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.vit.forward_head(self.vit.forward_features(x), pre_logits=True).float()


class TunedModel(FeatureModel):
    def __init__(self, backbone: TunedViT, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = linear_head(backbone.vit.embed_dim, num_classes)

    def features(self, x: Tensor) -> Tensor:
        return self.backbone(x)
