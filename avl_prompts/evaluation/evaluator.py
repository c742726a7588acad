"""The evaluator that the strategies use by default."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.logging import BaseLogger, InteractiveLogger
from avalanche.training.plugins import EvaluationPlugin

from avl_prompts.evaluation.accuracy import PaperMetrics
from avl_prompts.evaluation.training import EpochMetrics


def make_evaluator(*extra_metrics: Any, loggers: Sequence[Any] | None = None) -> EvaluationPlugin:
    """Avalanche's default metrics with the papers', and no read from the device in a step.

    `loggers` defaults to an `InteractiveLogger`.
    """
    if loggers is None:
        loggers = [InteractiveLogger()]
    return EvaluationPlugin(
        EpochMetrics(),
        accuracy_metrics(experience=True, stream=True),
        loss_metrics(experience=True, stream=True),
        PaperMetrics(),
        *extra_metrics,
        loggers=loggers or [BaseLogger()],  # It drops everything. Avalanche warns if given none.
    )


def silent_evaluator() -> EvaluationPlugin:
    return make_evaluator(loggers=[])


@contextmanager
def only_new_metrics(evaluator: EvaluationPlugin) -> Iterator[None]:
    """Hide earlier calls' metrics, which Avalanche would return as if they were current."""
    earlier = evaluator.get_last_metrics()
    evaluator.reset_last_metrics()
    try:
        yield
    finally:
        evaluator.last_metric_results = earlier | evaluator.last_metric_results
