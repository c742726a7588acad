"""From the methods, seeds and shared flags of a comparison to its runs. Light to import."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avl_prompts.config.registry import PLUGINS, Method, find_method
from avl_prompts.experiments.flags import Words, as_typed, settings_for, why_refused
from avl_prompts.experiments.parsing import entry_flags, split_entry
from avl_prompts.experiments.settings import RunSettings

Entry = str | type | tuple[str | type, Mapping[str, Any]]
"""A method, alone or with flags of its own: after its name in a string, or beside it."""
_NAME_LENGTH = 80


def runs_of(
    entries: Iterable[Entry],
    seeds: Sequence[int],
    shared: Mapping[str, Any],
    class_order_seeds: Sequence[int] = (),
) -> list[RunSettings]:
    """Repetition by repetition, so that a comparison that is cut short has all its methods."""
    found = [_read(entry, shared) for entry in entries]
    if not found or not seeds:
        raise ValueError("compare needs at least one method and one seed")
    for flag in shared:
        reasons = [_why_not_shared(method, shared, own, flag) for method, own, _ in found]
        if all(reasons):
            raise ValueError(f"{reasons[0]} No other method of the comparison takes it.")
    variants: dict[str, RunSettings] = {}
    for method, own, folder in found:
        if {"out", "seed"} & own.keys() or "seed" in shared:
            raise ValueError(f"{method.name} cannot have an --out or a --seed of its own")
        if class_order_seeds and "class_order_seed" in {**shared, **own}:
            raise ValueError("Give --class-order-seeds or --class-order-seed, and not both")
        taken = {k: v for k, v in shared.items() if not _why_not_shared(method, shared, own, k)}
        run = settings_for(method, taken | own | {"out": Path(shared["out"]) / folder})
        if variants.setdefault(folder.lower(), run) != run:
            raise ValueError(f"Two methods would share the folder {run.out}. Rename one's class.")
    orders: dict[str, dict[str, Any]] = {
        f"-order{order}": {"class_order_seed": order, "repeats_orders": True}
        for order in class_order_seeds
    }
    return [
        replace(run, seed=seed, out=run.out / f"seed{seed}{suffix}", **order)
        for seed in dict.fromkeys(seeds)
        for suffix, order in (orders or {"": {}}).items()
        for run in variants.values()
    ]


def _read(entry: Entry, shared: Mapping[str, Any]) -> tuple[Method, dict[str, Any], str]:
    """The method, its own flags, and its folder."""
    named, own = entry if isinstance(entry, tuple) else (entry, {})
    named, words = split_entry(named) if isinstance(named, str) else (named, [])
    method = find_method(named)
    flags = entry_flags(method.name, words, shared) | dict(own)
    for flag, value in own.items():
        words += [as_typed(flag), *map(str, value if isinstance(value, list | tuple) else [value])]
    return method, flags, _folder_name(method.name, words)


def _why_not_shared(
    method: Method, shared: Mapping[str, Any], own: Mapping[str, Any], flag: str
) -> str | None:
    """A shared flag tunes a plugin where there is one. Only class statistics are added by it."""
    if reason := why_refused(method, flag):
        return reason
    switches = {k: v for k, v in shared.items() if k.endswith(".enabled")} | dict(own)
    plugins = method.plugins_with({k: v != Words(["False"]) and v for k, v in switches.items()})
    group, _, name = flag.partition(".")
    if flag == "prompts.drift_limit":
        lacks = method.specs()[flag].default is None
    elif flag == "consolidate_every":
        lacks = not {*plugins} - {"statistics"}
    else:
        lacks = group in PLUGINS.keys() - {"statistics", *plugins} and name != "enabled"
    refusal = f"The method {method.name} takes {as_typed(flag)} only in quotes with its name."
    return refusal if lacks else None


def _folder_name(method: str, words: list[str]) -> str:
    """Readable, and with a hash wherever that alone could stand for two entries."""
    own = "".join(f"_{word.removeprefix('--')}" for word in words)
    plain = method + own
    safe = re.sub(r"[^\w.-]", "-", method) + re.sub(r"[^a-z0-9_.-]", "-", own.lower())
    if safe[:_NAME_LENGTH] == plain:
        return plain
    return f"{safe[:_NAME_LENGTH]}-{hashlib.sha256(plain.encode()).hexdigest()[:6]}"
