"""What a run's unset settings stand for, and the strategy that they describe."""

import inspect
from dataclasses import asdict, replace
from typing import Any, TypeVar

from torch import nn

from avl_prompts.data.augment import CropAndFlip
from avl_prompts.data.gaussian import PAPERS_EPOCHS
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.plugins.gradient_projection import GradientProjectionPlugin
from avl_prompts.strategies.dualprompt import DualPrompt
from avl_prompts.strategies.l2p import L2P
from avl_prompts.strategies.single import SinglePrompt
from avl_prompts.strategies.template import PromptTemplate

_STRATEGIES = {
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "single": SinglePrompt,
    "contrastive": SinglePrompt,
}
_Settings = TypeVar("_Settings")


def with_defaults(settings: RunSettings, num_classes: int) -> RunSettings:
    """Only a task-free run's batch size stays unset, for the stream to choose."""
    # A mirrored digit, or a corner of one, is not that digit.
    augment = CropAndFlip(0.8, flip=False) if settings.data == "digits" else CropAndFlip()
    strategy = _strategy_class(settings)
    task_free = settings.scenario == "task-free"
    settings = _filled(
        settings,
        tasks=min(10, num_classes // 2),
        min_crop_area=augment.min_area,
        flip=augment.flip,
        lr=_defaults(strategy)["lr"],
        batch_size=None if task_free else _defaults(strategy)["train_mb_size"],
        epochs=PAPERS_EPOCHS if task_free else 1 if settings.streams else strategy.default_epochs,
    )
    if not task_free:
        settings = replace(settings, epochs=int(settings.epochs or 0))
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
    defaults = _defaults(_strategy_class(settings))
    return {k: v for k, v in defaults.items() if k not in ("lr", "train_mb_size")}


def build_strategy(
    settings: RunSettings, backbone: nn.Module, num_classes: int, evaluator: Any
) -> PromptTemplate:
    """`settings` must have been through `with_defaults`, and have a batch size."""
    assert settings.min_crop_area is not None
    assert settings.flip is not None
    training = {"recent_batches": settings.recent_batches, "train_epochs": 1}
    return _strategy_class(settings)(
        num_classes=num_classes,
        backbone=backbone,
        precision=settings.precision,
        device=settings.device,
        scenario="task" if settings.scenario == "task" else "class",
        augment=CropAndFlip(settings.min_crop_area, settings.flip),
        test_crop=settings.test_crop,
        plugins=_plugins(settings),
        evaluator=evaluator,
        lr=settings.lr,
        train_mb_size=settings.batch_size,
        **(training if settings.streams else {"train_epochs": settings.epochs}),
    )


def _plugins(settings: RunSettings) -> list[Any]:
    every: Any = {"consolidate_every": settings.consolidate_every} if settings.streams else {}
    if settings.projects:
        return [GradientProjectionPlugin(**asdict(settings.projection), **every)]
    if settings.contrasts:
        contrast = asdict(settings.contrast)
        return [PromptContrastPlugin(contrast.pop("weight"), **contrast, **every)]
    return []


def _strategy_class(settings: RunSettings) -> Any:
    return _STRATEGIES[settings.method.removesuffix("-pgp")]


def _defaults(cls: Any) -> dict[str, Any]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _filled(settings: _Settings, **defaults: Any) -> _Settings:
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[type-var]
