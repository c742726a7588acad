"""Check, parse, spell and compare the values of options."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from avl_prompts.config.options import as_typed

_ACCEPTED = {bool: bool, int: Integral, float: Real, str: (str, PathLike), Path: (str, PathLike)}
_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    NoneType: "'None'",
}


class Words(tuple[str, ...]):
    """A flag's value as it was typed."""


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def is_list(kind: Any) -> bool:
    return get_origin(kind) in (tuple, list, Sequence)


def takes_list(kind: Any) -> bool:
    return any(map(is_list, alternatives(kind)))


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value in that type. TOML has no None, so the string "None" stands for it."""
    try:
        return _converted(value, kind)
    except TypeError:
        if isinstance(value, Words):
            name, value = as_typed(name), " ".join(value)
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
    is_none = value is None or (isinstance(value, str | Words) and value in ("None", ("None",)))
    if is_none and NoneType in kinds:
        return None
    if len(kinds) > 1:
        for one in kinds:
            with suppress(TypeError):
                return _converted(value, one)
    elif isinstance(value, Words):
        return _parsed(value, kind)
    elif kind in _ACCEPTED:
        if isinstance(value, _ACCEPTED[kind]) and isinstance(value, bool) == (kind is bool):  # type: ignore[arg-type]
            return kind(value)
    elif get_origin(kind) is Literal:
        if value in get_args(kind):
            return value
    elif is_list(kind):
        if isinstance(value, Sequence) and not isinstance(value, str):
            return _items(value, kind)
    elif kind is not NoneType:  # A user's option may have any other type.
        return value
    raise TypeError


def _parsed(words: Words, kind: Any) -> Any:
    if is_list(kind):
        return _items([Words([word]) for word in words], kind)
    choices = get_args(kind) if get_origin(kind) is Literal else (True, False) * (kind is bool)
    if len(words) == 1 and kind is not NoneType:
        with suppress(KeyError, ValueError):
            if choices:
                return {str(choice): choice for choice in choices}[words[0]]
            return kind(words[0]) if kind in _ACCEPTED else words[0]
    raise TypeError


def _items(values: Sequence[Any], kind: Any) -> Any:
    kinds = get_args(kind)
    if get_origin(kind) is not tuple or ... in kinds:
        kinds = kinds[:1] * len(values)
    if len(kinds) != len(values):
        raise TypeError
    return (list if get_origin(kind) is list else tuple)(map(_converted, values, kinds))


def _described(kind: Any) -> str:
    if len(kinds := alternatives(kind)) > 1:
        return " or ".join(map(_described, kinds))
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(repr, get_args(kind)))}"
    if is_list(kind):
        return f"a list in which each is {_described(get_args(kind)[0])}"
    return _NAMES.get(kind, str(kind))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings in their JSON form, with nested groups under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = json.loads(json.dumps(value, default=str))
    return flat


def differences(
    saved: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()
) -> str:
    """Empty if they agree. Ignoring a group's name ignores all of it."""
    old, new = flatten(saved), flatten(now)
    return "; ".join(
        f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
        for name in {**old, **new}
        if old.get(name) != new.get(name) and not {name, name.partition(".")[0]} & {*ignored}
    )
