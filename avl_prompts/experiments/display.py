"""What a run shows: its progress and its result in the terminal, and its curves in TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avalanche.logging import TensorboardLogger
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from torch.utils.tensorboard.summary import hparams

from avl_prompts.evaluation.evaluator import AnyRankLogger
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.scenarios import SCENARIOS
from avl_prompts.storage.files import EVENTS_SUFFIX
from avl_prompts.text import printable
from avl_prompts.view import StrategyView

ACCURACY, FORGETTING = "Comparison/Average_Accuracy", "Comparison/Forgetting"
# TensorBoard takes its columns from the first run that it finds, so every run has them all.
_NUMBERS = ("seed", "tasks", "image_size", "epochs", "batch_size", "lr")
_TEXTS = ("method", "data", "scenario", "backbone", "precision")


class Board(TensorboardLogger):
    """Also logs accuracy and forgetting by task, since step counts differ between methods."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, filename_suffix=EVENTS_SUFFIX)

    def describe(self, settings: Mapping[str, Any]) -> None:
        values = {name: float(settings[name] or 0) for name in _NUMBERS}
        values["mem_size"] = float((settings["baseline"] or {}).get("mem_size", 0))
        texts = {name: str(settings[name]) for name in _TEXTS}
        for summary in hparams(texts | values, dict.fromkeys((ACCURACY, FORGETTING), 0)):
            self.writer.file_writer.add_summary(summary)

    def compare(self, task: int, accuracy: float, forgetting: float | None) -> None:
        self.writer.add_scalar(ACCURACY, accuracy, task)
        if forgetting is not None:
            self.writer.add_scalar(FORGETTING, forgetting, task)


class ProgressLogger(AnyRankLogger):
    """Moves one bar through each phase's training steps and evaluation."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress = progress
        self.bar = progress.add_task("Starting", total=None)

    def begin(self, description: str, steps: int, done: float) -> None:
        self.progress.reset(
            self.bar, total=steps, completed=int(done * steps), description=description
        )

    def after_training_iteration(self, strategy: StrategyView, metric_values: Any) -> None:
        self.progress.advance(self.bar)

    def before_eval(self, strategy: StrategyView, metric_values: Any) -> None:
        total = len(strategy.current_eval_stream)
        self.progress.reset(self.bar, total=total, description="Evaluating")

    def after_eval_exp(self, strategy: StrategyView, metric_values: Any) -> None:
        self.progress.advance(self.bar)


def result_table(results: Results) -> Table:
    scenario = SCENARIOS[results.settings["scenario"]]
    if not scenario.has_tasks:
        table = Table("Group", "Classes", "After its part", "At the end")
    else:
        table = Table(scenario.phase_name.capitalize(), "Classes", "When learned", "At the end")
    for column in table.columns[1:]:
        column.justify = "right"
    matrix = results.accuracy_matrix
    for task, classes in enumerate(results.task_classes):
        learned = _figure(matrix[task][task] if len(matrix) == len(matrix[0]) else None)
        final = _figure(matrix[-1][task])
        name = printable(results.domains[task]) if results.domains else str(task + 1)
        table.add_row(Text(name), str(len(classes)), learned, final)
    table.add_section()
    average = "Average accuracy" + (f" (by {scenario.phase_name})" if scenario.has_tasks else "")
    table.add_row(average, "", "", _figure(results.average_accuracy), style="bold")
    table.add_row("Final accuracy (by image)", "", "", _figure(results.final_accuracy))
    incremental = _figure(results.average_incremental_accuracy)
    table.add_row("Average incremental accuracy", "", "", incremental)
    if scenario.has_a_auc:
        table.add_row("A_AUC", "", "", _figure(results.a_auc))
    table.add_row("Forgetting", "", "", _figure(results.forgetting))
    table.add_row("Feature drift", "", "", _figure(results.feature_drift))
    return table


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
