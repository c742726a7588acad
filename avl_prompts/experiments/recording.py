"""Train and evaluate a prepared run, recording its results and saving checkpoints on the way."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from avl_prompts.evaluation.drift import collect_features, feature_drift
from avl_prompts.evaluation.matrix import percent
from avl_prompts.evaluation.metrics import PaperMetrics
from avl_prompts.experiments.costs import hardware_of, model_costs, watching_memory
from avl_prompts.experiments.display import Board, ProgressLogger
from avl_prompts.experiments.launch import Prepared
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.scenarios import Phase
from avl_prompts.passes import ImageSet


@dataclass
class Record:
    """What a run has done and measured so far. It goes into each checkpoint."""

    pieces: int = 0
    """How many pieces of the current phase have been trained."""
    matrix: list[list[float | None]] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    forgetting: list[float | None] = field(default_factory=list)
    a_auc: float | None = None
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    peak_bytes: int | None = None
    first_features: Tensor | None = None
    hardware: list[str] = field(default_factory=list)
    """The machine of each attempt, since a scheduler may resume a run elsewhere."""


def train_through(
    run: Prepared,
    record: Record,
    bar: ProgressLogger,
    board: Board | None,
    save: Callable[[], None],
) -> None:
    phases, workers = run.phases, run.config.run.workers
    record.hardware.append(hardware_of(run.strategy.device))
    for index in range(len(record.matrix), len(phases)):
        phase = phases[index]
        name = f"{run.config.scenario.phase_name} {phase.tasks}/{run.config.run.tasks}"
        bar.begin(name.capitalize(), phase.steps, record.pieces / len(phase.pieces))
        for piece in phase.pieces[record.pieces :]:
            start = time.perf_counter()
            with watching_memory(run.strategy.device) as samples:
                run.strategy.train(piece, num_workers=workers)
            record.peak_bytes = max(record.peak_bytes or 0, *samples)
            record.train_seconds += time.perf_counter() - start
            record.pieces += 1
            save()
        _evaluate(run, phase, record)
        if index == 0 and len(phases) > 1:
            record.first_features = collect_features(run.strategy, run.test_stream[0])
        record.pieces = 0
        if board is not None:
            board.compare(phase.tasks, record.accuracies[-1], record.forgetting[-1])
        if phase is phases[-1]:  # It keeps the solved head. Earlier evaluations can be repeated.
            save()
        bar.progress.console.print(f"After {name}: average accuracy {record.accuracies[-1]:.2f}")


def results_of(run: Prepared, record: Record) -> Results:
    strategy, drift = run.strategy, None
    if record.first_features is not None:
        last = collect_features(strategy, run.test_stream[0])
        drift = feature_drift(record.first_features, last)
    results = Results(
        average_accuracy=record.accuracies[-1],
        forgetting=record.forgetting[-1],
        feature_drift=drift,
        accuracy_matrix=record.matrix,
        accuracy_curve=record.accuracies,
        forgetting_curve=record.forgetting,
        a_auc=record.a_auc,
        classes=run.data.class_names,
        task_classes=[sorted(e.classes_in_this_experience) for e in run.test_stream],
        train_seconds=record.train_seconds,
        eval_seconds=record.eval_seconds,
        **model_costs(strategy, run.test_stream[0]),
        peak_training_bytes=record.peak_bytes,
        train_images=run.config.scenario.count_images(run.data, run.benchmark),
        hardware=" and ".join(dict.fromkeys(record.hardware)),
        settings=run.settings,
        domains=getattr(run.benchmark, "domain_names", None),
    )
    return results.with_test_images(run.test_images)


def _evaluate(run: Prepared, phase: Phase, record: Record) -> None:
    # A head may be solved only when it is first asked, which is still a cost of learning.
    start, model = time.perf_counter(), run.strategy.model
    ImageSet.of_test(run.strategy, phase.test[0])[:1].collect(lambda x: [model(x).cpu()])
    record.train_seconds += time.perf_counter() - start
    start = time.perf_counter()
    metrics = run.strategy.eval(phase.test, num_workers=run.config.run.workers)
    record.eval_seconds += time.perf_counter() - start
    paper = next(m for m in run.strategy.evaluator.metrics if isinstance(m, PaperMetrics))
    accuracies = paper.accuracies("test")
    # Without tasks, joint training too is scored by image.
    figure = "Average_Accuracy" if run.config.scenario.has_tasks else "Final_Accuracy"
    average = metrics[f"{figure}/eval_phase/test_stream"]
    record.matrix.append([percent(accuracies.get(i)) for i in range(len(run.test_stream))])
    record.accuracies.append(100 * average)
    if not run.config.run.final_only:
        record.a_auc = percent(metrics.get("A_AUC/eval_phase/test_stream"))
    record.forgetting.append(percent(metrics.get("Average_Forgetting/eval_phase/test_stream")))
