"""Build a trained model from its checkpoint."""

import warnings
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

import torch
from torch import nn

from avl_prompts.backbones.frozen import check_same_backbone
from avl_prompts.backbones.hardware import resolve_device, resolve_dtype
from avl_prompts.backbones.loading import SlowSizeWarning
from avl_prompts.config.method import Method, imported
from avl_prompts.config.registry import find_method, method_of_model
from avl_prompts.config.training import Precision
from avl_prompts.deploy.classifier import Classifier
from avl_prompts.deploy.saved import SavedModel
from avl_prompts.heads.base import as_head
from avl_prompts.heads.cosine import NearestMean
from avl_prompts.models.prompt_model import PromptModel, build_prompt_model, solved_head
from avl_prompts.text import printable

Task = int | Literal["all"] | None


class UnknownTaskWarning(UserWarning):
    """A task-incremental model was loaded without a task."""


def load_model(
    folder: str | Path,
    *,
    task: Task = None,
    method: str | type | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "cpu",
    precision: Precision | None = None,
) -> Classifier:
    """Load a trained model for inference, without importing Avalanche.

    Args:
        folder: A checkpoint's folder, or a finished run's.
        task: For a task-incremental model, the task label of the images, from 0. Only that task's
            classes then compete, as in its evaluation. With "all" every class does.
        method: The strategy's class, or "FILE.py:CLASS", if the method is your own and is not
            installed. A checkpoint never causes a file to be imported.
        backbone: By default the one that the checkpoint names. Pass it if it had no name, or if its
            file has moved. Its weights must be the same.
        device: The device to load the model on.
        precision: By default fp32 if the model was trained in fp32, and otherwise "auto".

    Returns:
        The model, in evaluation mode.
    """
    saved = SavedModel(folder)
    tasks = saved.tasks
    if task is None and tasks:
        warnings.warn(
            "This model is task-incremental. Without the task of its images it ranks all classes, "
            f"and is less accurate than in its evaluation. {_task_choices(saved)}",
            UnknownTaskWarning,
            stacklevel=2,
        )
    if task not in (None, "all", *tasks):
        raise ValueError(f"The model has no task {task!r}. {_task_choices(saved)}")
    classifier = build_classifier(saved, method, backbone, device, precision)
    if task in tasks:
        classifier.task, (classifier.experience, labels) = int(task or 0), tasks[task]
        classifier.seen.fill_(False)[sorted(labels)] = True
    as_head(classifier.model.head).load_solution(saved.state)
    match None if saved.statistics_options else saved.state.get("predicting_head"):
        case {"means": means}:
            classifier.model.head = NearestMean(means).to(classifier.seen.device)
        case {"weight": _} as weights:
            classifier.model.head.load_state_dict(weights)
    return classifier


def build_classifier(
    saved: SavedModel,
    method: str | type | None,
    backbone: str | nn.Module | None,
    device: str | torch.device,
    precision: Precision | None = None,
) -> Classifier:
    """Build the saved model and load its weights, but do not solve its head."""
    state = saved.state
    found = _method_of(state["settings"], method)
    if (backbone := backbone or state["backbone"]["name"] or state["backbone"]["built_as"]) is None:
        raise ValueError("The checkpoint's backbone has no name. Pass the same one as backbone=.")
    device = resolve_device(device)
    in_fp32 = state["settings"]["options"]["precision"] == "fp32"
    dtype = resolve_dtype(precision or ("fp32" if in_fp32 else "auto"), device)
    no_size_warning = warnings.catch_warnings(action="ignore", category=SlowSizeWarning)
    with torch.random.fork_rng(devices=[]), no_size_warning:
        model = _build(found, state, backbone, dtype)
    if (options := saved.statistics_options) is not None:
        shape = model.head.in_features, state["num_classes"]
        model.head = solved_head(model, model.head, shape, options, None)
    model.backbone.use_activation(check_same_backbone(state["backbone"], model))
    model.restore(state["weights"])
    shapes, depth = [(h, w) for h, w in state["images"]["shapes"]], state["images"]["bit_depth"]
    classifier = Classifier(model, state["classes"]["seen"], saved.class_names, shapes, depth)
    return classifier.requires_grad_(False).to(device).eval()


def _task_choices(saved: SavedModel) -> str:
    if not (tasks := saved.tasks):
        return "It was not trained with task labels, so leave the task out."
    names = saved.class_names
    lines = [
        printable(f"{task}: {shorten(', '.join(names[label] for label in sorted(own)), 70)}")
        for task, (_, own) in tasks.items()
    ]
    return "\n  ".join(["Give one of these as --task or task=, or 'all' for all classes:", *lines])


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
    del saved["train_epochs"], saved["optimizer"], saved["momentum"]
    given = {
        name: tuple(value)
        if isinstance(value, list) and "list" not in str(specs[name].type)
        else value
        for name, value in saved.items()
        if name in specs
    }
    classes = state["class_names" if method.options.TAKES_CLASS_NAMES else "num_classes"]
    return build_prompt_model(
        imported(method.model), backbone, classes, method.options.of(given), dtype
    )
