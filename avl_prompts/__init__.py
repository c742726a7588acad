"""Prompt methods for continual learning, as Avalanche strategies on frozen ViTs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from avl_prompts.analyses.metric import AnalysisMetric as AnalysisMetric
    from avl_prompts.data.augment import CropAndFlip as CropAndFlip
    from avl_prompts.data.gaussian import gaussian_benchmark as gaussian_benchmark
    from avl_prompts.data.names import class_names_of as class_names_of
    from avl_prompts.data.sources import load_images as load_images
    from avl_prompts.data.streams import split_benchmark as split_benchmark
    from avl_prompts.data.transform import TimmTransform as TimmTransform
    from avl_prompts.evaluation.accuracy import PaperMetrics as PaperMetrics
    from avl_prompts.evaluation.evaluator import make_evaluator as make_evaluator
    from avl_prompts.inference import load_model as load_model
    from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin as ClassStatisticsPlugin
    from avl_prompts.plugins.contrast import PromptContrastPlugin as PromptContrastPlugin
    from avl_prompts.plugins.gradient_projection import (
        GradientProjectionPlugin as GradientProjectionPlugin,
    )
    from avl_prompts.protocol import Prompt as Prompt
    from avl_prompts.strategies.best import BestPrompt as BestPrompt
    from avl_prompts.strategies.clip import CLIPPrompt as CLIPPrompt
    from avl_prompts.strategies.clip import ZeroShotCLIP as ZeroShotCLIP
    from avl_prompts.strategies.dualprompt import DualPrompt as DualPrompt
    from avl_prompts.strategies.l2p import L2P as L2P
    from avl_prompts.strategies.single import SinglePrompt as SinglePrompt

# Imported on first use: torch and Avalanche take seconds to load, which `--help` should not pay,
# and `avl_prompts.models` must be usable without Avalanche.
_MODULES = {
    "AnalysisMetric": "analyses.metric",
    "BestPrompt": "strategies.best",
    "CLIPPrompt": "strategies.clip",
    "ClassStatisticsPlugin": "plugins.class_statistics",
    "CropAndFlip": "data.augment",
    "DualPrompt": "strategies.dualprompt",
    "GradientProjectionPlugin": "plugins.gradient_projection",
    "L2P": "strategies.l2p",
    "PaperMetrics": "evaluation.accuracy",
    "Prompt": "protocol",
    "PromptContrastPlugin": "plugins.contrast",
    "SinglePrompt": "strategies.single",
    "TimmTransform": "data.transform",
    "ZeroShotCLIP": "strategies.clip",
    "class_names_of": "data.names",
    "gaussian_benchmark": "data.gaussian",
    "load_images": "data.sources",
    "load_model": "inference",
    "make_evaluator": "evaluation.evaluator",
    "split_benchmark": "data.streams",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
