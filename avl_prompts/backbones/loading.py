"""Get a private copy of a timm ViT, and refuse architectures that `run_block` would get wrong."""

import copy
from typing import Any

from timm.layers import Attention, AttentionRope, GluMlp, Mlp, PatchEmbed, SwiGLU
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva, EvaAttention, EvaBlock
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from avl_prompts.backbones.weights import create_timm_model
from avl_prompts.checks import check_counts

MAX_PATCHES = 128**2
# Each model's block and attentions. A subclass may keep every attribute and still compute
# something else, so types must match exactly.
_PARTS: dict[type, tuple[Any, tuple[type, ...]]] = {
    VisionTransformer: (Block, (Attention,)),
    VisionTransformerDistilled: (Block, (Attention,)),
    Eva: (EvaBlock, (EvaAttention, AttentionRope)),
}
# By name, since older versions of timm lack the last.
_ROPES = [f"RotaryEmbedding{kind}" for kind in ("Cat", "Mixed", "DinoV3", "MRope")]


def load_vit(backbone: str | nn.Module, image_size: int | None = None) -> VisionTransformer | Eva:
    """A headless fp32 ViT on the CPU that shares nothing with `backbone`."""
    check_counts(image_size=image_size)
    model = create_timm_model(backbone) if isinstance(backbone, str) else backbone
    if problems := _unsupported_parts(model):
        raise ValueError(
            f"The backbone must be a plain timm VisionTransformer or Eva. Unsupported: {problems}"
        )
    assert isinstance(model, VisionTransformer | Eva)
    vit = model if isinstance(backbone, str) else copy.deepcopy(model)
    vit.reset_classifier(0)
    vit.cpu().float().eval()
    if image_size is not None and (image_size, image_size) != tuple(vit.patch_embed.img_size):
        patch = vit.patch_embed.patch_size
        check_patches(image_size, patch)
        if any(image_size % side for side in patch):
            raise ValueError(f"image_size {image_size} is not a multiple of the patch size {patch}")
        trains = vit.pos_embed is not None and vit.pos_embed.requires_grad
        vit.set_input_size(img_size=(image_size, image_size))
        if vit.pos_embed is not None:  # timm has made a new parameter of it.
            vit.pos_embed.requires_grad_(trains)
    return vit


def check_nothing_to_train(backbone: str | nn.Module) -> None:
    """Refuse a model whose weights the user means to train, before it is frozen whole.

    Those are the weights of layers that the user added, such as LoRA's, and any that were left
    trainable when others were frozen.
    """
    if not isinstance(backbone, nn.Module):
        return
    weights = {n: w for n, w in backbone.named_parameters() if not n.startswith("head")}
    trainable = [name for name, weight in weights.items() if weight.requires_grad]
    if len(trainable) == len(weights):
        added = [f"{name}." for name, layer in backbone.named_modules() if _is_added(name, layer)]
        trainable = [name for name in trainable if name.startswith(tuple(added))]
    if trainable:
        raise ValueError(
            f"A prompt method freezes its whole backbone, so it would not train {trainable[0]} "
            f"or the {len(trainable) - 1} other weight(s) that you added or left trainable. Call "
            "backbone.requires_grad_(False) to use them as they are, or train them with one of "
            "avl_prompts.baselines."
        )


def _is_added(name: str, layer: nn.Module) -> bool:
    wraps_a_layer = isinstance(layer, nn.Sequential) and name.startswith("blocks.")
    stock = type(layer).__module__.startswith(("torch.nn.modules.", "timm.", "open_clip."))
    return wraps_a_layer or not stock


def check_patches(image_size: int, patch: tuple[int, int]) -> None:
    if (patches := (image_size // patch[0]) * (image_size // patch[1])) > MAX_PATCHES:
        raise ValueError(
            f"image_size {image_size} gives {patches:,} patches, and the limit is {MAX_PATCHES:,}"
        )


def _unsupported_parts(model: Any) -> str:
    if type(model) not in _PARTS:
        return f"model {type(model).__name__}"
    block_type, attention_types = _PARTS[type(model)]
    problems = []
    if type(model.patch_embed) is not PatchEmbed:
        problems.append(f"patch embedding {type(model.patch_embed).__name__}")
    if (rope := getattr(model, "rope", None)) is not None and type(rope).__name__ not in _ROPES:
        problems.append(f"rotary embedding {type(rope).__name__}")
    if not model.global_pool:
        problems.append("global_pool='' (choose 'token' or 'avg')")
    for block in model.blocks:
        if type(block) is not block_type:
            problems.append(f"block {type(block).__name__}")
            continue
        if type(block.attn) not in attention_types:
            problems.append(f"attention {type(block.attn).__name__}")
        if type(block.mlp) not in (Mlp, GluMlp, SwiGLU):
            problems.append(f"MLP {type(block.mlp).__name__}")
    return ", ".join(dict.fromkeys(problems))
