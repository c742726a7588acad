"""Find code that is not this library's, around which no work may be skipped."""

from collections.abc import Iterable
from typing import Any

from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock

from avl_prompts.training.online import StreamPeriodicEval

HARMLESS = (Clock, EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin, StreamPeriodicEval)
_EMPTY_BASES = "avalanche.core", "avalanche.evaluation.metric_definitions"
_KNOWN_PACKAGES = "avl_prompts", "torch", "timm", "open_clip"


def acting(parts: Iterable[Any], callbacks: list[str]) -> list[Any]:
    """The plugins, metrics or loggers that do something in any of the callbacks."""

    def acts(part: Any) -> bool:
        found = filter(None, (getattr(part, name, None) for name in callbacks))
        return any(getattr(callback, "__module__", None) not in _EMPTY_BASES for callback in found)

    return [part for part in parts if type(part) not in HARMLESS and acts(part)]


def changed(parts: Iterable[Any]) -> list[Any]:
    """The objects that are of a user's class, have a hook, or have had a method replaced."""

    def is_changed(part: Any) -> bool:
        return type(part).__module__.partition(".")[0] not in _KNOWN_PACKAGES or any(
            (name.endswith("_hooks") and value)
            or (callable(getattr(type(part), name, None)) and not _is_schedulers(value))
            for name, value in getattr(part, "__dict__", {}).items()
        )

    return list(filter(is_changed, parts))


def _is_schedulers(method: Any) -> bool:
    """torch's schedulers wrap an optimizer's `step`, only to note that it has been called."""
    return hasattr(method, "_wrapped_by_lr_sched")
