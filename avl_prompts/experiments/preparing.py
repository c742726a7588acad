"""From a run's settings to its data, plan and strategy. Nothing is written here."""

import random
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from avl_prompts.data.images import ImageData
from avl_prompts.data.sources import load_images
from avl_prompts.evaluation.evaluator import make_evaluator
from avl_prompts.experiments.building import (
    build_strategy,
    load_backbone,
    prompt_settings,
    with_defaults,
)
from avl_prompts.experiments.presets import with_presets
from avl_prompts.experiments.scenarios import Plan, make_plan
from avl_prompts.experiments.settings import RunSettings, chosen
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.plugins.stages import StagedPlugin
from avl_prompts.strategies.online import check_online


@dataclass(frozen=True)
class Prepared:
    settings: RunSettings
    data: ImageData
    plan: Plan
    strategy: Any
    resolved: dict[str, Any]
    """Every setting as the run uses it, for the records."""


def prepare(settings: RunSettings) -> Prepared:
    settings = with_presets(settings)
    torch.manual_seed(settings.seed)
    random.seed(settings.seed)  # Some of Avalanche's buffers draw from these two.
    np.random.seed(settings.seed % 2**32)
    backbone, side = load_backbone(settings)
    data = _load_data(settings, max(256, round(side / (settings.test_crop or 1))))
    settings = with_defaults(settings, len(data.class_names))
    plan = make_plan(settings, data)
    if settings.scenario == "task-free":
        settings = replace(settings, batch_size=plan.batch_size)
    metrics = []
    if settings.analyses:
        from avl_prompts.analyses.metric import AnalysisMetric  # It loads t-SNE and matplotlib.

        metrics.append(AnalysisMetric(plan.test_stream))
    evaluator = make_evaluator(*metrics, loggers=[])
    strategy = build_strategy(settings, backbone, data.class_names, evaluator)
    strategy.check_experiences([])
    if settings.streams and settings.method != "joint":
        check_online(strategy, eval_streams=[])
    return Prepared(settings, data, plan, strategy, _resolved(settings, data, strategy))


def _load_data(settings: RunSettings, max_side: int) -> ImageData:
    train, test = settings.train_per_class, settings.test_per_class
    counts = (train and test and train + test, 1) if settings.validation else (train, test)
    first_release = settings.defaults_version == 1
    data = load_images(
        settings.data,
        train_per_class=counts[0],
        test_per_class=counts[1],
        download_dir=settings.download_dir,
        test_list=settings.test_list,
        max_side=max_side,
        seed=settings.seed,
        split=settings.split or ("exact" if first_release else "stable"),
        bit_depth=settings.bit_depth or (16 if first_release else None),
        verbose=False,
    ).first_classes(settings.first_classes)
    return data.validation(train) if settings.validation and train else data


def _resolved(settings: RunSettings, data: ImageData, strategy: Any) -> dict[str, Any]:
    groups = ("projection", "contrast", "statistics", "clip", "baseline")
    backbone = strategy.network.backbone
    fingerprint = data.fingerprint()
    resolved: dict[str, Any] = asdict(settings) | {
        "data_fingerprint": fingerprint,
        "source_fingerprint": data.pool_fingerprint() or fingerprint,
        "split": None if settings.split == "stable" or data.pool is None else settings.split,
        "image_size": strategy.preprocess.size[0],
        "device": str(strategy.device),
        "precision": "bf16" if backbone.dtype == torch.bfloat16 else "fp32",
        **{group: chosen(getattr(settings, group)) or None for group in groups},
        "prompts": prompt_settings(settings) or None,
        "optimizer": type(strategy.optimizer).__name__,
        "max_grad_norm": strategy.max_grad_norm,
    }
    if settings.defaults_version > 1:
        resolved["bit_depth"] = data.train.bit_depth
        if getattr(backbone.vit, "corrected_activation", False):
            resolved["activation"] = "quick_gelu"
    if settings.streams and settings.consolidate_every is None:
        for plugin in strategy.plugins:
            if isinstance(plugin, StagedPlugin):
                group = "contrast" if isinstance(plugin, PromptContrastPlugin) else "projection"
                resolved[group]["consolidate_every"] = plugin.consolidate_every
    return resolved
