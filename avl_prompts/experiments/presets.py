"""What a run's unset settings stand for, and the strategy that they describe."""

import inspect
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from avl_prompts.data.augment import CropAndFlip
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.plugins.gradient_projection import GradientProjectionPlugin
from avl_prompts.strategies.dualprompt import DualPrompt
from avl_prompts.strategies.l2p import L2P
from avl_prompts.strategies.single import SinglePrompt
from avl_prompts.strategies.template import PromptTemplate

_STRATEGIES = {"l2p": L2P, "dualprompt": DualPrompt, "single": SinglePrompt}
_TRAINING = {"epochs": "train_epochs", "batch_size": "train_mb_size", "lr": "lr"}


def with_defaults(settings: RunSettings, num_classes: int) -> RunSettings:
    # A mirrored digit, or a corner of one, is not that digit.
    augment = CropAndFlip(0.8, flip=False) if settings.data == "digits" else CropAndFlip()
    paper = _strategy_defaults(settings)
    defaults: dict[str, Any] = {name: paper[keyword] for name, keyword in _TRAINING.items()} | {
        "tasks": min(10, num_classes // 2),
        "min_crop_area": augment.min_area,
        "flip": augment.flip,
    }
    return replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})


def prompt_settings(settings: RunSettings) -> dict[str, Any]:
    """The method's own keywords, such as lengths and layers."""
    return {k: v for k, v in _strategy_defaults(settings).items() if k not in _TRAINING.values()}


def build_strategy(
    settings: RunSettings, backbone: nn.Module, num_classes: int, evaluator: Any
) -> PromptTemplate:
    """`settings` must have been through `with_defaults`."""
    assert settings.min_crop_area is not None
    assert settings.flip is not None
    projection = GradientProjectionPlugin(**asdict(settings.projection))
    return _strategy_class(settings)(
        num_classes=num_classes,
        backbone=backbone,
        precision=settings.precision,
        device=settings.device,
        scenario=settings.scenario,
        augment=CropAndFlip(settings.min_crop_area, settings.flip),
        test_crop=settings.test_crop,
        plugins=[projection] if settings.projects else [],
        evaluator=evaluator,
        **{keyword: getattr(settings, name) for name, keyword in _TRAINING.items()},
    )


def _strategy_class(settings: RunSettings) -> Any:
    return _STRATEGIES[settings.method.removesuffix("-pgp")]


def _strategy_defaults(settings: RunSettings) -> dict[str, Any]:
    parameters = inspect.signature(_strategy_class(settings).__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}
