"""Get a timm model by its name, from the hub, a folder or a file of weights."""

import difflib
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import QuickGELU
from timm.models import eva, vision_transformer
from torch import nn

_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
# DINO's checkpoints hold the optimizer's rates as NumPy's numbers, under NumPy 1's names.
_SCALAR: Any = np.float64().__reduce__()[0]
_NUMPY_SCALARS: Any = [_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")]
_NUMPY_SCALARS += [np.dtype, np.dtypes.Float64DType]


def split_file(name: str) -> tuple[str, Path | None]:
    """`NAME@FILE` takes the weights from a file. After `hf-hub:`, an @ names a revision."""
    name, _, file = (name, "", "") if name.startswith(_SOURCES) else name.partition("@")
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
        cause = "its config is not timm's" if isinstance(error, KeyError) else in_brief(error)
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


def in_brief(error: Exception) -> str:
    """torch lists every key of a state dict that does not fit."""
    return textwrap.shorten(str(error), 300)


def _load_file(model: Any, file: Path) -> None:
    """timm's own loading lets weights be missing when it drops the classifier."""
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
            f"{file} does not hold weights for this architecture: {in_brief(error)} Name the "
            "architecture that it was trained with, or save the ViT's own state dict under timm's "
            "keys."
        ) from None


def _backbone_weights(file: Path, model: Any) -> dict[str, Any]:
    """Of a training checkpoint, the copy that its authors evaluate."""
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
    """A file does not say how its model's pixels were normalised. timm's tag does."""
    names = [name for name in timm.list_pretrained() if name.partition(".")[0] == architecture]
    configs: list[Any] = [timm.get_pretrained_cfg(name) for name in names]
    if len({(tuple(config.mean), tuple(config.std)) for config in configs}) > 1:
        raise ValueError(
            f"The pretrained versions of {architecture} differ in how they normalise pixels. Add "
            "the tag of the version that the file holds or was fine-tuned from, as in "
            f"{names[0]}@FILE."
        )


def _close_names(name: str) -> list[str]:
    """First by the words that they share, which finds timm's name for another library's."""
    words = re.findall(r"[a-z0-9]+", name.lower().rpartition("/")[2])

    def closeness(known: str) -> tuple[int, int, float]:
        own = re.findall(r"[a-z0-9]+", known)
        spelling = difflib.SequenceMatcher(None, name, known).ratio()
        return len(set(words) & set(own)), -abs(len(own) - len(words)), spelling

    return sorted(timm.list_pretrained(["vit*", "deit*", "eva*"]), key=closeness, reverse=True)[:3]
