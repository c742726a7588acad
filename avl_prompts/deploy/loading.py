"""A trained model from its checkpoint."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from avl_prompts.backbones.hardware import resolve_device, resolve_dtype
from avl_prompts.backbones.identity import check_same_backbone
from avl_prompts.backbones.size_notice import SlowSizeWarning
from avl_prompts.config.registry import Method, find_method, imported, method_of_model
from avl_prompts.config.training import Precision
from avl_prompts.deploy.classifier import Classifier
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.models.prompt_model import PromptModel, built
from avl_prompts.storage.checkpoint import read_checkpoint


def load_model(
    folder: str | Path,
    *,
    method: str | type | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "cpu",
    precision: Precision | None = None,
) -> Classifier:
    """Load a trained model for inference, without importing Avalanche.

    Args:
        folder: A checkpoint's folder, or a run's.
        method: The strategy's class, or "FILE.py:CLASS", if the method is your own and is not
            installed. A checkpoint never causes a file to be imported.
        backbone: By default the one that the checkpoint names. Pass it if it had no name, or if its
            file has moved. Its weights must be the same.
        device: The device to load the model on.
        precision: By default fp32 if the model was trained in fp32, and otherwise "auto".

    Returns:
        The model, in evaluation mode.
    """
    state = read_checkpoint(folder)
    classifier = classifier_of(state, method, backbone, device, precision)
    head = classifier.model.head
    if isinstance(head, SolvedHead) and not (statistics := head.statistics).is_empty:
        saved = state["solved"]  # Solving takes seconds, so it is kept if an evaluation did it.
        statistics.leverage = state.get("leverage")
        statistics.weight = statistics.solve() if saved is None else saved.to(statistics.projection)
    return classifier


def classifier_of(
    state: dict[str, Any],
    method: str | type | None,
    backbone: str | nn.Module | None,
    device: str | torch.device,
    precision: Precision | None = None,
) -> Classifier:
    """The model in a checkpoint's state, with any solved head yet to be solved."""
    found = _method_of(state["settings"], method)
    if (backbone := backbone or state["backbone"]["name"] or state["backbone"]["built_as"]) is None:
        raise ValueError("The checkpoint's backbone has no name. Pass the same one as backbone=.")
    device = resolve_device(device)
    in_fp32 = state["settings"]["options"]["precision"] == "fp32"
    dtype = resolve_dtype(precision or ("fp32" if in_fp32 else "auto"), device)
    settled_size = warnings.catch_warnings(action="ignore", category=SlowSizeWarning)
    with torch.random.fork_rng(devices=[]), settled_size:
        model = _build(found, state, backbone, dtype)
    model.backbone.use_activation(check_same_backbone(state["backbone"], model))
    model.restore(state["weights"])
    shapes, depth = [(h, w) for h, w in state["images"]["shapes"]], state["images"]["bit_depth"]
    classifier = Classifier(model, state["classes"]["seen"], class_names_in(state), shapes, depth)
    return classifier.requires_grad_(False).to(device).eval()


def class_names_in(state: dict[str, Any]) -> list[str]:
    """A label without a name is its own."""
    named = {i: name for i, name in enumerate(state["class_names"] or ()) if name is not None}
    return [named.get(label, str(label)) for label in range(state["num_classes"])]


def _method_of(settings: dict[str, Any], named: str | type | None) -> Method:
    model = settings["model"]
    method = method_of_model(model, settings["package"]) if named is None else find_method(named)
    if method is None:
        raise ValueError(
            f"{model!r} is not a model of this library or of an installed method. Name its "
            "strategy, as in --method my_file.py:MyMethod or load_model(folder, method=MyMethod)."
        )
    if getattr(imported(method.model), "__name__", None) != model:
        raise ValueError(f"The checkpoint holds a {model!r}, which is not {method.name}'s model")
    return method


def _build(
    method: Method, state: dict[str, Any], backbone: str | nn.Module, dtype: torch.dtype
) -> PromptModel:
    saved, specs = method.options.absent() | state["settings"]["options"], method.options.specs()
    height, width = saved["image_size"]
    saved["image_size"] = height if height == width else None  # Only a square can be asked for.
    del saved["train_epochs"]
    given = {
        name: tuple(value)
        if isinstance(value, list) and "list" not in str(specs[name].type)
        else value
        for name, value in saved.items()
        if name in specs
    }
    classes = state["class_names" if method.options.TAKES_CLASS_NAMES else "num_classes"]
    model = built(imported(method.model), backbone, classes, method.options.of(given), dtype)
    if any(name.startswith("head.trained.") for name in state["weights"]):
        features = len(state["weights"].get("head.statistics.gram", ()))
        statistics = ClassStatistics(model.head.in_features, state["num_classes"], features)
        model.head = SolvedHead(model.head, statistics)
    return model
