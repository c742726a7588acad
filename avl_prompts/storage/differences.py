"""Say how two sets of settings differ."""

import json
from collections.abc import Collection, Mapping
from typing import Any


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """As JSON would give them back, with nested groups under dotted names."""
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
