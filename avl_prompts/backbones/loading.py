"""Load a timm ViT by name, from a file or from a model, and refuse unsupported architectures."""

import copy
import difflib
import math
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import Attention, AttentionRope, GluMlp, Mlp, PatchEmbed, QuickGELU, SwiGLU
from timm.models import eva, vision_transformer
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva, EvaAttention, EvaBlock
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from avl_prompts import distributed
from avl_prompts.checks import check_counts

MAX_PATCHES = 128**2
# Each model's block and attentions. A subclass may keep every attribute and still compute
# something else, so types must match exactly.
_SUPPORTED_PARTS: dict[type, tuple[Any, tuple[type, ...]]] = {
    VisionTransformer: (Block, (Attention,)),
    VisionTransformerDistilled: (Block, (Attention,)),
    Eva: (EvaBlock, (EvaAttention, AttentionRope)),
}
# These are matched by name, because older versions of timm lack MRope.
_ROPES = [f"RotaryEmbedding{kind}" for kind in ("Cat", "Mixed", "DinoV3", "MRope")]
_USUAL_SIDE = 224
_WARNING_COST = 2  # As a multiple of the cost at the usual side.
_HUB_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
# DINO's checkpoints hold the optimizer's rates as NumPy's numbers, under NumPy 1's names.
_SCALAR: Any = np.float64().__reduce__()[0]
_NUMPY_SCALARS: Any = [_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")]
_NUMPY_SCALARS += [np.dtype, np.dtypes.Float64DType]


def load_vit(backbone: str | nn.Module, image_size: int | None = None) -> VisionTransformer | Eva:
    """Return a headless fp32 ViT on the CPU that shares nothing with `backbone`."""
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
    if type(model) not in _SUPPORTED_PARTS:
        return f"model {type(model).__name__}"
    block_type, attention_types = _SUPPORTED_PARTS[type(model)]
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


class SlowSizeWarning(UserWarning):
    """The backbone's own image size costs far more computation than 224 pixels would."""


def warn_if_slow(vit: Any, image_size: int | None) -> None:
    """Warn of a backbone with a costly image size, unless the user chose an `image_size`."""
    height, width = vit.patch_embed.img_size
    step = math.lcm(*vit.patch_embed.patch_size)
    side = max(round(_USUAL_SIDE / step), 1) * step
    cost = _multiply_adds(vit, height, width) / _multiply_adds(vit, side, side)
    if image_size is None and cost >= _WARNING_COST and distributed.rank() == 0:
        keep = f", or image_size={height} to keep the size without this warning"
        warnings.warn(
            f"The backbone's own image size, {height} x {width} pixels, takes about {cost:.1f} "
            f"times the computation of {side} x {side}. Pass image_size={side} "
            f"(--image-size {side}) for a faster run{keep if height == width else ''}.",
            SlowSizeWarning,
            stacklevel=2,
        )


def _multiply_adds(vit: Any, height: int, width: int) -> int:
    """Estimate the cost of one block's linear maps and attention at an image size."""
    patch = vit.patch_embed.patch_size
    tokens = vit.num_prefix_tokens + (height // patch[0]) * (width // patch[1])
    return tokens * vit.embed_dim * (12 * vit.embed_dim + 2 * tokens)


def split_file(name: str) -> tuple[str, Path | None]:
    """Split `NAME@FILE` into the name and the file. After `hf-hub:`, an @ names a revision."""
    name, _, file = (name, "", "") if name.startswith(_HUB_PREFIXES) else name.partition("@")
    if not file:
        return name, None
    if not (path := Path(file).expanduser().absolute()).is_file():
        raise ValueError(f"The backbone's weights {path} are not a file")
    return name, path


def create_timm_model(name: str) -> nn.Module:
    architecture, file = split_file(name)
    try:
        model: Any = timm.create_model(architecture, pretrained=file is None, num_classes=0)
    except (RuntimeError, KeyError, ValueError) as error:
        cause = "its config is not timm's" if isinstance(error, KeyError) else shorten_error(error)
        close = _close_names(architecture)
        hint = f" Close names: {', '.join(close)}." if architecture not in close else ""
        raise ValueError(
            f"Unknown backbone {name!r}, or timm cannot load it ({cause}).{hint}"
        ) from error
    if file is not None:
        _check_statistics_are_known(architecture)
        _load_file(model, file)
    model.backbone_name = architecture if file is None else f"{architecture}@{file}"
    # timm builds these with GELU, and only notes that they were trained otherwise.
    notes = str(getattr(model, "pretrained_cfg", {}).get("notes"))
    has_it = any(isinstance(layer, QuickGELU) for layer in model.modules())
    model.corrected_activation = "natively QuickGELU" in notes and not has_it
    if model.corrected_activation:
        use_activation(model, QuickGELU)
    return model


def use_activation(vit: Any, activation: type[nn.Module]) -> None:
    for block in vit.blocks:
        block.mlp.act = activation().eval()


def shorten_error(error: Exception) -> str:
    """Shorten an error's message, since torch lists every key of a state dict that does not fit."""
    return textwrap.shorten(str(error), 300)


def _load_file(model: Any, file: Path) -> None:
    """Load weights strictly. timm's own loader allows missing ones when it drops the classifier."""
    try:
        if file.suffix == ".npz":
            model.load_pretrained(str(file))
        else:
            family = eva if isinstance(model, eva.Eva) else vision_transformer
            weights = family.checkpoint_filter_fn(_backbone_weights(file, model), model)
            heads = ("head.", "head_dist.")
            model.load_state_dict({k: v for k, v in weights.items() if not k.startswith(heads)})
    except Exception as error:  # Each format's reader has errors of its own.
        raise ValueError(
            f"{file} does not hold weights for this architecture: {shorten_error(error)} Name the "
            "architecture that it was trained with, or save the ViT's own state dict under timm's "
            "keys."
        ) from None


def _backbone_weights(file: Path, model: Any) -> dict[str, Any]:
    """Read a file's weights. From DINO's or MoCo's checkpoint, take the evaluated copy."""
    with torch.serialization.safe_globals(_NUMPY_SCALARS):
        stored = timm.models.load_state_dict(str(file))
    weights = timm.models.clean_state_dict(stored.get("teacher", stored))
    for part in ("backbone.", "base_encoder."):  # DINO's and MoCo's.
        if own := {k.removeprefix(part): v for k, v in weights.items() if k.startswith(part)}:
            shape = model.embed_dim, model.blocks[0].attn.num_heads
            if part == "base_encoder." and shape == (384, 6):  # No weight's shape would show it.
                raise ValueError(
                    "MoCo v3's ViT-Small has 12 attention heads, and timm's has 6. Build it with "
                    "num_heads=12, load its weights and pass that model."
                )
            return own
    return weights


def _check_statistics_are_known(architecture: str) -> None:
    """Require a tag if the architecture's versions normalise pixels differently."""
    names = [name for name in timm.list_pretrained() if name.partition(".")[0] == architecture]
    configs: list[Any] = [timm.get_pretrained_cfg(name) for name in names]
    if len({(tuple(config.mean), tuple(config.std)) for config in configs}) > 1:
        raise ValueError(
            f"The pretrained versions of {architecture} differ in how they normalise pixels. Add "
            "the tag of the version that the file holds or was fine-tuned from, as in "
            f"{names[0]}@FILE."
        )


def _close_names(name: str) -> list[str]:
    """Suggest timm names. Shared words count most, which also matches another library's names."""
    words = re.findall(r"[a-z0-9]+", name.lower().rpartition("/")[2])

    def closeness(known: str) -> tuple[int, int, float]:
        own = re.findall(r"[a-z0-9]+", known)
        spelling = difflib.SequenceMatcher(None, name, known).ratio()
        return len(set(words) & set(own)), -abs(len(own) - len(words)), spelling

    return sorted(timm.list_pretrained(["vit*", "deit*", "eva*"]), key=closeness, reverse=True)[:3]
