"""Split a command line into methods and their flags. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from avl_prompts.config.registry import names_a_method
from avl_prompts.experiments.flags import Words
from avl_prompts.experiments.settings import Settings
from avl_prompts.text import split_words


@dataclass(frozen=True, kw_only=True)
class TypedSettings(Settings):
    """The settings as typed. No flag is required, since a file may give it."""

    data: str = ""
    out: Path = Path()


@dataclass(frozen=True, kw_only=True)
class _EntrySettings(TypedSettings):
    seed: int = 0


def split_dotted(words: Sequence[str], start: str = "--") -> tuple[list[str], dict[str, Words]]:
    """Take out flags such as `--prompts.layers 0 1`, which only a method can give a type."""
    others: list[str] = []
    dotted: dict[str, list[str]] = {}
    values = None
    for word in words:
        name, has_value, value = word.partition("=")
        if name.startswith(start) and "." in name:
            values = dotted[name[2:].replace("-", "_")] = [value] if has_value else []
        elif values is None or word.startswith(("--", "-h")) or (values and is_entry(word)):
            values = None
            others.append(word)
        else:
            values.append(word)
    return others, {flag: Words(values) for flag, values in dotted.items()}


def typed_flags(parsed: Any, words: Sequence[str]) -> dict[str, Any]:
    """The fields of `parsed` that `words` name, even where they give the default."""
    names = [word[2:].partition("=")[0] for word in words if word.startswith("--")]
    flags = [name.replace("-", "_").removeprefix("no_") for name in names]
    return {flag: getattr(parsed, flag) for flag in flags if flag in vars(parsed)}


def is_entry(word: str) -> bool:
    return names_a_method(split_entry(word)[0])


def split_entry(entry: str) -> tuple[str, list[str]]:
    """A method and its own words. A path in the method may hold spaces and backslashes."""
    method, *own = entry.strip().split(" --", 1)
    return method.strip(), split_words(f"--{own[0]}") if own else []


def entry_flags(method: str, words: Sequence[str]) -> dict[str, Any]:
    """The flags in an entry's own words."""
    general, dotted = split_dotted(words)
    if not general:
        return dict(dotted)
    return typed_flags(tyro.cli(_EntrySettings, prog=method, args=general), general) | dotted
