"""Put the simulated devices in the place of CUDA. There is no way back."""

import sys
import warnings
from functools import partial

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from simulated_cuda import devices, generators, kernels, moving, waits
from simulated_cuda.driver import detach_driver
from simulated_cuda.tensor import SimulatedTensor, run

# torch's other factories, and its copies to a device, are made of `empty` and `empty_strided`.
_FACTORIES = ("empty", "empty_strided", "arange", "eye", "linspace", "logspace", "randperm")
_TORCH_CUDA = {
    devices: "is_available device_count current_device set_device get_device_properties",
    generators: "get_rng_state set_rng_state manual_seed manual_seed_all",
    waits: "get_sync_debug_mode set_sync_debug_mode",
}
_aten = torch.library.Library("aten", "IMPL")


def why_impossible():
    """None if this torch can be given the devices."""
    if sys.platform != "linux" or torch.version.cuda is None:
        return "the simulated GPU needs a CUDA build of torch on Linux"
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        return "the simulated GPU needs a newer torch"
    return None


def install():
    if reason := why_impossible():
        raise RuntimeError(reason)
    if torch.cuda.is_available():
        raise RuntimeError("Hide the real GPUs from the simulated ones: set CUDA_VISIBLE_DEVICES=")
    detach_driver()
    _replace_torch_cuda()
    _register_kernels()
    torch.Tensor.data = moving.data
    torch._has_compatible_shallow_copy_type = lambda old, new: old.is_meta == new.is_meta
    # Optimizers and clipping take their GPU paths only for the classes that they know.
    optimizer._foreach_supported_types.append(SimulatedTensor)
    _foreach_utils._foreach_supported_types.append(SimulatedTensor)


def _replace_torch_cuda():
    for module, names in _TORCH_CUDA.items():
        for name in names.split():
            setattr(torch.cuda, name, getattr(module, name))
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = devices.exchange_device
    torch.cuda.synchronize = torch.cuda.reset_peak_memory_stats = lambda device=None: None
    torch.cuda.max_memory_allocated = lambda device=None: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.is_available = lambda: False  # Or data loaders would pin memory.
    torch.Tensor.pin_memory = lambda self: self.clone()


def _register_kernels():
    with warnings.catch_warnings(action="ignore"):  # torch warns that CUDA's own are replaced.
        _aten.impl("scaled_dot_product_attention", kernels.attention, "AutogradCUDA")
        for name in _FACTORIES:
            packet = getattr(torch.ops.aten, name)
            for func in (getattr(packet, overload) for overload in packet.overloads()):
                if any(argument.name == "device" for argument in func._schema.arguments):
                    _aten.impl(func, partial(_make, func), "CUDA")


def _make(func, *args, **kwargs):
    return run(func, args, kwargs)
