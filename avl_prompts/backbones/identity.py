"""Recognise a backbone again, without storing it."""

import hashlib
from typing import Any

import torch
from torch import nn

from avl_prompts.backbones.frozen import Frozen


def identify(model: Any) -> dict[str, Any]:
    """The name, the fingerprint and the output on a fixed image of a prompt model's backbone."""
    backbone = model.backbone
    if backbone.fingerprint is None:
        backbone.fingerprint = _fingerprint(model)
    return {"name": backbone.name, "fingerprint": backbone.fingerprint, "probe": backbone.probe}


def check_same_backbone(saved: dict[str, Any], model: nn.Module) -> None:
    now = identify(model)
    names = (saved["name"] or "a model without a name", now["name"] or "the one given")
    if saved["fingerprint"] != now["fingerprint"]:
        raise ValueError(
            f"The checkpoint was trained on another backbone: {names[0]}, whose weights differ "
            f"from those of {names[1]}"
        )
    if (saved["probe"] - now["probe"]).norm() > 1e-3 * saved["probe"].norm():
        raise ValueError(
            f"The checkpoint was trained on another backbone: {names[0]}, which differs from "
            f"{names[1]} in its image size, position embedding, activation or pooling"
        )


def _fingerprint(model: nn.Module) -> str:
    """Of the weights rounded to bf16, so that either precision gives the same.

    Resizing the position embedding rounds differently from machine to machine, so the probe
    stands in for it, and likewise CLIP's exponentiated scale is left out.
    """
    digest = hashlib.sha256()
    for module in model.modules():
        if isinstance(module, Frozen):
            for name, weight in sorted(module.named_buffers(), key=lambda item: item[0]):
                if not name.endswith(("pos_embed", "scale")):
                    rounded = weight.flatten().bfloat16().view(torch.int16)
                    digest.update(rounded.cpu().numpy().astype("<i2").tobytes())
    return digest.hexdigest()
