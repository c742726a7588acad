"""Frozen pretrained weights, and the fingerprints that a checkpoint stores in their place."""

import copy
import hashlib
import json
import math
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor, nn


class Frozen(nn.Module):
    """A module of pretrained weights, which always stays in evaluation mode.

    `freeze` turns the weights into buffers outside the state dict. Optimizers, EWC and checkpoints
    then never see them, and deep copies such as LwF's share them.
    """

    def freeze(self) -> None:
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)
        self.eval()

    def cast(self, dtype: torch.dtype) -> None:
        """Convert the weights that do nearly all the computing to `dtype`."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False) if self.training else self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update({id(weight): weight for weight in self.buffers()})
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__dict__, memo))
        return clone


def probe_image(*shape: int) -> Tensor:
    """A fixed batch of one prepared image, on which two models can be compared."""
    return torch.arange(math.prod(shape)).float().sin().view(1, *shape)


def identify(model: Any) -> dict[str, Any]:
    """Describe a prompt model's backbone by name, fingerprint and output on a fixed image.

    A model that the user built has no `name`, since its weights may be anything. `built_as` is
    then the name of the pretrained weights that it may hold.
    """
    backbone, config = model.backbone, getattr(model.backbone.vit, "pretrained_cfg", {})
    if backbone.fingerprint is None:
        backbone.fingerprint = _frozen_fingerprint(model)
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
    """Refuse a backbone other than the saved one, and return the activation it was trained with."""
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
    """Hash what may change under one backbone name: the weights, and a folder's configuration."""
    digest = xxhash.xxh3_64()
    for _, weight in sorted(backbone.named_parameters(), key=lambda item: item[0]):
        digest.update(weight.detach().contiguous().numpy().data)
    if name.startswith("local-dir:"):
        for file in sorted(Path(name.removeprefix("local-dir:")).glob("*config.json")):
            digest.update(json.dumps(json.loads(file.read_bytes()), sort_keys=True).encode())
    return digest.hexdigest()


def _frozen_fingerprint(model: nn.Module) -> str:
    """Hash a model's frozen weights, rounded to bf16 so that fp32 and bf16 give the same hash.

    The position embedding and CLIP's exponentiated scale are left out, because they round
    differently from machine to machine. The probe checks the former. Rotary tables are left out
    too, because they vary with timm's version, but learned rotary frequencies count.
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
