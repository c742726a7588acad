"""The combinations of values that a sweep tries. Imports no torch."""

import shlex
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from avl_prompts.config.options import as_typed
from avl_prompts.config.registry import Method
from avl_prompts.experiments.flags import GRID, Words, parsed, type_of
from avl_prompts.experiments.values import alternatives, is_list

_NO_CHOICE = {"out", "resume", "overwrite", "validation", "analyses", "save_every"}
_NO_CHOICE |= {"workers", "cache_mb", "device", "compile", "download_dir"}


def split_grid(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that have one value, and those that have a list of them."""
    fixed = {flag: value for flag, value in flags.items() if not flag.startswith(GRID)}
    grid = {flag.removeprefix(GRID): value for flag, value in flags.items() if flag not in fixed}
    for flag in grid:
        if flag in fixed:
            raise ValueError(f"Give {as_typed(flag)} or {as_typed(GRID + flag)}, and not both")
        if flag in ("seed", "seeds", "class_order_seeds"):
            raise ValueError(
                f"A grid cannot vary {flag}, because the best settings are chosen by their mean "
                "over seeds. Use --seeds or --class-order-seeds."
            )
        if flag in _NO_CHOICE:
            raise ValueError(
                f"{as_typed(flag)} is no setting to tune, so it cannot be in a grid. Give it one "
                "value, without --grid."
            )
    return fixed, grid


def combinations(method: Method, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An empty grid has one, which is empty."""
    axes = [_values(method, flag, values) for flag, values in grid.items()]
    return [dict(zip(grid, values, strict=True)) for values in product(*axes)]


def _values(method: Method, flag: str, given: Any) -> list[Any]:
    values = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not values:
        raise ValueError(f"{GRID}{flag} must be a list of one or more values, got {given!r}")
    if isinstance(given, Words):  # Each word is one value, and in quotes it may be a list.
        takes_lists = any(map(is_list, alternatives(type_of(method, flag))))
        values = [Words(shlex.split(word) if takes_lists else [word]) for word in values]
    return [parsed(method, flag, value) for value in values]
