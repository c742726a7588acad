"""A stand-in for CUDA's graphs on a CPU, which shows whether a step can be replayed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class RecordedOperations:
    """As in a CUDA graph, a replay runs no Python, and reads and writes the recorded memory."""

    warming_up = nullcontext

    def __init__(self) -> None:
        self.recordings = self.replays = 0

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        with _Tape() as tape:
            run()
        self.recordings += 1

        def replay() -> None:
            self.replays += 1
            for func, args, kwargs, outputs in tape.calls:
                for kept, new in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

        return replay


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (
            func.namespace == "aten"
            and not func.is_view
            and torch.Tag.inplace_view not in func.tags
        ):
            call = func, args, kwargs or {}, tree_leaves(result)
            self.calls.append(tree_map_only(Tensor, _same_memory, call))
        return result


def _same_memory(tensor: Tensor) -> Tensor:
    """A tensor that autograd knows nothing of, and whose shape stays as it is now."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)
