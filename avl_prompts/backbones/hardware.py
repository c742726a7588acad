"""Choose the device, and the number format of the frozen weights."""

from typing import get_args

import psutil
import torch

from avl_prompts import distributed
from avl_prompts.checks import check_choice
from avl_prompts.config.training import Precision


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
        raise ValueError(f"Unknown device {device!r}: use 'auto', 'cpu' or 'cuda[:N]'") from error
    check_choice("the device type", resolved.type, ("cpu", "cuda"))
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
    bf16 = _has_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def precision_of(dtype: torch.dtype) -> Precision:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without making the host wait for CUDA, which takes a tensor in pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
