"""What the devices are, and which is the current one. The names are those of `torch.cuda`."""

from types import SimpleNamespace

import torch

COUNT = 2
# bf16 has instructions from major 8 on. torch's own `is_bf16_supported` reads this.
PROPERTIES = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=16 * 2**30)


def is_available():
    return True


def device_count():
    return COUNT


def current_device():
    """torch's device guard holds it, because `tensor.to("cuda")` looks there."""
    return torch._C._accelerator_getDeviceIndex()


def set_device(device):
    torch._C._accelerator_setDeviceIndex(index_of(device))


def get_device_properties(device=None):
    index_of(device)
    return PROPERTIES


def exchange_device(index):
    """What `with torch.cuda.device(...)` calls on its way in and out."""
    if index < 0:
        return -1
    before = current_device()
    set_device(index)
    return before


def index_of(device):
    index = torch.cuda._get_device_index(device, optional=True)
    if index not in range(COUNT):
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return index


def with_index(device):
    return torch.device("cuda", index_of(device)) if device.type == "cuda" else device
