"""Load the data, build the strategy and plan the stream of a run. Nothing is written here."""

import random
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from avl_prompts.backbones.clip_loading import load_clip
from avl_prompts.backbones.identity import source_fingerprint
from avl_prompts.backbones.loading import check_patches, load_vit
from avl_prompts.backbones.weights import use_activation
from avl_prompts.config.methods import CLIPOptions
from avl_prompts.config.registry import PLUGINS, imported
from avl_prompts.data.images import ImageData
from avl_prompts.data.sources import load_images
from avl_prompts.evaluation.evaluator import make_evaluator
from avl_prompts.experiments.describing import describe
from avl_prompts.experiments.presets import with_presets
from avl_prompts.experiments.scenarios import Phase
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.training.base import Strategy
from avl_prompts.training.online import check_online


@dataclass(frozen=True)
class Prepared:
    settings: RunSettings
    data: ImageData
    benchmark: Any
    phases: list[Phase]
    strategy: Strategy
    resolved: dict[str, Any]
    """Every setting as the run uses it, for the records."""

    @property
    def test_stream(self) -> Any:
        return self.phases[-1].test

    @property
    def test_images(self) -> list[int]:
        """How many each task has."""
        return [len(experience.dataset) for experience in self.test_stream]


def prepare(settings: RunSettings) -> Prepared:
    settings, scenario = with_presets(settings), settings.stream
    torch.manual_seed(settings.seed)
    random.seed(settings.seed)  # Some of Avalanche's buffers draw from these two.
    np.random.seed(settings.seed % 2**32)
    backbone, side = _load_backbone(settings)
    weights = source_fingerprint(backbone, str(settings.backbone))
    data = _load_data(settings, max(256, round(side / (settings.test_crop or 1))))
    settings = replace(settings, tasks=scenario.count_tasks(settings, data))
    benchmark = scenario.benchmark(settings, data)
    settings = replace(settings, batch_size=scenario.batch_size(settings, benchmark))
    strategy = _build_strategy(settings, backbone, data.class_names, benchmark.test_stream)
    strategy.check_experiences([])
    if not (scenario.has_boundaries or strategy.options.TAKES_WHOLE_STREAM):
        check_online(strategy, eval_streams=[])
    phases = scenario.plan(settings, data, benchmark, strategy)
    resolved = describe(settings, data, strategy) | {"backbone_fingerprint": weights}
    return Prepared(settings, data, benchmark, phases, strategy, resolved)


def _load_backbone(settings: RunSettings) -> tuple[nn.Module, int]:
    """The backbone, and the longer side of the images that it will take."""
    assert settings.backbone is not None
    if issubclass(settings.method.options, CLIPOptions):
        clip = load_clip(settings.backbone)
        check_patches(settings.image_size or 1, clip.visual.patch_size)
        return clip, settings.image_size or max(clip.visual.image_size)
    vit = load_vit(settings.backbone)  # Resizing would round its weights by the machine.
    check_patches(settings.image_size or 1, vit.patch_embed.patch_size)
    if settings.defaults_version == 1 and vit.corrected_activation:  # It ran them with GELU.
        use_activation(vit, nn.GELU)
        vit.corrected_activation = False  # type: ignore[assignment]
    return vit, settings.image_size or max(vit.patch_embed.img_size)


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
        seed=settings.split_seed or 0,
        split=settings.split or ("exact" if first_release else "stable"),
        bit_depth=settings.bit_depth or (16 if first_release else None),
        cache_mb=settings.cache_mb,
        domains=settings.domains or settings.stream.has_domains,
        # The first release let one test image of each class decide the images' size too.
        with_test=first_release or not settings.validation,
        verbose=False,
    ).first_classes(settings.first_classes)
    if not settings.validation:
        return data
    # A preset's count was not chosen for these images, which may be fewer.
    data = data.validation(train, strict=settings.preset != "small").first_per_class(None, test)
    counted = f"Validation: {len(data.train)} images are trained on, and {len(data.test)} held out."
    return replace(data, summary=f"{data.summary}\n{counted}".strip())


def _build_strategy(
    settings: RunSettings, backbone: nn.Module, names: list[str], test_stream: Any
) -> Strategy:
    """It is given only what was set, so that a user's subclass can have defaults of its own."""
    options, keywords, metrics = settings.method.options, settings.keywords(), []
    keywords |= {"class_names": names} if options.TAKES_CLASS_NAMES else {"num_classes": len(names)}
    if settings.defaults_version == 1:
        keywords["max_grad_norm"] = 1.0  # CLIP's paper preset left clipping on.
    if plugins := [imported(PLUGINS[p][1])(**settings.keywords(p)) for p in settings.plugins]:
        keywords["plugins"] = plugins
    if settings.analyses:
        from avl_prompts.analyses.metric import AnalysisMetric  # It loads t-SNE and matplotlib.

        metrics.append(AnalysisMetric(test_stream))
    evaluator = make_evaluator(*metrics, loggers=[])
    return imported(settings.method.strategy)(backbone=backbone, evaluator=evaluator, **keywords)
