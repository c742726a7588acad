"""Keep torch's C++ side from calling a CUDA driver."""

import ctypes
from pathlib import Path

import torch

# The virtual table of `CUDAHooksInterface`, by ATen/detail/AcceleratorHooksInterface.h: two words
# of header, two destructors, `isBuilt`, `isAvailable`, `hasPrimaryContext`, and then the others.
_HEADER, _HAS_PRIMARY_CONTEXT, _WORDS = 2, 6, 96
_kept_alive = []


def detach_driver():
    torch.cuda._lazy_init = lambda: None
    torch._C._ensureCUDADeviceGuardSet()  # A guard that only remembers the current device.
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` builds on the host, and copies.
    torch.autograd.set_multithreading_enabled(False)
    _deny_primary_contexts()


def _deny_primary_contexts():
    """Autograd asks for them before each backward pass, and Python has no say in the answer."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, table_type = get_hooks(), ctypes.c_void_p * _WORDS
    header = _HEADER * ctypes.sizeof(ctypes.c_void_p)
    table = table_type.from_buffer_copy(table_type.from_address(hooks[0] - header))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: False)
    table[_HAS_PRIMARY_CONTEXT] = ctypes.cast(deny, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header
    _kept_alive.extend([table, deny])
