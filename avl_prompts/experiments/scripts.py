"""Write the record of a user's own training loop, so that `report` can show it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval

from avl_prompts import distributed
from avl_prompts.backbones.frozen import identify
from avl_prompts.config.method import PLUGINS, Method, imported
from avl_prompts.config.registry import METHODS, find_method
from avl_prompts.data.experiences import item_labels, label_names, ordered_loader
from avl_prompts.data.reader import prepare_for_eval
from avl_prompts.data.transforms import CropAndFlip
from avl_prompts.evaluation.matrix import AccuracyMatrix, percent
from avl_prompts.evaluation.metrics import PaperMetrics
from avl_prompts.experiments.config import GENERAL, unchecked_config
from avl_prompts.experiments.costs import hardware_of, model_costs
from avl_prompts.experiments.launch import described_additions, settings_of
from avl_prompts.experiments.results import Results
from avl_prompts.storage.files import check_not_the_users, sole_writer
from avl_prompts.storage.upgrades import SETTINGS_VERSION
from avl_prompts.training.base import Strategy
from avl_prompts.training.compatibility import described_augment


def save_results(
    strategy: Any,
    folder: str | Path,
    *,
    label: str | None = None,
    seed: int | None = None,
    stream: str = "test",
    overwrite: bool = False,
) -> Results:
    """Write `results.json` for a loop that trained on a benchmark's tasks and evaluated after each.

    A report shows it beside the runs on the same images and tasks. A loop that evaluated only at
    the end is recorded as with `--final-only`.

    Args:
        strategy: One of this library's, or any Avalanche strategy with `PaperMetrics`.
        folder: Where to write. It may also hold the strategy's checkpoint.
        label: The row's name. Loops that differ in a way which no option shows need their own.
        seed: The run's seed. By default it is the one last given to `torch.manual_seed`.
        stream: The name of the benchmark's stream that was evaluated.
        overwrite: Replace an earlier loop's record in that folder.

    Returns:
        What was written.
    """
    paper = next((m for m in strategy.evaluator.metrics if isinstance(m, PaperMetrics)), None)
    if paper is None:
        raise ValueError("save_results needs PaperMetrics. Pass evaluator=make_evaluator().")
    stages = _stages(paper, stream)
    benchmark, tasks = paper.benchmarks[stream], stages[-1].tasks
    tests = benchmark.streams[stream]
    labels = [sorted({n for n, _ in item_labels(test.dataset, False)}) for test in tests]
    data, classes = _data_of(strategy, benchmark, stream)
    run: dict[str, Any] = {
        "seed": torch.initial_seed() % 2**63 if seed is None else seed,
        "tasks": len(tasks),
    }
    run |= {
        "scenario": _scenario(strategy, paper, benchmark),
        "final_only": len(stages) < len(tasks),
    }
    order = [label for own in labels for label in own]
    domains = getattr(benchmark, "domain_names", None)
    results = Results(
        average_accuracy=100 * (stages[-1].average_accuracy() or 0),
        forgetting=percent(stages[-1].forgetting()),
        feature_drift=None,
        accuracy_matrix=[
            [percent(s.rows[len(s.tasks) - 1][i] if i in s.tasks else None) for i in tasks]
            for s in stages
        ],
        accuracy_curve=[100 * (stage.average_accuracy() or 0) for stage in stages],
        forgetting_curve=[percent(stage.forgetting()) for stage in stages],
        classes=classes,
        task_classes=labels,
        train_seconds=None if paper.is_resumed else paper.seconds["train"],
        eval_seconds=None if paper.is_resumed else paper.seconds["eval"],
        hardware=hardware_of(strategy.device),
        settings=_method_settings(strategy, run)
        | data
        | {"label": label, "from_script": True, "defaults_version": SETTINGS_VERSION}
        | {"class_order": None if domains or order == sorted(order) else order},
        domains=domains,
        train_images=sum(len(experience.dataset) for experience in benchmark.train_stream),
        **model_costs(strategy, tests[0]),
    ).with_test_images([len(test.dataset) for test in tests])
    distributed.on_main(lambda: _write(results, Path(folder).expanduser(), overwrite))
    return results


def _stages(paper: PaperMetrics, stream: str) -> list[AccuracyMatrix]:
    """The matrix as it was after each task, or only at the end if an evaluation is missing."""
    matrix, benchmark = paper.matrices.get(stream), paper.benchmarks.get(stream)
    if matrix is None or benchmark is None or matrix.average_accuracy() is None:
        raise ValueError(
            "save_results needs a stream of tasks, and an evaluation of them all after the last. "
            f"Call strategy.eval(benchmark.{stream}_stream) first."
        )
    if matrix.tasks != list(range(count := len(benchmark.streams[stream]))):
        raise ValueError(
            f"save_results needs each of the {count} tested tasks to be learned once and in order, "
            f"but the loop trained on {matrix.tasks}"
        )
    stages = [AccuracyMatrix(matrix.tasks[: j + 1], matrix.rows) for j in range(count)]
    return stages if all(stage.average_accuracy() is not None for stage in stages) else stages[-1:]


def _scenario(strategy: Any, paper: PaperMetrics, benchmark: Any) -> str:
    knows_task = any(isinstance(module, MultiTaskModule) for module in strategy.model.modules())
    if knows_task or (isinstance(strategy, Strategy) and strategy.options.scenario == "task"):
        return "task"
    return (
        "online" if paper.on_stream else "domain" if hasattr(benchmark, "domain_names") else "class"
    )


def _data_of(strategy: Any, benchmark: Any, stream: str) -> tuple[dict[str, Any], list[str]]:
    """The settings that tell which images the loop had, and the class names."""
    if (images := getattr(benchmark, "images", None)) is not None and stream == "test":
        name, classes, fingerprint = images.source, images.class_names, images.fingerprint()
        own = {"shots": benchmark.shots, "validation": images.is_validation}
    else:
        experiences = [*benchmark.train_stream, *benchmark.streams[stream]]
        names = {k: v for test in benchmark.streams[stream] for k, v in label_names(test).items()}
        count = 1 + max(n for e in experiences for n, _ in item_labels(e.dataset, False))
        classes = [names.get(label, str(label)) for label in range(count)]
        name, fingerprint = "", _fingerprint(strategy, experiences)
        own = {"validation": stream != "test"}
    own |= {"data_fingerprint": fingerprint, "source_fingerprint": fingerprint, "split_seed": None}
    return own | {"data": name or f"images {fingerprint[:8]}"}, classes


def _fingerprint(strategy: Any, experiences: Sequence[Any]) -> str:
    """Hash another benchmark's unaugmented images and labels, whatever their order in a task."""
    whole = xxhash.xxh3_64()
    for experience in experiences:
        batches = ordered_loader(prepare_for_eval(strategy, experience).dataset.eval(), 256)
        own = [
            (int(label), xxhash.xxh3_64_intdigest(image.contiguous().numpy().data))
            for images, labels, *_ in batches
            for image, label in zip(images, labels, strict=True)
        ]
        whole.update(repr(sorted(own)).encode())
    return whole.hexdigest()


