"""The strategy that a run's settings describe, and what its unset ones stand for."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from avl_prompts import baselines
from avl_prompts.backbones.clip_loading import DEFAULT_CLIP, load_clip
from avl_prompts.backbones.loading import check_patches, load_vit
from avl_prompts.backbones.vit import DEFAULT_BACKBONE
from avl_prompts.backbones.weights import use_activation
from avl_prompts.data.augment import CropAndFlip
from avl_prompts.data.gaussian import PAPERS_EPOCHS
from avl_prompts.experiments.settings import RunSettings, chosen, filled
from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.plugins.gradient_projection import GradientProjectionPlugin
from avl_prompts.strategies.best import BestPrompt
from avl_prompts.strategies.clip import CLIPPrompt, ZeroShotCLIP
from avl_prompts.strategies.dualprompt import DualPrompt
from avl_prompts.strategies.l2p import L2P
from avl_prompts.strategies.single import SinglePrompt
from avl_prompts.strategies.template import PromptTemplate

_STRATEGIES: dict[str, Any] = {
    "best": BestPrompt,
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "single": SinglePrompt,
    "contrastive": SinglePrompt,
    "clip": CLIPPrompt,
    "zero-shot": ZeroShotCLIP,
    "naive": baselines.Naive,
    "ewc": baselines.EWC,
    "lwf": baselines.LwF,
    "replay": baselines.Replay,
    "derpp": baselines.DERPlusPlus,
    "bic": baselines.BiC,
    "icarl": baselines.ICaRL,
    "agem": baselines.AGEM,
    "joint": baselines.JointTraining,
}


def backbone_name(settings: RunSettings) -> str:
    return settings.backbone or (DEFAULT_CLIP if settings.uses_clip else DEFAULT_BACKBONE)


def load_backbone(settings: RunSettings) -> tuple[nn.Module, int]:
    """The backbone, and the longer side of the images that it will take."""
    if settings.uses_clip:
        clip = load_clip(backbone_name(settings))
        check_patches(settings.image_size or 1, clip.visual.patch_size)
        return clip, settings.image_size or max(clip.visual.image_size)
    vit = load_vit(backbone_name(settings), settings.image_size)
    if settings.defaults_version == 1 and vit.corrected_activation:  # It ran them with GELU.
        use_activation(vit, nn.GELU)
        vit.corrected_activation = False  # type: ignore[assignment]
    return vit, max(vit.patch_embed.img_size)


def with_defaults(settings: RunSettings, num_classes: int) -> RunSettings:
    """Only a task-free run's batch size stays unset, for the stream to choose."""
    strategy, keywords = _strategy_class(settings), _method_keywords(settings)
    task_free = settings.scenario == "task-free"
    epochs = PAPERS_EPOCHS if task_free else 1 if settings.streams else strategy.default_epochs
    projection, contrast = _defaults(GradientProjectionPlugin), _defaults(PromptContrastPlugin)
    if settings.uses_clip:
        projection["threshold"] = CLIPPrompt.PROJECTION_THRESHOLD
    projection["protect_values"] = GradientProjectionPlugin().protect_values
    weight = 1.0 if task_free else contrast["contrast_weight"]
    defaults = {
        "backbone": backbone_name(settings),
        "tasks": min(10, num_classes // 2),
        "min_crop_area": keywords["augment"].min_area,
        "flip": keywords["augment"].flip,
        "test_crop": 1.0,
        "lr": keywords["lr"],
        "batch_size": None if task_free else keywords["train_mb_size"],
        "epochs": epochs,
        "contrast.weight": weight,
        "contrast.previous_weight": weight,
        "contrast.loss": contrast["loss"],
        "statistics.enabled": True,
        **{f"statistics.{k}": v for k, v in _defaults(ClassStatisticsPlugin).items()},
        "clip.preset": "default",
        **{f"projection.{name}": value for name, value in projection.items()},
        **{f"baseline.{name}": value for name, value in keywords.items()},
        "baseline.masked_loss": settings.scenario == "task",
    }
    if settings.streams:
        defaults["recent_batches"] = _defaults(PromptTemplate)["recent_batches"]
        if not (settings.projects and settings.contrasts):  # Then each keeps its own.
            plugin = projection if settings.projects else contrast
            defaults["consolidate_every"] = plugin["consolidate_every"]
    settings = filled(settings, defaults)
    if task_free or settings.epochs is None:
        return settings
    return replace(settings, epochs=int(settings.epochs))


def prompt_settings(settings: RunSettings) -> dict[str, Any]:
    """The method's own keywords, such as lengths and layers."""
    keywords = _method_keywords(settings)
    if settings.is_baseline:
        return {}
    if settings.method == "zero-shot":
        return {"context": keywords["context"]}
    return {k: v for k, v in keywords.items() if k not in ("lr", "train_mb_size", "augment")}


def build_strategy(
    settings: RunSettings, backbone: nn.Module, class_names: list[str], evaluator: Any
) -> Any:
    """`settings` must have been through `with_defaults`, and have a batch size."""
    keywords = prompt_settings(settings) | chosen(settings.baseline)
    if settings.uses_clip:
        keywords |= {"class_names": class_names, "image_size": settings.image_size}
    else:
        keywords["num_classes"] = len(class_names)
    if settings.method != "zero-shot":
        assert settings.min_crop_area is not None
        assert settings.epochs is not None
        augment = CropAndFlip(settings.min_crop_area, bool(settings.flip))
        keywords |= {"lr": settings.lr, "train_mb_size": settings.batch_size, "augment": augment}
        if not settings.streams or settings.method == "joint":
            keywords["train_epochs"] = max(round(settings.epochs), 1)
    if not settings.is_baseline:
        keywords["compile"] = settings.compile
        if settings.streams:
            keywords["recent_batches"] = settings.recent_batches
    return _strategy_class(settings)(
        backbone=backbone,
        precision=settings.precision,
        device=settings.device,
        scenario="task" if settings.scenario == "task" else "class",
        test_crop=settings.test_crop,
        plugins=_plugins(settings),
        evaluator=evaluator,
        **keywords,
    )


def _plugins(settings: RunSettings) -> list[Any]:
    interval = settings.consolidate_every
    every: Any = {} if interval is None else {"consolidate_every": interval}
    plugins: list[Any] = []
    if settings.projects:
        plugins.append(GradientProjectionPlugin(**chosen(settings.projection), **every))
    if settings.contrasts:
        contrast = chosen(settings.contrast)
        plugins.append(PromptContrastPlugin(contrast.pop("weight"), **contrast, **every))
    if settings.solves_head:
        size, corrects = settings.statistics.size, settings.statistics.correct_drift
        assert size is not None
        plugins.append(ClassStatisticsPlugin(size, correct_drift=bool(corrects)))
    return plugins


def _method_keywords(settings: RunSettings) -> dict[str, Any]:
    strategy = _strategy_class(settings)
    if settings.is_baseline:
        return _defaults(baselines.Naive) | _defaults(strategy)
    if settings.uses_clip:
        own = chosen(settings.clip)
        preset = dict(CLIPPrompt.PAPER) if own.pop("preset", None) == "paper" else {}
        if preset and settings.defaults_version == 1:
            del preset["weight_decay"], preset["first_task_weight_decay"], preset["max_grad_norm"]
        return {"augment": CLIPPrompt.AUGMENT, **_defaults(CLIPPrompt), **preset, **own}
    keywords = {"augment": strategy.AUGMENT, **_defaults(strategy), **chosen(settings.prompts)}
    if len(settings.prompts.lengths or ()) == 1:
        keywords["lengths"] = keywords["lengths"][0]
    if strategy is DualPrompt:
        learned = keywords["keys"] == "learned" or settings.prompts.tunes_key_loss
        keywords["keys"] = "learned" if learned else "solved"
        if learned and keywords["key_loss_weight"] is None:
            keywords["key_loss_weight"] = 1.0
    if strategy is BestPrompt:
        keywords["class_statistics"] = settings.solves_head
        if keywords["drift_limit"] == "off" or settings.streams:
            keywords["drift_limit"] = None
    return keywords


def _strategy_class(settings: RunSettings) -> Any:
    return _STRATEGIES[settings.method.removesuffix("-pgp")]


def _defaults(cls: Any) -> dict[str, Any]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}
