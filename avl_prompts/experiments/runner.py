"""Run one method through one stream."""

import platform
import time
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import torch
from avalanche.logging import TensorboardLogger
from rich.console import Console
from rich.progress import Progress

from avl_prompts.analyses.metric import AnalysisMetric
from avl_prompts.backbones.hardware import resolve_device
from avl_prompts.data.sources import load_images
from avl_prompts.evaluation.accuracy import PaperMetrics
from avl_prompts.evaluation.drift import collect_features, feature_drift
from avl_prompts.evaluation.evaluator import make_evaluator
from avl_prompts.experiments.display import ProgressLogger
from avl_prompts.experiments.presets import (
    build_strategy,
    load_backbone,
    prompt_settings,
    with_defaults,
)
from avl_prompts.experiments.results import OutputFolder, Results
from avl_prompts.experiments.scenarios import Plan, make_plan
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.strategies.template import PromptTemplate


def run(settings: RunSettings, console: Console) -> Results:
    """Train and evaluate, and write the results. Bad input fails before anything is written."""
    folder = OutputFolder(settings.out, settings.overwrite)
    resolve_device(settings.device)
    with console.status("Loading the images and the backbone"):
        torch.manual_seed(settings.seed)
        backbone, side = load_backbone(settings)
        data = load_images(
            settings.data,
            train_per_class=settings.train_per_class,
            test_per_class=settings.test_per_class,
            download_dir=settings.download_dir,
            max_side=max(256, round(side / settings.test_crop)),
            seed=settings.seed,
        )
        settings = with_defaults(settings, len(data.class_names))
        plan = make_plan(settings, data)
        settings = replace(settings, batch_size=plan.batch_size)
        analyses = [AnalysisMetric(plan.test_stream)] if settings.analyses else []
        evaluator = make_evaluator(*analyses, loggers=[])
        strategy = build_strategy(settings, backbone, data.class_names, evaluator)
        del backbone  # The strategy has its own copy.
    resolved = _resolved(settings, strategy)
    console.print(
        f"{settings.method}: {len(data.train)} training images, {len(data.class_names)} classes, "
        f"{settings.tasks} {plan.phase_name}(s), "
        f"on {resolved['device']} in {resolved['precision']}"
    )
    with folder.replacing_events(), Progress(console=console, transient=True) as progress:
        tensorboard, bar = TensorboardLogger(folder.tensorboard), ProgressLogger(progress)
        strategy.evaluator.loggers = [tensorboard, bar]
        with closing(tensorboard.writer):
            measured = _train_and_evaluate(strategy, plan, settings.workers, bar)
        results = Results(
            **measured,
            classes=data.class_names,
            task_classes=[sorted(e.classes_in_this_experience) for e in plan.test_stream],
            hardware=_hardware(strategy.device),
            settings=resolved,
        )
        folder.write(results)
    return results


def _train_and_evaluate(
    strategy: PromptTemplate, plan: Plan, workers: int, bar: ProgressLogger
) -> dict[str, Any]:
    paper = next(m for m in strategy.evaluator.metrics if isinstance(m, PaperMetrics))
    count = len(plan.phases)
    train_seconds = eval_seconds = 0.0
    features, matrix = [], []
    for number, phase in enumerate(plan.phases, start=1):
        name = f"{plan.phase_name} {number}/{count}"
        bar.begin(name.capitalize(), phase.steps)
        start = time.perf_counter()
        strategy.train(phase.train, num_workers=workers)
        trained = time.perf_counter()
        metrics = strategy.eval(phase.test, num_workers=workers)
        train_seconds += trained - start
        eval_seconds += time.perf_counter() - trained
        accuracies = paper.accuracies("test")
        matrix.append([_percent(accuracies.get(task)) for task in range(count)])
        average = _percent(metrics["Average_Accuracy/eval_phase/test_stream"])
        bar.progress.console.print(f"After {name}: average accuracy {average:.2f}")
        if count > 1 and number in (1, count):
            features.append(collect_features(strategy, plan.test_stream[0]))
    return {
        "average_accuracy": average,
        "forgetting": _percent(metrics.get("Average_Forgetting/eval_phase/test_stream")),
        "feature_drift": feature_drift(*features) if features else None,
        "accuracy_matrix": matrix,
        "train_seconds": train_seconds,
        "eval_seconds": eval_seconds,
    }


def _resolved(settings: RunSettings, strategy: PromptTemplate) -> dict[str, Any]:
    backbone = strategy.model.backbone
    return asdict(settings) | {
        "image_size": backbone.preprocess.size[0],
        "device": str(strategy.device),
        "precision": "bf16" if backbone.dtype == torch.bfloat16 else "fp32",
        "projection": asdict(settings.projection) if settings.projects else None,
        "contrast": asdict(settings.contrast) if settings.contrasts else None,
        "clip": asdict(settings.clip) if settings.uses_clip else None,
        "prompts": prompt_settings(settings),
        "optimizer": type(strategy.optimizer).__name__,
        "max_grad_norm": strategy.max_grad_norm,
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"


def _percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
