"""What an evaluator has recorded, and what its metrics remember of earlier evaluations."""

from numbers import Real
from typing import Any

from avalanche.training.plugins import EvaluationPlugin

from avl_prompts.storage.upgrades import by_class_name

# What Avalanche's metrics keep from one evaluation to the next: in parts that they hold, as
# forgetting and both transfers do, and in attributes of their own.
_PARTS = ("forgetting", "forward_transfer")
_ATTRIBUTES = (
    *("train_exp_id", "train_task_id", "at_init", "_current_experience"),
    *("matrix", "num_training_steps", "classes_seen_so_far", "classes_splits", "initial", "last"),
)


def metric_state(evaluator: EvaluationPlugin) -> dict[str, Any]:
    """The history keeps numbers. Figures and tensors have gone to the loggers."""
    return {
        "history": {
            name: [steps, [_plain(value) for value in values]]
            for name, (steps, values) in evaluator.all_metric_results.items()
            if all(isinstance(value, Real) for value in values)
        },
        "last": {
            name: _plain(value)
            for name, value in evaluator.last_metric_results.items()
            if isinstance(value, Real)
        },
        "metrics": {name: _remembered(metric) for name, metric in _by_name(evaluator).items()},
    }


def load_metric_state(evaluator: EvaluationPlugin, state: dict[str, Any]) -> None:
    """A metric that the saved evaluator lacked starts from here."""
    evaluator.all_metric_results.clear()
    if evaluator.collect_all:
        evaluator.all_metric_results.update({k: tuple(v) for k, v in state["history"].items()})
    evaluator.last_metric_results = state["last"]
    for name, metric in _by_name(evaluator).items():
        if not (saved := state["metrics"].get(name)):
            continue
        if hasattr(metric, "load_state_dict"):
            metric.load_state_dict(saved)
        else:
            vars(metric).update(saved["attributes"])
            for part, values in saved["parts"].items():
                vars(getattr(metric, part)).update(values)


def _remembered(metric: Any) -> dict[str, Any] | None:
    if hasattr(metric, "state_dict"):
        return metric.state_dict()
    if not any(c.__module__.startswith("avalanche.evaluation.metrics") for c in type(metric).mro()):
        return None
    own = vars(metric)
    return {
        "attributes": {name: own[name] for name in _ATTRIBUTES if name in own},
        "parts": {name: vars(own[name]) for name in _PARTS if name in own},
    }


def _by_name(evaluator: EvaluationPlugin) -> dict[str, Any]:
    return by_class_name((type(metric).__name__, metric) for metric in evaluator.metrics)


def _plain(value: Any) -> int | float:
    return value if isinstance(value, int) else float(value)
