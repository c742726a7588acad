"""Refuse a keyword of `train` or `eval` that would be ignored in silence."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

_KEYWORDS = {
    "drop_last",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "reset_optimizer_state",
    "shuffle",
}


def check_keywords(keywords: Iterable[str], plugins: Sequence[Any]) -> None:
    """Refuse a keyword of `train` or `eval` that nothing names. Avalanche would ignore it."""
    unknown = set(keywords) - _KEYWORDS
    for plugin in plugins if unknown else ():
        for name in dir(plugin):
            if name.startswith(("before_", "after_")) and callable(hook := getattr(plugin, name)):
                unknown -= set(inspect.signature(hook).parameters)
    if unknown:
        raise TypeError(
            f"Unknown keywords {sorted(unknown)}. The strategy takes {sorted(_KEYWORDS)}, "
            "and any that a plugin's callbacks name."
        )
