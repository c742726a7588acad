"""Choose the device, and the number format of the frozen weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import get_args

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
    """With "auto", bf16 only where it has instructions of its own: emulation is slower."""
    check_choice("precision", precision, get_args(Precision))
    return _DTYPES[("bf16" if _has_bf16(device) else "fp32") if precision == "auto" else precision]


def precision_of(dtype: torch.dtype) -> Precision:
    return next(name for name, own in _DTYPES.items() if own == dtype)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without making the host wait for CUDA, which takes a tensor in pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return (tensor if tensor.is_pinned() else tensor.pin_memory()).to(device, non_blocking=True)
    return tensor.to(device)


def float64_device(device: torch.device) -> torch.device:
    """Where float64 is computed for a model on `device`."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Within it, "cuda" without a number means `device`, as do new streams and CUDA graphs."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
