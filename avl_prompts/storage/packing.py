"""Split nested state into strict JSON and a flat table of tensors, and join it again."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor


def pack(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Tensors go into `tensors` under their paths. Tuples and ranges come back as lists."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"$tensor": path}
    if isinstance(value, Mapping):
        items = [
            (key, pack(item, tensors, _below(path, key, tensors))) for key, item in value.items()
        ]
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return dict(items)
        return {"$items": [[pack(key, tensors), item] for key, item in items]}
    if isinstance(value, list | tuple | range):
        return [pack(item, tensors, _below(path, i, tensors)) for i, item in enumerate(value)]
    if isinstance(value, set):
        return {"$set": pack(sorted(value), tensors, path)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Integral):  # NumPy's, as labels often are.
        return int(value)
    raise TypeError(
        f"Cannot save {path or 'the state'}, a {type(value).__name__}. State may hold tensors, "
        "numbers, strings, None, lists, sets and dictionaries."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$float": text}:
            return float(text)
        case {"$set": members}:
            return set(map(_key, members))
        case {"$items": items}:
            return {_key(key): unpack(item, tensors) for key, item in items}
        case dict():
            return {key: unpack(item, tensors) for key, item in value.items()}
        case list():
            return [unpack(item, tensors) for item in value]
    return value


def _below(path: str, key: Any, tensors: Mapping[str, Tensor]) -> str:
    name = f"{path}/{key}" if path else str(key)
    return f"{name}#{len(tensors)}" if name in tensors else name  # As for the keys 1 and "1".


def _key(key: Any) -> Any:
    return tuple(map(_key, key)) if isinstance(key, list) else key
