"""What a user asks for, on the command line, in Python or in a file. Imports no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from avl_prompts.config.options import as_typed
from avl_prompts.config.registry import PLUGINS, Method, find_method
from avl_prompts.experiments.flags import GENERAL, GRID, GROUPS
from avl_prompts.experiments.parsing import entry_flags, split_dotted, split_entry


@dataclass(frozen=True)
class Entry:
    """A method, with the flags that it does not share with the others."""

    method: Method
    named: str
    """How a command names the method."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    words: Sequence[str] = ()
    """What its folder and its banner have after the method's name."""

    def overridden(self, flags: Mapping[str, Any]) -> "Entry":
        """With those of `flags` that it has a value or a grid of its own for."""
        own = {option_of(flag) for flag in self.flags}
        if not (changed := {k: v for k, v in flags.items() if option_of(k) in own}):
            return self
        merged = overriding(changed, self.flags)
        return replace(self, flags=merged, words=_words_of(merged) if self.words else ())


Named = str | type | tuple[str | type, Mapping[str, Any]]
"""A method, alone or with flags of its own: after its name in a string, or beside it."""


@dataclass(frozen=True)
class Request:
    entries: Sequence[Entry]
    flags: Mapping[str, Any]
    """By dotted name, with "seeds" and "class_order_seeds". A grid's names begin with "grid."."""
    inherited: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `RunSettings` that no flag sets, and that a stored file hands on."""


def read_entry(given: Named) -> Entry:
    named, own = given if isinstance(given, tuple) else (given, {})
    named, words = split_entry(named) if isinstance(named, str) else (named, [])
    method, own = find_method(named), dotted(own)
    if not isinstance(named, str):
        named = method.name if method.is_ours else f"{method.file or 'FILE.py'}:{method.name}"
    ungridded = split_dotted(words, f"--{GRID}")[0] + _words_of(own)
    return Entry(method, named, entry_flags(method.name, words) | own, ungridded)


def dotted(options: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """From nested dictionaries. Outside a group, None leaves a known option unset."""
    flags: dict[str, Any] = {}
    for name, value in options.items():
        flag = group + name.replace("-", "_")
        is_known = option_of(flag) in (*GENERAL, *GROUPS, "seeds", "class_order_seeds")
        if isinstance(value, Mapping) and (value or is_known):
            flags |= dotted(value, f"{flag}.")
        elif value is not None or "." in flag or not is_known:
            flags[f"{flag}.enabled" if option_of(flag) in PLUGINS else flag] = value
    return flags


def option_of(flag: str) -> str:
    return flag.removeprefix(GRID)


def overriding(upper: Mapping[str, Any], lower: Mapping[str, Any]) -> dict[str, Any]:
    """A value overrides a grid of the same option, and a grid a value."""
    given = {option_of(flag) for flag in upper}
    return {k: v for k, v in lower.items() if option_of(k) not in given} | dict(upper)


def has_grid(flags: Iterable[str]) -> bool:
    return any(flag.startswith(GRID) for flag in flags)


def refuse_out_and_seed(method: Method, own_flags: Iterable[str]) -> None:
    if {"out", "seed"}.intersection(own_flags):
        raise ValueError(
            f"{method.name} cannot have an --out or a --seed of its own. Give the folder and the "
            "seeds once, for the whole command."
        )


def _words_of(flags: Mapping[str, Any]) -> list[str]:
    return [
        word
        for flag, value in flags.items()
        if not flag.startswith(GRID)
        for word in (
            as_typed(flag),
            *map(str, value if isinstance(value, list | tuple) else [value]),
        )
    ]
