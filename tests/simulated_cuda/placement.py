"""CUDA's rules on the devices of an operation's operands."""

from simulated_cuda.waits import INDEXING

_TAKE_NO_HOST_SCALAR = {"cat", "stack"}


def check_devices(func, args, operands):
    """For tensors on several devices. Returns the GPU that runs `func`, if CUDA allows it."""
    name = func.overloadpacket.__name__
    if name == "copy_":
        return args[0].device
    if name in INDEXING:  # Indices may be on the host, but not what they index.
        on_host = [index for index in args[1] if index is not None and index.is_cpu]
        bound = [args[0], *(t for t in operands if t.ndim and not any(t is i for i in on_host))]
    elif name in _TAKE_NO_HOST_SCALAR:
        bound = operands
    else:  # A scalar may be on the host, unless it is written to.
        bound = [t for t in operands if t.ndim or (t is args[0] and func._schema.is_mutable)]
    devices = {t.device for t in bound} | {t.device for t in operands if t.is_cuda}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {found} in {func}"
        )
    return devices.pop()
