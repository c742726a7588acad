"""Build the default evaluator, collect what an evaluator logs, and save its state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.logging import BaseLogger, InteractiveLogger
from avalanche.training.plugins import EvaluationPlugin

from avl_prompts import distributed
from avl_prompts.evaluation.metrics import EpochMetrics, PaperMetrics
from avl_prompts.storage.upgrades import by_class_name

# Avalanche's metrics have no `state_dict`. What they keep between evaluations is in these
# sub-metrics and attributes.
_PARTS = ("forgetting", "forward_transfer")
_ATTRIBUTES = (
    *("train_exp_id", "train_task_id", "at_init", "_current_experience"),
    *("matrix", "num_training_steps", "classes_seen_so_far", "classes_splits", "initial", "last"),
)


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
    """A logger that drops everything. Unlike Avalanche's, it can be built on any rank."""

    def __init__(self) -> None:
        pass


class _Recorder(AnyRankLogger):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def log_metrics(self, metric_values: Sequence[Any]) -> None:
        self.values.update((metric.name, metric.value) for metric in metric_values)


@contextmanager
def collect_metrics(evaluator: EvaluationPlugin) -> Iterator[dict[str, Any]]:
    """Collect the metrics logged within the block. Avalanche would mix in earlier calls' values."""
    recorder = _Recorder()
    evaluator.loggers = [*evaluator.loggers, recorder]
    try:
        yield recorder.values
    finally:
        evaluator.loggers = [logger for logger in evaluator.loggers if logger is not recorder]


def metric_state(evaluator: EvaluationPlugin) -> dict[str, Any]:
    """Return an evaluator's history and its metrics' state, without figures and tensors."""
    return {
        "history": {
            name: [steps, [_as_number(value) for value in values]]
            for name, (steps, values) in evaluator.all_metric_results.items()
            if all(isinstance(value, Real) for value in values)
        },
        "last": {
            name: _as_number(value)
            for name, value in evaluator.last_metric_results.items()
            if isinstance(value, Real)
        },
        "metrics": {
            name: _state_of(metric) for name, metric in _metrics_by_name(evaluator).items()
        },
    }


def load_metric_state(evaluator: EvaluationPlugin, state: dict[str, Any]) -> None:
    """Restore what `metric_state` returned. A metric that was not saved is left as it is."""
    evaluator.all_metric_results.clear()
    if evaluator.collect_all:
        evaluator.all_metric_results.update({k: tuple(v) for k, v in state["history"].items()})
    evaluator.last_metric_results = state["last"]
    for name, metric in _metrics_by_name(evaluator).items():
        if not (saved := state["metrics"].get(name)):
            continue
        if hasattr(metric, "load_state_dict"):
            metric.load_state_dict(saved)
        else:
            vars(metric).update(saved["attributes"])
            for part, values in saved["parts"].items():
                vars(getattr(metric, part)).update(values)


def _state_of(metric: Any) -> dict[str, Any] | None:
    if hasattr(metric, "state_dict"):
        return metric.state_dict()
    if not any(c.__module__.startswith("avalanche.evaluation.metrics") for c in type(metric).mro()):
        return None
    own = vars(metric)
    return {
        "attributes": {name: own[name] for name in _ATTRIBUTES if name in own},
        "parts": {name: vars(own[name]) for name in _PARTS if name in own},
    }


def _metrics_by_name(evaluator: EvaluationPlugin) -> dict[str, Any]:
    return by_class_name((type(metric).__name__, metric) for metric in evaluator.metrics)


def _as_number(value: Any) -> int | float:
    return value if isinstance(value, int) else float(value)
