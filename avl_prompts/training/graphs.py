"""Record a function of tensors as a CUDA graph, once a trial has shown that it can be replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = (_aten._to_copy.default, _aten.copy_.default)


class CUDAGraphs:
    """Records on a stream of its own, where torch wants the runs before the recording too."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self._stream.wait_stream(usual := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """Do what `run` does once, and return a function that does it again."""
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            run()
        graph.replay()
        return graph.replay


class Replayed:
    """Stands for `function`. The first call is plain, the second is watched, the third recorded.

    Later calls copy their inputs to the recorded ones, which must have the same shapes.
    """

    # Without a `__dict__`, snapshots do not copy its tensors.
    __slots__ = (
        "_calls",
        "_function",
        "_graphs",
        "_inputs",
        "_outputs",
        "_replay",
        "kept",
        "obstacle",
    )

    def __init__(self, function: Callable[..., Any], graphs: CUDAGraphs) -> None:
        self._function, self._graphs, self._calls = function, graphs, 0
        self.obstacle: str | None = None
        """What the watched call did that a recording cannot repeat."""
        self.kept: list[Tensor] = []
        """Tensors that the recording may read, and that must stay even if they are replaced."""

    @property
    def is_recorded(self) -> bool:
        return self._calls > 2

    def __call__(self, *inputs: Tensor) -> Any:
        if self.obstacle:
            return self._function(*inputs)
        self._calls += 1
        if self._calls == 1:
            with self._graphs.warming_up():
                return self._function(*inputs)
        if self._calls == 2:
            watch, uncompiled = _Watch(inputs[0].device), torch.compiler.set_stance("force_eager")
            with uncompiled, self._graphs.warming_up(), watch:
                outputs = self._function(*inputs)
            self.obstacle = watch.obstacle
            return outputs
        if self._calls == 3:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._replay = self._graphs.record(self._run)
        else:
            for recorded, tensor in zip(self._inputs, inputs, strict=True):
                recorded.copy_(tensor)
            self._replay()
        return tree_map_only(Tensor, torch.clone, self._outputs)  # The next call overwrites them.

    def _run(self) -> None:
        self._outputs = self._function(*self._inputs)


class _Watch(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        here = [tensor.device == self.device for tensor in tensors]
        waits = not _WAITS.isdisjoint(func.tags)
        if func is _aten.index.Tensor:  # Only a mask makes the shape depend on values.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.obstacle = f"it reads a value back from the device, in {func}"
        elif func in _COPIES and not all(here):
            self.obstacle = "it copies a tensor to or from the host"
        elif func is _aten.lift_fresh.default and (result.ndim or result.is_cuda):
            self.obstacle = "it makes a tensor from Python's numbers"
        elif tensors and not any(here) and (func._schema.is_mutable or _draws(func)):
            self.obstacle = f"it computes on the host, in {func}"
        return result


def _draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags
