"""Check an option's value against its type, and spell it as on a command line.

Imports no torch.
"""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from avl_prompts.config.options import as_typed

_ACCEPTED = {bool: bool, int: Integral, float: Real, str: (str, PathLike), Path: (str, PathLike)}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    NoneType: "'None'",
}


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def is_list(kind: Any) -> bool:
    return get_origin(kind) in (tuple, list, Sequence)


def checked(name: str, value: Any, kind: Any) -> Any:
    """As the command line would give it. TOML has no None, so the string "None" stands for it."""
    try:
        return _converted(value, kind)
    except TypeError:
        raise ValueError(f"{name} must be {_described(kind)}, got {value!r}") from None


def as_words(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in values]


def flag_words(flag: str, value: Any) -> list[str]:
    words = as_words(value)
    if len(words) == 1 and words[0].startswith("-"):  # It would be read as another flag.
        return [f"{as_typed(flag)}={words[0]}"]
    return [as_typed(flag), *words]


def _converted(value: Any, kind: Any) -> Any:
    kinds = alternatives(kind)
    if NoneType in kinds and (value is None or (isinstance(value, str) and value == "None")):
        return None
    if len(kinds) > 1:
        for one in kinds:
            with suppress(TypeError):
                return _converted(value, one)
    elif kind in _ACCEPTED:
        if isinstance(value, _ACCEPTED[kind]) and isinstance(value, bool) == (kind is bool):  # type: ignore[arg-type]
            return kind(value)
    elif get_origin(kind) is Literal:
        if value in get_args(kind):
            return value
    elif is_list(kind):
        if isinstance(value, Sequence) and not isinstance(value, str):
            items = [item for item in get_args(kind) if item is not ...]
            converted = [_converted(v, items[i % len(items)]) for i, v in enumerate(value)]
            return converted if get_origin(kind) is list else tuple(converted)
    elif kind is not NoneType:  # A user's option may have any other type.
        return value
    raise TypeError


def _described(kind: Any) -> str:
    if len(kinds := alternatives(kind)) > 1:
        return " or ".join(map(_described, kinds))
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(repr, get_args(kind)))}"
    if is_list(kind):
        return f"a list in which each is {_described(get_args(kind)[0])}"
    return _NAMES.get(kind, str(kind))
