"""Expand a comparison's methods, seeds, grids and shared flags into runs. Imports no torch."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avl_prompts.config.options import as_typed
from avl_prompts.config.registry import PLUGINS, Method
from avl_prompts.experiments.flags import Words, settings_for, why_refused, without_defaults
from avl_prompts.experiments.grid import combinations, split_grid
from avl_prompts.experiments.request import Entry, Request, has_grid, refuse_out_and_seed
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.experiments.values import checked, flag_words

_NAME_LENGTH = 80


@dataclass(frozen=True)
class Candidate:
    """A method at one point of its grid. It is run with every seed and class order."""

    entry: Entry
    chosen: dict[str, Any]
    """The values from the grid."""
    own: Sequence[str]
    """The flags of `settings` that are not shared with other methods."""
    settings: RunSettings

    @property
    def label(self) -> str:
        return shlex.join([self.entry.method.name, *_words(self.entry, self.chosen)])


class Plan(list[RunSettings]):
    """The runs of a comparison, in order, and what they were made from."""

    request: Request
    candidates: list[Candidate]
    is_sweep: bool
    out: Path
    seeds: tuple[int, ...]
    class_order_seeds: tuple[int, ...]


def plan_of(request: Request) -> Plan:
    """Repetition by repetition, so that a comparison that is cut short has all its methods."""
    plan, shared = Plan(), dict(request.flags)
    plan.out = shared["out"] = checked("out", shared["out"], Path)
    plan.seeds, plan.class_order_seeds = (
        tuple(dict.fromkeys(checked(name, shared.pop(name, default), tuple[int, ...])))
        for name, default in (("seeds", [0]), ("class_order_seeds", []))
    )
    if not request.entries or not plan.seeds:
        raise ValueError("compare needs at least one method and one seed")
    plan.is_sweep = any(map(has_grid, [shared, *(entry.flags for entry in request.entries)]))
    plan.request = replace(request, inherited={**request.inherited, "in_sweep": plan.is_sweep})
    plan.candidates = _candidates(request.entries, shared, plan.is_sweep)
    if plan.class_order_seeds and any(
        c.settings.class_order_seed is not None for c in plan.candidates
    ):
        raise ValueError("Give --class-order-seeds or --class-order-seed, and not both")
    for seed in plan.seeds:
        for order in plan.class_order_seeds or [None]:
            plan += [_repetition(c, seed, order, plan.request.inherited) for c in plan.candidates]
    return plan


def why_not_shared(
    method: Method, shared: Mapping[str, Any], own: Mapping[str, Any], flag: str
) -> str | None:
    """A shared flag tunes a plugin where there is one. Only class statistics are added by it."""
    if reason := why_refused(method, flag):
        return reason
    plugins, (group, _, name) = _plugins(method, shared, own), flag.partition(".")
    if flag == "prompts.drift_limit":
        lacks = method.specs()[flag].default is None
    elif flag == "consolidate_every":
        lacks = not {*plugins} - {"statistics"}
    else:
        lacks = group in PLUGINS.keys() - {"statistics", *plugins} and name != "enabled"
    refusal = (
        f"The method {method.name} does not have the plugin or the drift limit that "
        f"{as_typed(flag)} tunes. To add that part, give one of its options in quotes with the "
        "method's name."
    )
    return refusal if lacks else None


def _plugins(method: Method, shared: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    switches = {k: v for k, v in shared.items() if k.endswith(".enabled")} | dict(own)
    return method.plugins_with({k: v != Words(["False"]) and v for k, v in switches.items()})


def _candidates(
    entries: Sequence[Entry], flags: Mapping[str, Any], is_sweep: bool
) -> list[Candidate]:
    if is_sweep and any(
        own.get("validation") is False for own in (flags, *(e.flags for e in entries))
    ):
        raise ValueError(
            "A grid is always run on validation images. Leave out --no-validation, or validation "
            "= false."
        )
    shared, grid = split_grid(without_defaults(flags))
    shared |= {"validation": True} if is_sweep else {}
    found: dict[str, Candidate] = {}
    for entry in entries:
        for candidate in _of_entry(entry, shared, grid):
            run = candidate.settings
            if found.setdefault(run.out.name.lower(), candidate).settings != run:
                raise ValueError(
                    f"Two methods would share the folder {run.out}. Rename the class of one of "
                    "them."
                )
    for flag in (*shared, *grid):
        reasons = [
            why_not_shared(c.entry.method, shared | c.chosen, _own_flags(c), flag)
            for c in found.values()
        ]
        if all(reasons):
            raise ValueError(f"{reasons[0]} No other method of the comparison takes it.")
    return list(found.values())


def _own_flags(candidate: Candidate) -> dict[str, Any]:
    return {k: v for k, v in candidate.settings.flags().items() if k in candidate.own}


def _of_entry(entry: Entry, shared: dict[str, Any], grid: dict[str, Any]) -> Iterator[Candidate]:
    """Its own value or grid for an option takes the place of a shared one."""
    method, (fixed, own_grid) = entry.method, split_grid(entry.flags)
    refuse_out_and_seed(method, fixed.keys() | (shared.keys() & {"seed"}))
    for reason in filter(None, (why_refused(method, flag) for flag in own_grid)):
        raise ValueError(reason)
    axes = {k: v for k, v in grid.items() if k not in fixed and not why_refused(method, k)}
    for values in combinations(method, axes | own_grid):
        own = fixed | {flag: values[flag] for flag in own_grid}
        offered = shared | values
        taken = {k: v for k, v in offered.items() if not why_not_shared(method, offered, own, k)}
        flags = taken | own
        off = PLUGINS.keys() - _plugins(method, {}, flags)
        idle = {k for k in values if k.partition(".")[0] in off and not k.endswith(".enabled")}
        flags = {flag: value for flag, value in flags.items() if flag not in idle}
        chosen = {flag: value for flag, value in values.items() if flag in flags}
        folder = shared["out"] / _folder_name(method.name, _words(entry, chosen))
        settings = settings_for(method, flags | {"out": folder})
        yield Candidate(entry, chosen, [*{**fixed, **chosen}], settings)


def _repetition(
    candidate: Candidate, seed: int, order: int | None, inherited: Mapping[str, Any]
) -> RunSettings:
    run, name, label = replace(candidate.settings, **inherited), f"seed{seed}", f"seed {seed}"
    if order is not None:
        run = replace(run, class_order_seed=order, repeats_orders=True)
        name, label = f"{name}-order{order}", f"{label}, class order {order}"
    return replace(run, seed=seed, out=run.out / name, label=f"{candidate.label}, {label}")


def _words(entry: Entry, chosen: Mapping[str, Any]) -> list[str]:
    return [*entry.words, *(w for k, v in chosen.items() for w in flag_words(k, v))]


def _folder_name(method: str, words: list[str]) -> str:
    """Readable, and with a hash wherever that alone could stand for two entries."""
    own = "".join(f"_{word.removeprefix('--')}" for word in words)
    plain = method + own
    safe = re.sub(r"[^\w.-]", "-", method) + re.sub(r"[^a-z0-9_.-]", "-", own.lower())
    if safe[:_NAME_LENGTH] == plain:
        return plain
    return f"{safe[:_NAME_LENGTH]}-{hashlib.sha256(plain.encode()).hexdigest()[:6]}"
