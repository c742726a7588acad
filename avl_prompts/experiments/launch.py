"""Load a run's data, build its strategy and plan its stream. Nothing is written."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import nn

from avl_prompts.backbones.clip import load_clip
from avl_prompts.backbones.frozen import source_fingerprint
from avl_prompts.backbones.hardware import precision_of
from avl_prompts.backbones.loading import check_patches, load_vit
from avl_prompts.config.method import PLUGINS, Method, imported
from avl_prompts.data.datasets import load_images
from avl_prompts.data.images import ImageData
from avl_prompts.evaluation.anytime import AnytimeAccuracy
from avl_prompts.evaluation.evaluator import make_evaluator
from avl_prompts.experiments.config import GENERAL, RunConfig
from avl_prompts.experiments.scenarios import Phase
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.storage.upgrades import SETTINGS_VERSION
from avl_prompts.training.base import Strategy
from avl_prompts.training.online import check_online


@dataclass(frozen=True)
class Prepared:
    config: RunConfig
    data: ImageData
    benchmark: Any
    phases: list[Phase]
    strategy: Strategy
    settings: dict[str, Any]
    """Every setting as the run uses it, for run.json and results.json."""

    @property
    def test_stream(self) -> Any:
        return self.phases[-1].test

    @property
    def test_images(self) -> list[int]:
        """How many each task has."""
        return [len(experience.dataset) for experience in self.test_stream]


def prepare(config: RunConfig) -> Prepared:
    scenario, seed = config.scenario, config.run.seed
    torch.manual_seed(seed)
    random.seed(seed)  # Some of Avalanche's buffers draw from these two.
    np.random.seed(seed % 2**32)
    backbone, side = _load_backbone(config)
    weights = source_fingerprint(backbone, str(config.run.backbone))
    data = _load_data(config, max(256, round(side / config.flags.get("test_crop", 1))))
    config = config.with_flags(tasks=scenario.count_tasks(config, data))
    benchmark = scenario.benchmark(config, data)
    config = config.with_flags(batch_size=scenario.batch_size(benchmark))
    strategy = _build_strategy(config, backbone, data.class_names, benchmark.test_stream)
    strategy.check_experiences([])
    if not (scenario.has_boundaries or strategy.options.TAKES_WHOLE_STREAM):
        check_online(strategy, eval_streams=[])
    phases = scenario.plan(config, data, benchmark, strategy)
    record = (
        settings_of(config, strategy) | _inputs(config, data) | {"backbone_fingerprint": weights}
    )
    return Prepared(config, data, benchmark, phases, strategy, record)


def _load_backbone(config: RunConfig) -> tuple[nn.Module, int]:
    """The backbone at its own size, and the longer side of the images that it will take."""
    name, size = str(config.run.backbone), config.flags.get("image_size")
    if config.method.options.USES_CLIP:
        backbone = load_clip(name)
        patch, own = backbone.visual.patch_size, backbone.visual.image_size
    else:
        backbone = load_vit(name)
        patch, own = backbone.patch_embed.patch_size, backbone.patch_embed.img_size
    check_patches(size or 1, patch)
    return backbone, size or max(own)


def _load_data(config: RunConfig, max_side: int) -> ImageData:
    run = config.run
    train, test = run.train_per_class, run.test_per_class
    data = load_images(
        run.data,
        train_per_class=train and test and train + test if run.validation else train,
        test_per_class=test,
        download_dir=run.download_dir,
        train_list=run.train_list,
        test_list=run.test_list,
        max_side=max_side,
        seed=run.split_seed or 0,
        split=run.split or "stable",
        bit_depth=run.bit_depth,
        cache_mb=run.cache_mb,
        domains=run.domains or config.scenario.has_domains,
        with_test=not run.validation,
        verbose=False,
    ).first_classes(run.first_classes)
    if not run.validation:
        return data
    # A preset's count was not chosen for these images, which may be fewer.
    data = data.validation(train, strict=run.preset != "small").first_per_class(None, test)
    counted = f"Validation: {len(data.train)} images are trained on, and {len(data.test)} held out."
    return replace(data, summary=f"{data.summary}\n{counted}".strip())


def _build_strategy(
    config: RunConfig, backbone: nn.Module, names: list[str], test_stream: Any
) -> Strategy:
    options, keywords, metrics = config.method.options, dict(config.options), config.own("metrics")
    keywords |= {"class_names": names} if options.TAKES_CLASS_NAMES else {"num_classes": len(names)}
    theirs, kinds = config.own("plugins"), {k: imported(PLUGINS[k][1]) for k in config.plugins}
    ours = [
        kind(**config.plugins[k])
        for k, kind in kinds.items()
        if not any(isinstance(p, kind) for p in theirs)
    ]
    if ours or theirs:
        keywords["plugins"] = [*theirs, *ours]
    if config.scenario.has_a_auc and not options.TAKES_WHOLE_STREAM:
        metrics.append(AnytimeAccuracy())
    if config.run.analyses:
        from avl_prompts.analyses.metric import AnalysisMetric  # It loads t-SNE and matplotlib.

        metrics.append(AnalysisMetric(test_stream))
    evaluator = make_evaluator(*metrics, loggers=[])
    return imported(config.method.strategy)(backbone=backbone, evaluator=evaluator, **keywords)


def settings_of(config: RunConfig, strategy: Strategy) -> dict[str, Any]:
    """The configuration by flag, with the values that the strategy and its plugins have chosen."""
    method, backbone, flags = config.method, strategy.network.backbone, strategy.options.by_flag()
    for name, (_, kind) in PLUGINS.items():
        for plugin in strategy.plugins:
            if isinstance(plugin, imported(kind)):
                flags |= {f"{name}.enabled": True, **plugin.options.by_flag()}
    record = dict.fromkeys([*GENERAL, "prompts", *PLUGINS, "clip", "baseline"]) | vars(config.run)
    for flag, value in flags.items():
        group, _, name = flag.rpartition(".")
        record[group or name] = (record.get(group) or {}) | {name: value} if group else value
    if config.scenario.has_boundaries:
        record["recent_batches"] = None
    else:
        record["epochs"] = 1 if config.scenario.single_pass else config.run.epochs
    record |= {
        "method": method.name,
        "repeats_orders": config.repeats_orders,
        "defaults_version": SETTINGS_VERSION,
        "width": backbone.vit.embed_dim,
        "image_size": strategy.preprocess.size[0],
        "device": str(strategy.device),
        "precision": precision_of(backbone.dtype),
        "compile": config.flags.get("compile", False),
        "optimizer": type(strategy.optimizer).__name__,
        "max_grad_norm": strategy.max_grad_norm,
    }
    # Those that a method's own constructor passes are part of its code.
    if (method.is_ours or config.parts.get("plugins")) and (
        additions := described_additions(strategy.given_plugins, method)
    ):
        record["additions"] = additions
    if config.former_defaults:
        record["former_defaults"] = config.former_defaults
    if not method.is_ours:  # A report must know these without importing the method.
        own: dict[str, Any] = {
            "sha256": method.sha256,
            "defaults": method.defaults(),
            "absent": method.absent(),
        }
        own["given"] = sorted(config.flags)  # Its constructor may fix the others.
        record |= {"defined_in": method.defined_in, "own_method": own}
    return record


def described_additions(plugins: Sequence[Any], method: Method | None) -> str:
    """Name the plugins that no flag describes, with their constructors' plain arguments."""
    flagged = tuple(
        imported(PLUGINS[name][1])
        for name in PLUGINS
        if method and f"{name}.enabled" in method.specs()
    )
    names = []
    for plugin in (own for own in plugins if type(own) not in flagged):
        if isinstance(plugin, StatefulPlugin):
            values = plugin.options.values()
        else:
            own = vars(getattr(plugin, "lwf", plugin))  # LwF's plugin hands its arguments on.
            values = {k: own.get(k) for k in signature(type(plugin)).parameters}
        plain = [f"{k}={v}" for k, v in values.items() if isinstance(v, str | int | float)]
        names.append(f"{type(plugin).__name__}({', '.join(plain)})")
    return " + ".join(names)


def _inputs(config: RunConfig, data: ImageData) -> dict[str, Any]:
    """Which images the run has, and how they were read."""
    fingerprint, pooled = data.fingerprints()
    return {
        "data_fingerprint": fingerprint,
        "source_fingerprint": pooled or fingerprint,
        "split": "exact" if config.run.split == "exact" and data.pool is not None else None,
        "split_seed": config.run.split_seed or 0,
        "bit_depth": data.train.bit_depth,
    }
