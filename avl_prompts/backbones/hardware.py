"""Choose the device and the precision, and find how much memory is free."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import get_args

import psutil
import torch

from avl_prompts import distributed
from avl_prompts.checks import check_choice
from avl_prompts.config.training import Precision

_DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_WITHOUT_FLOAT64 = {"mps"}
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def resolve_device(device: str | torch.device) -> torch.device:
    """Check that `device` exists. "auto" is CUDA where there is one.

    Under torchrun, "cuda" is the device of the process's local rank.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and distributed.world_size() > 1:
        device = f"cuda:{distributed.local_rank()}"
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {device!r}: use auto, cpu, cuda[:N] or mps") from error
    check_choice("the device type", resolved.type, ("cpu", "cuda", "mps"))
    if resolved.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError("Device 'mps' was asked for, but torch finds no Apple GPU here")
    if resolved.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (resolved.index or 0) >= count:
            raise ValueError(
                f"Device '{resolved}' was asked for, but torch finds {count or 'no'} CUDA "
                "device(s) here"
            )
    return resolved


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The precision "auto" gives bf16 only on hardware that has it, as emulation is slower."""
    check_choice("precision", precision, get_args(Precision))
    return _DTYPES[("bf16" if _has_bf16(device) else "fp32") if precision == "auto" else precision]


def precision_of(dtype: torch.dtype) -> Precision:
    return next(name for name, own in _DTYPES.items() if own == dtype)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to `device`. For CUDA, pin it first so that the host does not wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return (tensor if tensor.is_pinned() else tensor.pin_memory()).to(device, non_blocking=True)
    return tensor.to(device)


def float64_device(device: torch.device) -> torch.device:
    """Return the device that computes in float64 for a model on `device`."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def using_device(device: torch.device) -> AbstractContextManager[object]:
    """A context in which plain "cuda", new streams and CUDA graphs all use `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def spare_memory(device: torch.device) -> int:
    """How many more bytes this process may take, under any scheduler, container or `ulimit`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().total, *_group_limits()]
    spare = [limit - (used.rss - getattr(used, "shared", 0)) for limit in limits]
    for kind, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, kind) and (limit := process.rlimit(getattr(psutil, kind))[0]) >= 0:
            spare.append(limit - getattr(used, field))
    return max(min(spare), 0)


def _group_limits() -> Iterator[int]:
    """Yield the memory limits of the process's Linux control group (v1 or v2) and its parents."""
    for line in _OWN_GROUPS.read_text("utf-8").splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        name, own = "memory.limit_in_bytes" if controller else "memory.max", Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                yield int((_GROUPS / controller / group / name).read_bytes())
