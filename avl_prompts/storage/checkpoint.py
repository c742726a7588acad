"""A checkpoint folder: `checkpoint.json`, and the tensor file that it names.

Tensor files are named by their content, and the JSON is replaced last. So the folder holds one
whole checkpoint at every moment of a save.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from avl_prompts.storage.files import REPLACEMENT, check_not_the_users, is_ours, write_atomically
from avl_prompts.storage.upgrades import upgraded_checkpoint
from avl_prompts.text import printable

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
_TENSOR_FILES = "tensors-" + 16 * "[0-9a-f]" + ".safetensors"


def write_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """The caller holds the folder, with `sole_writer`."""
    tensors: dict[str, Tensor] = {}
    packed = pack(state, tensors)
    content = safetensors.torch.save(tensors)
    digest = _sha256(content)
    name = f"tensors-{digest[:16]}.safetensors"
    manifest = {
        "format_version": FORMAT_VERSION,
        "tensors": {"file": name, "sha256": digest},
        "state_sha256": _state_digest(packed),
        "state": packed,
    }
    check_not_the_users(folder / MANIFEST)
    is_new = not (folder / name).exists()
    write_atomically(folder / name, content)
    try:
        write_atomically(folder / MANIFEST, json.dumps(manifest, allow_nan=False).encode())
    except OSError:
        if is_new:
            (folder / name).unlink()
        raise
    for file in [*folder.glob(_TENSOR_FILES), *folder.glob(f".{_TENSOR_FILES}.partial")]:
        if file.name != name:
            file.unlink()


def read_checkpoint(folder: str | Path) -> dict[str, Any]:
    """The state in a checkpoint folder, or in that of the run in `folder`."""
    folder = Path(folder).expanduser()
    found = [path for path in (folder, folder / "checkpoint") if (path / MANIFEST).exists()]
    if not found:
        raise FileNotFoundError(f"{folder} holds no checkpoint. {_advice(folder)}")
    path = min(found, key=lambda path: not is_ours(path / MANIFEST)) / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION:
            file, digest = (
                path.with_name(manifest["tensors"]["file"]),
                manifest["tensors"]["sha256"],
            )
            if _state_digest(manifest["state"]) != manifest["state_sha256"]:
                raise ValueError("its checksum differs")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error})") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format {version}, and this avl-prompts reads up to format "
            f"{FORMAT_VERSION}. Install a newer one."
        )
    content = file.read_bytes()
    if _sha256(content) != digest:
        raise ValueError(f"{file} is truncated or damaged (its checksum differs)")
    return upgraded_checkpoint(unpack(manifest["state"], safetensors.torch.load(content)), version)


def read_trained(folder: str | Path) -> dict[str, Any]:
    """Like `read_checkpoint`, but the folder of a run stands for its model only once it is done."""
    folder = Path(folder).expanduser()
    state = read_checkpoint(folder)
    if is_ours(folder / "run.json") and not (folder / "results.json").exists():
        raise ValueError(
            f"The run in {folder} has not finished, so its model may not know all the classes. "
            f"Finish it with --resume, or name {folder / 'checkpoint'} to use the model as it is."
        )
    return state


def checkpoint_files(folder: Path) -> list[Path]:
    """The checkpoint's files, in the order in which they are written."""
    return [*folder.glob(_TENSOR_FILES), *folder.glob(MANIFEST)]


def _advice(folder: Path) -> str:
    """Say what to name instead of a folder without a checkpoint, such as a comparison's."""
    if not folder.is_dir():
        return "It is not a folder." if folder.exists() else "It does not exist."
    found = (path for depth in range(4) for path in folder.glob("*/" * depth + "run.json"))
    runs = sorted(
        path.parent for path in found if path.parent.name != REPLACEMENT and is_ours(path)
    )
    if saved := [printable(str(run)) for run in runs if (run / "checkpoint" / MANIFEST).exists()]:
        return "\n  ".join(["Name one of the runs in it:", *saved])
    if runs:
        return "A run saves its first one when its first task ends."
    return "Name a folder that run, teach or strategy.save wrote."


def _state_digest(packed: Any) -> str:
    return _sha256(json.dumps(packed, sort_keys=True).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
