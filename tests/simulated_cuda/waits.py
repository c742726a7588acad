"""Which operations make the host wait for a GPU, and what becomes of a wait."""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch

from simulated_cuda.callers import source_line

MESSAGE = "called a synchronizing CUDA operation"  # torch's own words.
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READ_A_STATUS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
_MODES = ("default", "warn", "error")
_mode = 0


def get_sync_debug_mode():
    return _mode


def set_sync_debug_mode(debug_mode):
    global _mode
    _mode = _MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def report(name):
    if _mode == 2:
        raise RuntimeError(f"{MESSAGE}: {name}")
    warnings.warn(f"{MESSAGE}: {name}", stacklevel=2)


def makes_host_wait(func, args, kwargs):
    """For an operation with an operand on a GPU."""
    name = func.overloadpacket.__name__
    if name == "copy_":
        non_blocking = args[2] if len(args) > 2 else False
        return _copy_waits(args[1], args[0].device, non_blocking)
    if name == "_to_copy":
        return _copy_waits(
            args[0], kwargs.get("device", args[0].device), kwargs.get("non_blocking")
        )
    if name in INDEXING:
        return _indexing_waits(*args[1:3])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _READ_A_STATUS or not _TAGS.isdisjoint(func.tags)


def _copy_waits(source, target, non_blocking):
    return source.device.type != target.type and source.numel() > 0 and not non_blocking


def _indexing_waits(indices, values=None):
    """A mask's rows must be counted, and indices or values on the host must be copied."""
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype == torch.bool]
    from_host = values is not None and values.is_cpu
    if from_host and len(masks) == len(indices) == 1 and masks[0].is_cuda:
        return False  # torch turns this into `masked_fill_`.
    return bool(masks) or from_host or any(index.is_cpu for index in indices)


@contextmanager
def count_waits():
    """Yields a Counter of host waits by source line. It works on a real GPU too."""
    waits, before = Counter(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def count(message, *details):
            if MESSAGE in str(message):
                waits[source_line()] += 1
            else:
                show(message, *details)

        warnings.filterwarnings("always", f".*{MESSAGE}")
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
