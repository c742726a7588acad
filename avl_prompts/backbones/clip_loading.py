"""Get a private copy of an open_clip model, and refuse those that we would get wrong."""

import copy
import difflib
from pickle import UnpicklingError
from typing import Any

import open_clip
import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from safetensors import SafetensorError
from torch import nn

from avl_prompts.backbones.weights import in_brief, split_file
from avl_prompts.config.training import DEFAULT_CLIP

_VOCABULARY = 49408
# A built model does not record where its weights came from, so OpenAI's ViT-B/32, B/16 and L/14
# are known by the start of their class token.
_OPENAI_CLASS_TOKENS = (
    (0.002059, 0.0007911, -0.007475, -0.007664, -0.006317, -0.002669),
    (0.01721, -0.5701, 0.1725, -0.001945, 1.003, 0.02355),
    (0.01384, 0.2357, -0.1285, -0.2083, 0.006292, 0.001128),
)


def load_clip(backbone: str | nn.Module) -> Any:
    """An fp32 `open_clip.CLIP` on the CPU that shares nothing with `backbone`."""
    model: Any = _download(backbone) if isinstance(backbone, str) else backbone
    if problems := _unsupported_parts(model):
        raise ValueError(
            "The backbone must be an open_clip CLIP with a plain ViT and CLIP's own text tower. "
            f"Unsupported: {', '.join(problems)}"
        )
    if _is_openais(model) and type(activation(model.visual)) is not QuickGELU:
        raise ValueError(
            "These are OpenAI's weights, which were trained with QuickGELU, in a model with "
            f"{type(activation(model.visual)).__name__}. Build the architecture whose name ends "
            "in -quickgelu."
        )
    return (model if isinstance(backbone, str) else copy.deepcopy(model)).cpu().float().eval()


def activation(tower: Any) -> nn.Module:
    return tower.transformer.resblocks[0].mlp.gelu


def _download(name: str) -> nn.Module:
    name, file = split_file(name)
    architecture, tag = (name, None) if name.startswith(("hf-hub:", "local-dir:")) else _split(name)
    options = {}
    if file is not None:  # The tag says how the file's model normalises pixels.
        config = open_clip.get_pretrained_cfg(architecture, tag)
        options = {"image_mean": config["mean"], "image_std": config["std"]}
        name, tag = f"{name}@{file}", str(file)
    try:
        model = open_clip.create_model_from_pretrained(
            architecture, tag, return_transform=False, **options
        )
    except (RuntimeError, UnpicklingError, SafetensorError) as error:
        raise ValueError(
            f"open_clip cannot load the backbone {name!r} ({in_brief(error)})"
        ) from None
    model.backbone_name = name
    return model


def _split(name: str) -> tuple[str, str]:
    """Checked before anything is downloaded. open_clip only warns of the wrong activation."""
    architecture, _, tag = name.partition("/")
    if not (weights := open_clip.get_pretrained_cfg(architecture, tag)):
        names = [f"{a}/{t}" for a, t in open_clip.list_pretrained() if _activation_fits(a, t)]
        close = difflib.get_close_matches(name, names)
        raise ValueError(
            f"Unknown CLIP backbone {name!r}. Name an open_clip architecture and its weights, "
            f"such as {', '.join(close or [DEFAULT_CLIP])}."
        )
    if not _activation_fits(architecture, tag):
        trained, built = (
            ("QuickGELU", "GELU") if weights.get("quick_gelu") else ("GELU", "QuickGELU")
        )
        plain = architecture.removesuffix("-quickgelu")
        right = f"{plain}-quickgelu" if trained == "QuickGELU" else plain
        raise ValueError(
            f"The weights {tag!r} were trained with {trained}, but {architecture} has {built}. "
            f"Use {right}/{tag}."
        )
    return architecture, tag


def _activation_fits(architecture: str, tag: str) -> bool:
    built = (open_clip.get_model_config(architecture) or {}).get("quick_gelu", False)
    return built == open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)


def _is_openais(model: Any) -> bool:
    start = model.visual.class_embedding.detach()[:6].cpu().float()
    return any(torch.allclose(start, torch.tensor(t), rtol=0.01) for t in _OPENAI_CLASS_TOKENS)


def _unsupported_parts(model: Any) -> list[str]:
    visual = getattr(model, "visual", None)
    problems = [] if type(model) is open_clip.CLIP else [f"model {type(model).__name__}"]
    if visual is not None and type(visual) is not VisionTransformer:
        problems.append(f"image tower {type(visual).__name__}")
    if problems or visual is None:
        return problems
    blocks = [*visual.transformer.resblocks, *model.transformer.resblocks]
    faults = {
        "attention pooling": visual.attn_pool is not None,
        f"image pooling {visual.pool_type!r}": visual.pool_type != "tok",
        "custom attention blocks": any(type(b) is not ResidualAttentionBlock for b in blocks),
        "layer scale": type(blocks[0].ls_1) is not nn.Identity,
        f"text pooling {model.text_pool_type!r}": model.text_pool_type != "argmax",
        "text attention that is not causal": model.attn_mask is None,
        f"a vocabulary of {model.vocab_size} tokens": model.vocab_size != _VOCABULARY,
        "a text projection with a bias, or none": type(model.text_projection) is not nn.Parameter,
    }
    return [name for name, found in faults.items() if found]
