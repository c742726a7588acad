"""A trained model from its checkpoint, without Avalanche."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from avl_prompts.backbones.clip_loading import load_clip
from avl_prompts.backbones.clip_towers import image_tower
from avl_prompts.backbones.hardware import Precision, resolve_device, resolve_dtype
from avl_prompts.backbones.identity import check_same_backbone
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.classifier import Classifier
from avl_prompts.models.base import PromptModel
from avl_prompts.models.clip import CLIPModel
from avl_prompts.models.dualprompt import DualPromptModel
from avl_prompts.models.l2p import L2PModel
from avl_prompts.models.single import SinglePromptModel
from avl_prompts.models.solved_head import SolvedHead
from avl_prompts.models.statistics import ClassStatistics
from avl_prompts.storage.checkpoint import read_checkpoint

_MODELS: dict[str, Any] = {
    model.__name__: model for model in (CLIPModel, DualPromptModel, L2PModel, SinglePromptModel)
}


def load_model(
    folder: str | Path,
    *,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "cpu",
    precision: Precision | None = None,
) -> Classifier:
    """The model in a checkpoint folder, or in a run's, ready for inference.

    Args:
        backbone: By default the one that the checkpoint names. Pass it if it had no name, or has
            moved. Its weights must be the same.
        precision: By default fp32 if it was trained so, and otherwise "auto".
    """
    state = read_checkpoint(folder)
    settings, names = state["settings"], state["class_names"] or []
    if settings["model"] not in _MODELS:
        raise ValueError(
            f"{settings['model']} is not one of this library's models. Build its strategy, and "
            "call strategy.load."
        )
    if (backbone := backbone or state["backbone"]["name"] or state["backbone"]["built_as"]) is None:
        raise ValueError("The checkpoint's backbone has no name. Pass the same one as backbone=.")
    device = resolve_device(device)
    trained_in: Precision = "fp32" if settings["precision"] == "fp32" else "auto"
    dtype = resolve_dtype(precision or trained_in, device)
    with torch.random.fork_rng(devices=[]):
        model = _build(state, backbone, dtype)
    model.backbone.use_activation(check_same_backbone(state["backbone"], model))
    model.restore(state["weights"])
    named = {label: name for label, name in enumerate(names) if name is not None}
    names = [named.get(label, str(label)) for label in range(state["num_classes"])]
    shapes, depth = [(h, w) for h, w in state["images"]["shapes"]], state["images"]["bit_depth"]
    classifier = Classifier(model, state["classes"]["seen"], names, shapes, depth)
    classifier.requires_grad_(False).to(device).eval()
    if isinstance(model.head, SolvedHead) and not model.head.statistics.is_empty:
        model.head.statistics.solve()
    return classifier


def _build(state: dict[str, Any], backbone: str | nn.Module, dtype: torch.dtype) -> PromptModel:
    settings, head = state["settings"], [state["num_classes"]]
    if _MODELS[settings["model"]] is CLIPModel:
        clip = load_clip(backbone)
        backbone, head = image_tower(clip), [clip, state["class_names"]]
    height, width = settings["image_size"]
    size = height if height == width else None  # Only a square can have been asked for.
    frozen = FrozenViT(backbone, image_size=size, dtype=dtype, test_crop=settings["test_crop"])
    model = _MODELS[settings["model"]](frozen, *head, **settings["prompts"])
    if any(name.startswith("head.trained.") for name in state["weights"]):
        features = len(state["weights"].get("head.statistics.gram", ()))
        statistics = ClassStatistics(model.head.in_features, state["num_classes"], features)
        model.head = SolvedHead(model.head, statistics)
    return model