def _method_settings(strategy: Any, run: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(strategy, Strategy):
        return _foreign_settings(strategy) | run
    method, backbone = _method_of(strategy), identify(strategy.network)
    settings = settings_of(unchecked_config(method, run), strategy)
    name = backbone["name"] or f"{backbone['built_as'] or 'a model'} as passed in"
    weights = None if backbone["name"] else backbone["fingerprint"][:16] or None
    settings |= {"backbone": name, "backbone_fingerprint": weights, "out": None}
    settings |= {"lr": strategy.lr, "batch_size": strategy.train_mb_size}
    if strategy.options.TAKES_STEPS:
        settings["epochs"] = strategy.train_epochs
    else:
        settings |= dict.fromkeys(("lr", "batch_size"))
    additions = [described_additions(strategy.given_plugins, method)]
    if strategy.augment != CropAndFlip(strategy.options.min_crop_area, strategy.options.flip):
        additions.append(f"augment={described_augment(strategy.augment)}")
    return settings | {"additions": ", ".join(filter(None, additions)) or None}


def _method_of(strategy: Strategy) -> Method:
    """A name such as l2p-pgp stands for a strategy together with a plugin."""
    method = find_method(type(strategy))
    added = [
        k for k in PLUGINS if any(type(p) is imported(PLUGINS[k][1]) for p in strategy.plugins)
    ]
    variants = (m for m in METHODS.values() if m.strategy == method.strategy and m.plugins)
    return next((variant for variant in variants if {*variant.plugins} <= {*added}), method)


def _foreign_settings(strategy: Any) -> dict[str, Any]:
    usual = EvaluationPlugin | PeriodicEval | Clock
    plugins = [plugin for plugin in strategy.plugins if not isinstance(plugin, usual)]
    architecture = getattr(strategy.model, "pretrained_cfg", {}).get("architecture")
    return dict.fromkeys([*GENERAL, "prompts", *PLUGINS, "clip", "baseline"]) | {
        "method": type(strategy).__name__,
        "defined_in": type(strategy).__module__,
        "own_method": {"sha256": None, "defaults": {}, "absent": {}},
        "backbone": architecture or type(strategy.model).__name__,
        "backbone_fingerprint": None,
        "epochs": strategy.train_epochs,
        "batch_size": strategy.train_mb_size,
        "lr": float(strategy.optimizer.defaults["lr"]),
        "optimizer": type(strategy.optimizer).__name__,
        "additions": described_additions(plugins, None) or None,
    }


def _write(results: Results, folder: Path, overwrite: bool) -> None:
    with sole_writer(folder):
        check_not_the_users(path := folder / "results.json")
        if (folder / "run.json").exists() or (path.exists() and not overwrite):
            raise FileExistsError(
                f"{folder} holds an earlier run. Choose another folder, or pass overwrite=True if "
                "save_results wrote it."
            )
        results.write(path)
