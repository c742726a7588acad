"""CLIP's image tower as a timm ViT, and its text tower over embedded tokens."""

import copy
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from avl_prompts.backbones.clip_loading import activation
from avl_prompts.backbones.frozen import Frozen, probe_image


@torch.no_grad()
def image_tower(clip: Any) -> VisionTransformer:
    """The tower up to its projection, on the same weights, with their pixel statistics."""
    visual, block = clip.visual, clip.visual.transformer.resblocks[0]
    width = len(visual.class_embedding)
    with torch.device("meta"):
        vit = VisionTransformer(
            img_size=visual.image_size,
            patch_size=visual.patch_size,
            num_classes=0,
            embed_dim=width,
            depth=len(visual.transformer.resblocks),
            num_heads=block.attn.num_heads,
            mlp_ratio=(block.mlp.c_fc.out_features + 0.5) / width,  # timm rounds down.
            pre_norm=True,
            norm_layer=partial(nn.LayerNorm, eps=block.ln_1.eps),
            act_layer=partial(copy.deepcopy, activation(visual)),
            weight_init="skip",
        )
    if isinstance(visual.ln_pre, nn.Identity):
        vit.norm_pre = nn.Identity()
    weights = {name: weight for name, weight in clip.state_dict().items() if name != "visual.proj"}
    vit.load_state_dict(checkpoint_filter_fn(weights, vit), assign=True)
    pixels = getattr(visual, "preprocess_cfg", {})
    vit.pretrained_cfg = {  # type: ignore[assignment]
        "mean": pixels.get("mean", open_clip.OPENAI_DATASET_MEAN),
        "std": pixels.get("std", open_clip.OPENAI_DATASET_STD),
    }
    vit.backbone_name = getattr(clip, "backbone_name", None)  # type: ignore[assignment]
    image = probe_image(3, *visual.image_size)
    expected = clip.encode_image(image)
    if not (vit.eval()(image) @ visual.proj - expected).norm() <= 1e-2 * expected.norm():
        raise ValueError(
            "The image tower's own output differs from a plain ViT's on the same weights. "
            "It has hooks, patched methods or weights that are not finite."
        )
    return vit


class ImageProjection(Frozen):
    """From the ViT's width into the space that images and texts share, in fp32."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.weight = clip.visual.proj
        self.freeze()

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled @ self.weight


class TextTower(Frozen):
    """Takes over the text side of `clip`, without its table of token embeddings."""

    scale: Tensor
    bias: Tensor

    def __init__(self, clip: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer = clip.transformer
        self.positions = clip.positional_embedding
        self.norm = clip.ln_final
        self.projection = clip.text_projection
        bias = torch.zeros(()) if clip.logit_bias is None else clip.logit_bias.detach()
        self.register_buffer("scale", clip.logit_scale.detach().exp(), persistent=False)
        self.register_buffer("bias", bias, persistent=False)
        self.cast(dtype)
        self.freeze()

    def cast(self, dtype: torch.dtype) -> None:
        self.transformer.to(dtype)

    def forward(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """Unit features in fp32, read at `ends`. Attention is causal, so padding is optional."""
        length = tokens.shape[1]
        x = (tokens + self.positions[:length]).to(self.transformer.get_cast_dtype())
        # Float, because open_clip 4 inverted the meaning of boolean masks.
        x = self.transformer(x, attn_mask=x.new_full((length, length), -torch.inf).triu(1))
        x = x.gather(1, ends.view(-1, 1, 1).expand(-1, 1, x.shape[2])).squeeze(1)
        return F.normalize(self.norm(x.float()) @ self.projection)

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        return self.scale * F.normalize(image_features) @ text_features.T + self.bias
