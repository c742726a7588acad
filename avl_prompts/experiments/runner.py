"""Run one method through one stream."""

import platform
import time
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from avalanche.logging import TensorboardLogger
from rich.console import Console
from rich.progress import Progress

from avl_prompts.backbones.hardware import resolve_device
from avl_prompts.backbones.loading import load_vit
from avl_prompts.data.sources import load_images
from avl_prompts.data.streams import split_benchmark
from avl_prompts.evaluation.accuracy import PaperMetrics
from avl_prompts.evaluation.drift import collect_features, feature_drift
from avl_prompts.evaluation.evaluator import silent_evaluator
from avl_prompts.experiments.display import ProgressLogger
from avl_prompts.experiments.presets import build_strategy, prompt_settings, with_defaults
from avl_prompts.experiments.results import OutputFolder, Results
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.strategies.template import PromptTemplate


def run(settings: RunSettings, console: Console) -> Results:
    """Train and evaluate, and write the results. Bad input fails before anything is written."""
    folder = OutputFolder(settings.out, settings.overwrite)
    resolve_device(settings.device)
    with console.status("Loading the images and the backbone"):
        torch.manual_seed(settings.seed)
        vit = load_vit(settings.backbone, settings.image_size)
        data = load_images(
            settings.data,
            train_per_class=settings.train_per_class,
            test_per_class=settings.test_per_class,
            download_dir=settings.download_dir,
            max_side=max(256, round(max(vit.patch_embed.img_size) / settings.test_crop)),
            seed=settings.seed,
        )
        settings = with_defaults(settings, len(data.class_names))
        assert settings.tasks is not None
        benchmark = split_benchmark(
            data,
            settings.tasks,
            task_labels=settings.scenario == "task",
            class_order_seed=settings.class_order_seed,
        )
        strategy = build_strategy(settings, vit, len(data.class_names), silent_evaluator())
        del vit  # The strategy has its own copy.
    resolved = _resolved(settings, strategy)
    console.print(
        f"{settings.method}: {len(data.train)} training images, {len(data.class_names)} classes, "
        f"{settings.tasks} task(s), on {resolved['device']} in {resolved['precision']}"
    )
    with folder.replacing_events(), Progress(console=console, transient=True) as progress:
        tensorboard = TensorboardLogger(folder.tensorboard)
        strategy.evaluator.loggers = [tensorboard, ProgressLogger(progress, settings.tasks)]
        with closing(tensorboard.writer):
            measured = _train_and_evaluate(strategy, benchmark, settings.workers, console)
        results = Results(
            **measured,
            classes=data.class_names,
            task_classes=[sorted(e.classes_in_this_experience) for e in benchmark.train_stream],
            hardware=_hardware(strategy.device),
            settings=resolved,
        )
        folder.write(results)
    return results


def _train_and_evaluate(
    strategy: PromptTemplate, benchmark: Any, workers: int, console: Console
) -> dict[str, Any]:
    metrics = next(m for m in strategy.evaluator.metrics if isinstance(m, PaperMetrics))
    tasks = range(len(benchmark.train_stream))
    train_seconds = eval_seconds = 0.0
    features = []
    for task in tasks:
        start = time.perf_counter()
        strategy.train(benchmark.train_stream[task], num_workers=workers)
        trained = time.perf_counter()
        strategy.eval(benchmark.test_stream[: task + 1], num_workers=workers)
        train_seconds += trained - start
        eval_seconds += time.perf_counter() - trained
        matrix = metrics.matrices["test"]
        average = _percent(matrix.average_accuracy())
        console.print(f"After task {task + 1}/{len(tasks)}: average accuracy {average:.2f}")
        if len(tasks) > 1 and task in (tasks[0], tasks[-1]):
            features.append(collect_features(strategy, benchmark.test_stream[0]))
    return {
        "average_accuracy": average,
        "forgetting": _percent(matrix.forgetting()),
        "feature_drift": feature_drift(*features) if features else None,
        "accuracy_matrix": [[_percent(matrix.rows[j].get(i)) for i in tasks] for j in tasks],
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
