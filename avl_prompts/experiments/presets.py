"""What a run's unset settings stand for, and the strategy that they describe."""

import inspect
from dataclasses import asdict, replace
from typing import Any, TypeVar

from torch import nn

from avl_prompts.backbones.clip_loading import DEFAULT_CLIP, load_clip
from avl_prompts.backbones.loading import load_vit
from avl_prompts.backbones.vit import DEFAULT_BACKBONE
from avl_prompts.data.augment import CropAndFlip
from avl_prompts.data.gaussian import PAPERS_EPOCHS
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.plugins.gradient_projection import GradientProjectionPlugin
from avl_prompts.strategies.clip import CLIPPrompt, ZeroShotCLIP
from avl_prompts.strategies.dualprompt import DualPrompt
from avl_prompts.strategies.l2p import L2P
from avl_prompts.strategies.single import SinglePrompt
from avl_prompts.strategies.template import PromptTemplate

_STRATEGIES = {
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "single": SinglePrompt,
    "contrastive": SinglePrompt,
    "clip": CLIPPrompt,
    "zero-shot": ZeroShotCLIP,
}
_Settings = TypeVar("_Settings")


def backbone_name(settings: RunSettings) -> str:
    return settings.backbone or (DEFAULT_CLIP if settings.uses_clip else DEFAULT_BACKBONE)


def load_backbone(settings: RunSettings) -> tuple[nn.Module, int]:
    """The backbone, and the longer side of the images that it will take."""
    if settings.uses_clip:
        clip = load_clip(backbone_name(settings))
        return clip, settings.image_size or max(clip.visual.image_size)
    vit = load_vit(backbone_name(settings), settings.image_size)
    return vit, max(vit.patch_embed.img_size)


def with_defaults(settings: RunSettings, num_classes: int) -> RunSettings:
    """Only a task-free run's batch size stays unset, for the stream to choose."""
    strategy, keywords = _strategy_class(settings), _method_keywords(settings)
    # A mirrored digit, or a corner of one, is not that digit.
    augment = CropAndFlip(0.8, flip=False) if settings.data == "digits" else keywords["augment"]
    task_free = settings.scenario == "task-free"
    settings = _filled(
        settings,
        backbone=backbone_name(settings),
        tasks=min(10, num_classes // 2),
        min_crop_area=augment.min_area,
        flip=augment.flip,
        lr=keywords["lr"],
        batch_size=None if task_free else keywords["train_mb_size"],
        epochs=PAPERS_EPOCHS if task_free else 1 if settings.streams else strategy.default_epochs,
    )
    if not task_free:
        settings = replace(settings, epochs=int(settings.epochs or 0))
    if settings.projects:
        usual = _defaults(GradientProjectionPlugin)["threshold"]
        threshold = CLIPPrompt.PROJECTION_THRESHOLD if settings.uses_clip else usual
        settings = replace(settings, projection=_filled(settings.projection, threshold=threshold))
    if settings.contrasts:
        weight = 1.0 if task_free else _defaults(PromptContrastPlugin)["contrast_weight"]
        contrast = _filled(settings.contrast, weight=weight, previous_weight=weight)
        settings = replace(settings, contrast=contrast)
    if settings.streams:
        settings = _filled(settings, recent_batches=_defaults(PromptTemplate)["recent_batches"])
        if settings.projects or settings.contrasts:
            plugin = GradientProjectionPlugin if settings.projects else PromptContrastPlugin
            settings = _filled(settings, consolidate_every=_defaults(plugin)["consolidate_every"])
    return settings


def prompt_settings(settings: RunSettings) -> dict[str, Any]:
    """The method's own keywords, such as lengths and layers."""
    keywords = _method_keywords(settings)
    if settings.method == "zero-shot":
        return {"context": keywords["context"]}
    return {k: v for k, v in keywords.items() if k not in ("lr", "train_mb_size", "augment")}


def build_strategy(
    settings: RunSettings, backbone: nn.Module, class_names: list[str], evaluator: Any
) -> PromptTemplate:
    """`settings` must have been through `with_defaults`, and have a batch size."""
    assert settings.min_crop_area is not None
    assert settings.flip is not None
    keywords = prompt_settings(settings)
    if settings.uses_clip:
        keywords |= {"class_names": class_names, "image_size": settings.image_size}
    else:
        keywords["num_classes"] = len(class_names)
    if settings.method != "zero-shot":
        keywords |= {"lr": settings.lr, "train_mb_size": settings.batch_size}
    if settings.streams:
        keywords["recent_batches"] = settings.recent_batches
    else:
        keywords["train_epochs"] = settings.epochs
    return _strategy_class(settings)(
        backbone=backbone,
        precision=settings.precision,
        device=settings.device,
        scenario="task" if settings.scenario == "task" else "class",
        augment=CropAndFlip(settings.min_crop_area, settings.flip),
        test_crop=settings.test_crop,
        plugins=_plugins(settings),
        evaluator=evaluator,
        **keywords,
    )


def _plugins(settings: RunSettings) -> list[Any]:
    every: Any = {"consolidate_every": settings.consolidate_every} if settings.streams else {}
    if settings.projects:
        return [GradientProjectionPlugin(**asdict(settings.projection), **every)]
    if settings.contrasts:
        contrast = asdict(settings.contrast)
        return [PromptContrastPlugin(contrast.pop("weight"), **contrast, **every)]
    return []


def _method_keywords(settings: RunSettings) -> dict[str, Any]:
    if not settings.uses_clip:
        return {"augment": CropAndFlip(), **_defaults(_strategy_class(settings))}
    chosen = {name: value for name, value in asdict(settings.clip).items() if value is not None}
    preset = CLIPPrompt.PAPER if chosen.pop("preset") == "paper" else {}
    return {"augment": CLIPPrompt.AUGMENT, **_defaults(CLIPPrompt), **preset, **chosen}


def _strategy_class(settings: RunSettings) -> Any:
    return _STRATEGIES[settings.method.removesuffix("-pgp")]


def _defaults(cls: Any) -> dict[str, Any]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _filled(settings: _Settings, **defaults: Any) -> _Settings:
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[type-var]
