"""Expand a comparison's methods, seeds, grids and shared flags into runs."""

import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from avl_prompts.config.method import PLUGINS, Method
from avl_prompts.config.options import as_typed
from avl_prompts.config.values import Words, checked, flag_words, takes_list
from avl_prompts.experiments.config import (
    WHERE_TO_RUN,
    RunConfig,
    configure,
    flags_that_shape,
    parsed,
    spec_of,
    why_refused,
    without_defaults,
)
from avl_prompts.experiments.request import GRID, CommandOptions, Entry, Request, has_grid

_NAME_LENGTH = 80


@dataclass(frozen=True)
class Candidate:
    """A method at one point of its grid. It is run with every seed and class order."""

    entry: Entry
    chosen: dict[str, Any]
    """The values from the grid."""
    own: Sequence[str]
    """The flags that it does not share with other methods."""
    config: RunConfig

    @property
    def label(self) -> str:
        return shlex.join([self.entry.method.name, *_words(self.entry, self.chosen)])


class Plan(list[RunConfig]):
    """The runs of a comparison, one seed after another, so that a short one has all its methods."""

    def __init__(self, request: Request) -> None:
        self.request, shared = request, dict(request.flags)
        self.out = shared["out"] = checked("out", shared["out"], Path)
        self.seeds, self.class_order_seeds = (
            tuple(dict.fromkeys(checked(name, shared.pop(name, default), tuple[int, ...])))
            for name, default in (("seeds", [0]), ("class_order_seeds", []))
        )
        specs = CommandOptions.specs()
        asked = {k: checked(k, shared.pop(k), specs[k].type) for k in WHERE_TO_RUN if k in shared}
        command = CommandOptions(**asked)
        self.jobs, self.slurm, self.wait = command.jobs, command.slurm, command.wait
        if self.jobs > 1 if self.slurm is not None else not self.wait:
            raise ValueError("Give either --jobs, or --slurm with or without --wait")
        if not request.entries or not self.seeds:
            raise ValueError("compare needs at least one method and one seed")
        self.is_sweep = any(map(has_grid, [shared, *(entry.flags for entry in request.entries)]))
        self.candidates = _candidates(request.entries, shared, self.is_sweep)
        if self.class_order_seeds and any(
            "class_order_seed" in candidate.config.given for candidate in self.candidates
        ):
            raise ValueError("Give --class-order-seeds or --class-order-seed, and not both")
        runs = product(self.seeds, self.class_order_seeds or [None], self.candidates)
        super().__init__(self._repetition(*run) for run in runs)

    def _repetition(self, seed: int, order: int | None, candidate: Candidate) -> RunConfig:
        config, name, label = candidate.config, f"seed{seed}", f"{candidate.label}, seed {seed}"
        flags, inherited = {**config.given, "seed": seed}, dict(candidate.entry.inherited)
        if order is not None:
            flags["class_order_seed"], inherited["repeats_orders"] = order, True
            name, label = f"{name}-order{order}", f"{label}, class order {order}"
        flags["out"] = config.run.out / name
        return configure(config.method, flags, label=label, in_sweep=self.is_sweep, **inherited)


def refuse_out_and_seed(method: Method, own_flags: Iterable[str]) -> None:
    if {"out", "seed"}.intersection(own_flags):
        raise ValueError(
            f"{method.name} cannot have an --out or a --seed of its own. Give --out and "
            "--seeds once, for the whole command."
        )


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
    return method.plugins_with(
        {k: v for k, v in shared.items() if k.endswith(".enabled")} | {**own}
    )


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
    shared, grid = _split_grid(without_defaults(flags))
    shared |= {"validation": True} if is_sweep else {}
    found: dict[str, Candidate] = {}
    for entry in entries:
        for candidate in _of_entry(entry, shared, grid):
            run = candidate.config.run
            if found.setdefault(run.out.name.lower(), candidate).config != candidate.config:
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
    return {k: v for k, v in candidate.config.given.items() if k in candidate.own}


def _of_entry(entry: Entry, shared: dict[str, Any], grid: dict[str, Any]) -> Iterator[Candidate]:
    """A method's own value or grid for an option takes the place of a shared one."""
    method, (fixed, own_grid) = entry.method, _split_grid(entry.flags)
    refuse_out_and_seed(method, fixed.keys() | (shared.keys() & {"seed"}))
    for reason in filter(None, (why_refused(method, flag) for flag in own_grid)):
        raise ValueError(reason)
    axes = {k: v for k, v in grid.items() if k not in fixed and not why_refused(method, k)}
    for values in _combinations(method, axes | own_grid):
        own = fixed | {flag: values[flag] for flag in own_grid}
        offered = shared | values
        taken = {k: v for k, v in offered.items() if not why_not_shared(method, offered, own, k)}
        flags = taken | own
        off = PLUGINS.keys() - _plugins(method, {}, flags)
        idle = {k for k in values if k.partition(".")[0] in off and not k.endswith(".enabled")}
        flags = {flag: value for flag, value in flags.items() if flag not in idle}
        chosen = {flag: value for flag, value in values.items() if flag in flags}
        folder = shared["out"] / _folder_name(method.name, _words(entry, chosen))
        config = configure(method, flags | {"out": folder}, **entry.inherited)
        yield Candidate(entry, chosen, [*{**fixed, **chosen}], config)


def _split_grid(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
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
        if flag in (*flags_that_shape("nothing"), "validation"):
            raise ValueError(
                f"{as_typed(flag)} is no setting to tune, so it cannot be in a grid. Give it one "
                "value, without --grid."
            )
    return fixed, grid


def _combinations(method: Method, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An empty grid has one, which is empty."""
    axes = [_values(method, flag, values) for flag, values in grid.items()]
    return [dict(zip(grid, values, strict=True)) for values in product(*axes)]


def _values(method: Method, flag: str, given: Any) -> list[Any]:
    values = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not values:
        raise ValueError(f"{GRID}{flag} must be a list of one or more values, got {given!r}")
    if isinstance(given, Words):  # Each word is one value, and in quotes it may be a list.
        is_list = takes_list(spec_of(method, flag).type)
        values = [Words(shlex.split(word) if is_list else [word]) for word in values]
    return [parsed(method, flag, value) for value in values]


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
