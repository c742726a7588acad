"""Check that a backbone is the one that a checkpoint was trained on, without storing it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from avl_prompts.backbones.frozen import Frozen


def identify(model: Any) -> dict[str, Any]:
    """The names, the fingerprint and the output on a fixed image of a prompt model's backbone.

    A model that the user built has no `name`, since its weights may be anything. `built_as` is
    then the name of the pretrained weights that it may hold.
    """
    backbone, config = model.backbone, getattr(model.backbone.vit, "pretrained_cfg", {})
    if backbone.fingerprint is None:
        backbone.fingerprint = _fingerprint(model)
    name = getattr(backbone.vit, "backbone_name", None)
    built_as = f"{config['architecture']}.{config['tag']}" if config.get("tag") else None
    if built_as and config.get("file"):
        built_as += f"@{config['file']}"
    return {
        "name": name,
        "built_as": None if name else built_as,
        "fingerprint": backbone.fingerprint,
        "probe": backbone.probes[backbone.activation],
    }


def check_same_backbone(saved: dict[str, Any], model: Any) -> Any:
    """Returns the activation that the checkpoint was trained with, for `use_activation`."""
    now = identify(model)
    trained_on = saved["name"] or "a model that was passed in"
    names = trained_on, now["name"] or "the one given"
    if saved["fingerprint"] != now["fingerprint"]:
        raise ValueError(
            f"The checkpoint was trained on another backbone: {names[0]}, whose weights differ "
            f"from those of {names[1]}. Pass the same model as backbone=, or name its weights as "
            "ARCHITECTURE@FILE."
        )
    probes = model.backbone.probes
    activation = min(probes, key=lambda key: (saved["probe"] - probes[key]).norm())
    if (saved["probe"] - probes[activation]).norm() > 1e-3 * saved["probe"].norm():
        raise ValueError(
            f"The checkpoint was trained on another backbone: {names[0]}, which differs from "
            f"{names[1]} in its image size, position embedding, activation or pooling, or in the "
            "precision that its weights were stored in"
        )
    return activation


def source_fingerprint(backbone: nn.Module, name: str) -> str:
    """Of all that a backbone's name leaves open: its weights, and a folder's configuration."""
    digest = xxhash.xxh3_64()
    for _, weight in sorted(backbone.named_parameters(), key=lambda item: item[0]):
        digest.update(weight.detach().contiguous().numpy().data)
    if name.startswith("local-dir:"):
        for file in sorted(Path(name.removeprefix("local-dir:")).glob("*config.json")):
            digest.update(json.dumps(json.loads(file.read_bytes()), sort_keys=True).encode())
    return digest.hexdigest()


def _fingerprint(model: nn.Module) -> str:
    """Of the weights rounded to bf16, so that either precision gives the same.

    Resizing the position embedding rounds differently from machine to machine, so the probe
    stands in for it, and likewise CLIP's exponentiated scale is left out. So are rotary tables,
    whose buffers also vary with timm's version, but not learned rotary frequencies.
    """
    digest = hashlib.sha256()
    for module in model.modules():
        if isinstance(module, Frozen):
            for name, weight in sorted(module.named_buffers(), key=lambda item: item[0]):
                rotary = name.startswith(("rotary.", "vit.rope.")) and name != "vit.rope.freqs"
                if not rotary and not name.endswith(("pos_embed", "scale")):
                    rounded = weight.flatten().bfloat16().view(torch.int16)
                    digest.update(rounded.cpu().numpy().astype("<i2").tobytes())
    return digest.hexdigest()
