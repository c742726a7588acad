"""The evaluator that the strategies use by default."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.logging import BaseLogger, InteractiveLogger
from avalanche.training.plugins import EvaluationPlugin

from avl_prompts import distributed
from avl_prompts.evaluation.accuracy import PaperMetrics
from avl_prompts.evaluation.training import EpochMetrics


def make_evaluator(
    *extra_metrics: Any, loggers: Sequence[Any] | Callable[[], Sequence[Any]] | None = None
) -> EvaluationPlugin:
    """Build the strategies' default evaluator, with further metrics or other loggers.

    It has Avalanche's accuracy and loss metrics, and `PaperMetrics`. None of these waits for the
    device during a training step.

    Args:
        *extra_metrics: Further Avalanche metrics, such as an `AnalysisMetric`.
        loggers: The default is one `InteractiveLogger`. Under torchrun, pass a function that builds
            the loggers, which is called on rank 0 alone.

    Returns:
        A plugin to pass as a strategy's `evaluator`.
    """
    if distributed.rank():
        loggers = []
    elif loggers is None:
        loggers = [InteractiveLogger()]
    elif callable(loggers):
        loggers = loggers()
    return EvaluationPlugin(
        EpochMetrics(),
        accuracy_metrics(experience=True, stream=True),
        loss_metrics(experience=True, stream=True),
        PaperMetrics(),
        *extra_metrics,
        loggers=loggers or [AnyRankLogger()],  # Avalanche warns if given none.
    )


def silent_evaluator() -> EvaluationPlugin:
    return make_evaluator(loggers=[])


class AnyRankLogger(BaseLogger):
    """Drops everything. Unlike Avalanche's loggers, it can be built on any rank."""

    def __init__(self) -> None:
        pass


class _Recorder(AnyRankLogger):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def log_metrics(self, metric_values: Sequence[Any]) -> None:
        self.values.update((metric.name, metric.value) for metric in metric_values)


@contextmanager
def new_metrics(evaluator: EvaluationPlugin) -> Iterator[dict[str, Any]]:
    """Collect what the block publishes. Avalanche would mix in the values of earlier calls."""
    recorder = _Recorder()
    evaluator.loggers = [*evaluator.loggers, recorder]
    try:
        yield recorder.values
    finally:
        evaluator.loggers = [logger for logger in evaluator.loggers if logger is not recorder]
