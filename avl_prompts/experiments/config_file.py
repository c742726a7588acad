"""Read a TOML file of methods and options. Imports no torch."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avl_prompts.config.options import nearest
from avl_prompts.experiments.flags import GENERAL, GROUPS
from avl_prompts.experiments.request import Entry, Request, dotted, option_of, read_entry
from avl_prompts.text import read_text

_OPTIONS = [*GENERAL, *GROUPS]
_KEYS = [*_OPTIONS, "method", "methods", "seeds", "class_order_seeds"]


def read_toml(path: Path) -> Request:
    text = read_text(path)
    try:
        return _request(tomllib.loads(text))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _request(table: dict[str, Any]) -> Request:
    for one, several in (("method", "methods"), ("seed", "seeds")):
        if one in table and several in table:
            raise ValueError(f"Give {one} or {several}, and not both")
        if one in table:
            table[several] = [table.pop(one)]
    methods = table.pop("methods", [])
    if not isinstance(methods, list):
        raise ValueError(f"methods must be a list, or [[methods]] tables, got {methods!r}")
    flags = _flags(table, _KEYS)
    return Request([_entry(method) for method in methods], flags)


def _entry(method: Any) -> Entry:
    if isinstance(method, str):
        return read_entry(method)
    if not (isinstance(method, dict) and isinstance(method.get("name"), str)):
        raise ValueError(f'A method must be a name, or a table with name = "...", got {method!r}')
    return read_entry((method.pop("name"), _flags(method, _OPTIONS)))


def _flags(table: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The keys within a group depend on the method, and are checked with it."""
    flags = dotted(table)
    for flag in flags:
        if "." not in (option := option_of(flag)) and option not in known:
            raise ValueError(f"Unknown key {flag!r}.{nearest(option, known)}")
        if option in _OPTIONS and option not in GENERAL:
            raise ValueError(f"{flag} must be a table, as in [{flag}]")
    return flags
