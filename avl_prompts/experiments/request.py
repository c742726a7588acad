"""Read what a user asks for from a command line, Python's keywords or a TOML file, as flags."""

import tomllib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from avl_prompts.checks import check_counts
from avl_prompts.config.method import PLUGINS, Method
from avl_prompts.config.options import Options, as_typed, nearest, option
from avl_prompts.config.registry import find_method, names_a_method
from avl_prompts.config.values import Words, checked, takes_list
from avl_prompts.experiments.config import GENERAL, SWITCHES, WHERE_TO_RUN
from avl_prompts.text import read_text, split_words

GRID = "grid."
"""Before a flag, it makes the flag's value a list of values to try."""
_GROUPS = (*PLUGINS, "prompts", "clip", "baseline", "grid")
_ONE_OR_SEVERAL = ("train_list", "test_list", "class_order")
_NOT_IN_NAMES = (f"--{GRID}", "--label")


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options):
    """The options that belong to a whole command, and not to one of its runs."""

    config: Path | None = option(None, kind="incidental")
    """A TOML file of options, or an earlier run.json to repeat. Flags override it."""
    seeds: tuple[int, ...] = (0,)
    """Run every method once with each of these seeds."""
    class_order_seeds: tuple[int, ...] = ()
    """Repeat every run with the classes shuffled by each of these seeds."""
    jobs: int = option(1, check=check_counts)
    """Do this many runs at a time. They share the CPU's threads, and take the GPUs in turn."""
    slurm: tuple[str, ...] | None = None
    """Submit the runs to Slurm, with these options of sbatch, as in partition=gpu gres=gpu:1."""
    wait: bool = True
    """With --slurm, wait for the runs and report them. False returns once they are submitted."""


UNGROUPED = GENERAL | CommandOptions.specs()


@dataclass(frozen=True)
class Entry:
    """A method, with the flags that it does not share with the others."""

    method: Method
    named: str
    """How a command names the method."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    words: Sequence[str] = ()
    """The words that follow the method's name in its folder's name and its banner."""
    inherited: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `RunConfig` that no flag sets, and that a stored file hands on."""

    def overridden(self, flags: Mapping[str, Any]) -> "Entry":
        """A copy in which `flags` replace its own values and grids for the same options."""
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
    """The flags that the methods share, with "seeds" and "class_order_seeds"."""


def read_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The methods and the flags of a command line."""
    methods, flags, rest = [], {}, deque(words)
    while rest:
        if not (word := rest.popleft()).startswith("--"):
            methods.append(word)
            continue
        name, has_value, value = word[2:].partition("=")
        flag, values = name.replace("-", "_"), [value] if has_value else []
        if flag.removeprefix("no_") in SWITCHES and not has_value:
            flags[flag.removeprefix("no_")] = flag in SWITCHES
            continue
        if "." not in flag and flag not in UNGROUPED:
            known = [*map(as_typed, UNGROUPED)]
            raise ValueError(f"Unknown option --{name}.{nearest(as_typed(flag), known)}")
        while rest and _is_value(rest[0], flag, values):
            values.append(rest.popleft())
        flags[flag] = typed_value(flag, values)
    return methods, flags


def typed_value(flag: str, words: Sequence[str]) -> Any:
    """The type of most dotted flags depends on the method, so their words are parsed later."""
    if flag in UNGROUPED:
        return checked(flag, Words(words), UNGROUPED[flag].type)
    is_switch = flag.endswith(".enabled") and not flag.startswith(GRID)
    return checked(flag, Words(words), bool) if is_switch else Words(words)


def read_keywords(options: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """The flags in nested dictionaries. Outside a group, None leaves a known option unset."""
    flags: dict[str, Any] = {}
    for name, value in options.items():
        flag = group + name.replace("-", "_")
        is_known = option_of(flag) in (*UNGROUPED, *_GROUPS)
        if isinstance(value, Mapping) and (value or is_known):
            flags |= read_keywords(value, f"{flag}.")
        elif value is not None or "." in flag or not is_known:
            flags[f"{flag}.enabled" if option_of(flag) in PLUGINS else flag] = value
    return flags


def read_toml(path: Path) -> Request:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
        for one, several in (("method", "methods"), ("seed", "seeds")):
            if one in table and several in table:
                raise ValueError(f"Give {one} or {several}, and not both")
            if one in table:
                table[several] = [table.pop(one)]
        if not isinstance(methods := table.pop("methods", []), list):
            raise ValueError(f"methods must be a list, or [[methods]] tables, got {methods!r}")
        flags = _toml_flags(table, "method", "methods", "seeds", "class_order_seeds", *WHERE_TO_RUN)
        return Request([_toml_entry(method) for method in methods], flags)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_entry(given: Named) -> Entry:
    named, own = given if isinstance(given, tuple) else (given, {})
    named, words = _split_entry(named) if isinstance(named, str) else (named, [])
    method, own, (strays, flags) = find_method(named), read_keywords(own), read_words(words)
    if strays:
        raise ValueError(f"{strays[0]!r} follows {method.name}, but is the value of no option")
    if not isinstance(named, str):
        named = method.name if method.is_ours else f"{method.file or 'FILE.py'}:{method.name}"
    return Entry(method, named, flags | own, _naming_words(words) + _words_of(own))


def option_of(flag: str) -> str:
    return flag.removeprefix(GRID)


def overriding(upper: Mapping[str, Any], lower: Mapping[str, Any]) -> dict[str, Any]:
    """A value overrides a grid of the same option, and a grid a value."""
    given = {option_of(flag) for flag in upper}
    return {k: v for k, v in lower.items() if option_of(k) not in given} | dict(upper)


def has_grid(flags: Iterable[str]) -> bool:
    return any(flag.startswith(GRID) for flag in flags)


def _is_value(word: str, flag: str, earlier: Sequence[str]) -> bool:
    """A method's name ends the values of a dotted flag, whose number is not known yet."""
    if word.startswith("--"):
        return False
    if flag in UNGROUPED and flag not in _ONE_OR_SEVERAL:
        return not earlier or takes_list(UNGROUPED[flag].type)
    return not earlier or not names_a_method(_split_entry(word)[0])


def _split_entry(entry: str) -> tuple[str, list[str]]:
    """A method and its own words. A path in the method may hold spaces and backslashes."""
    method, *own = entry.strip().split(" --", 1)
    return method.strip(), split_words(f"--{own[0]}") if own else []


def _naming_words(words: Sequence[str]) -> list[str]:
    kept, left_out = [], False
    for word in words:
        left_out = word.startswith(_NOT_IN_NAMES) if word.startswith("--") else left_out
        if not left_out:
            kept.append(word)
    return kept


def _words_of(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for flag, value in flags.items():
        if not as_typed(flag).startswith(_NOT_IN_NAMES):
            words += [
                as_typed(flag),
                *map(str, value if isinstance(value, list | tuple) else [value]),
            ]
    return words


def _toml_entry(method: Any) -> Entry:
    if isinstance(method, str):
        return read_entry(method)
    if not (isinstance(method, dict) and isinstance(method.get("name"), str)):
        raise ValueError(f'A method must be a name, or a table with name = "...", got {method!r}')
    return read_entry((method.pop("name"), _toml_flags(method)))


def _toml_flags(table: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """The keys within a group depend on the method, and are checked with it."""
    flags, known = read_keywords(table), [*GENERAL, *_GROUPS, *others]
    for flag in flags:
        if "." not in (name := option_of(flag)) and name not in known:
            raise ValueError(f"Unknown key {flag!r}.{nearest(name, known)}")
        if name in _GROUPS:
            raise ValueError(f"{flag} must be a table, as in [{flag}]")
    return flags
