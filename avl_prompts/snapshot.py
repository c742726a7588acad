"""Record the state of objects, to restore it in place later."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data_loader import MultiDatasetDataLoader
from avalanche.logging import BaseLogger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from avl_prompts.backbones.frozen import Frozen

_MOST_REPLAYED = 64
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_ENTERED = (nn.Module, Optimizer, LRScheduler, SimpleNamespace, torch.amp.GradScaler)
_LEFT_ALONE = (
    *(Frozen, BaseLogger, type),
    *(Dataset, AvalancheDataset, DataLoader, MultiDatasetDataLoader),
    *(CLExperience, CLStream, CLScenario),
)


class Snapshot:
    """The state of `roots`, of all that they hold, and of the global random generators.

    It follows containers, tensors, modules, optimizers and dataclasses, and the objects of the
    roots' own packages and of Avalanche. It does not enter data, frozen weights, loggers or
    another library's objects, whose files and threads cannot be taken back. It leaves the large
    tensors of a `Journal` to that journal.

    Unlike a `state_dict`, it covers what a user's model or plugin does not declare, such as a
    parameter that a task has added.
    """

    def __init__(
        self, roots: Iterable[Any], device: torch.device, skip: Iterable[Any] = ()
    ) -> None:
        pending = list(roots)
        self._packages = {"avalanche", "avl_prompts", *map(_package, pending)}
        self._undo: list[Callable[[], Any]] = _remember_generators()
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        self._tensors: dict[int, Tensor] = {}
        self._journals: list[Journal] = []
        seen = {id(value) for value in skip}
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                pending.extend(self._remember(value))
        for journal in self._journals:
            self._undo.insert(0, journal.mark())  # First, since its replay changes other tensors.
            for tensor in journal.tensors():
                self._tensors.pop(id(tensor), None)
        self._undo.extend(map(_remember_tensor, self._tensors.values()))

    def restore(self) -> None:
        """Every object keeps its identity, so references to it stay valid."""
        for undo in self._undo:
            undo()

    def _remember(self, value: Any) -> Iterable[Any]:
        """Returns what `value` holds."""
        if isinstance(value, dict):
            self._undo.append(partial(_refill, value, value.update, dict(value)))
            return value.values()
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value
        elif isinstance(value, Journal):
            self._journals.append(value)
        elif isinstance(value, set):
            self._undo.append(partial(_refill, value, value.update, set(value)))
        elif isinstance(value, list | deque):
            self._undo.append(partial(_refill, value, value.extend, list(value)))
            return value
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(
                partial(setattr, value.bit_generator, "state", value.bit_generator.state)
            )
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif self._enters(value):
            return [vars(value)]
        return ()

    def _enters(self, value: Any) -> bool:
        known = isinstance(value, _ENTERED) or is_dataclass(value)
        known = known or _package(value) in self._packages
        return known and hasattr(value, "__dict__") and not isinstance(value, _LEFT_ALONE)


class Journal:
    """Lets snapshots restore a module's large buffers without each making a copy of them.

    It keeps one copy of the module's `state_dict`, and the calls that have changed the module
    since. To restore, it loads the copy and repeats the calls. It takes a new copy once that would
    be slow, or if anything else has changed those buffers.

    Args:
        *names: The names of the large buffers.
    """

    def __init__(self, *names: str) -> None:
        self._names = names
        self._module: nn.Module | None = None
        self.release()

    def follow(self, module: nn.Module | None) -> None:
        """Take charge of a module. With None, snapshots copy its buffers like any others."""
        if module is not self._module:
            self._module = module
            self.release()

    def release(self) -> None:
        """Free the copy. Snapshots that were taken with it stay valid."""
        self._start: dict[str, Any] = {}
        self._calls: list[Callable[[], Any]] = []
        self._versions: list[tuple[int, int]] | None = None

    def tensors(self) -> list[Tensor]:
        return [] if self._module is None else list(map(self._module.get_buffer, self._names))

    def apply(self, change: Callable[..., Any], *arguments: Tensor) -> None:
        """Call `change`, which must be deterministic, and record the call."""
        if self._versions != self._current_versions() or len(self._calls) >= _MOST_REPLAYED:
            self.release()
        change(*arguments)
        if self._start:
            self._calls.append(partial(change, *arguments))
            self._versions = self._current_versions()

    def mark(self) -> Callable[[], None]:
        """A function that restores the module to its present state."""
        if (module := self._module) is None:
            return lambda: None
        if self._versions != (versions := self._current_versions()):
            self.release()
            self._start, self._versions = copy.deepcopy(module.state_dict()), versions
        start, calls = self._start, list(self._calls)

        def restore() -> None:
            if self._current_versions() != versions:
                self.release()
                module.load_state_dict(start)
                for call in calls:
                    call()

        return restore

    def _current_versions(self) -> list[tuple[int, int]]:
        return [(id(tensor), tensor._version) for tensor in self.tensors()]


@contextmanager
def preserving_random_state() -> Iterator[None]:
    """Restore the generators that transforms use on exit: Python's, NumPy's and torch's CPU one."""
    undos = _remember_generators()
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _remember_generators() -> list[Callable[[], Any]]:
    return [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _refill(container: Any, fill: Callable[[Any], None], content: Any) -> None:
    container.clear()
    fill(content)


def _remember_tensor(tensor: Tensor) -> Callable[[], None]:
    saved = tensor.data, tensor.data.clone(), tensor.requires_grad
    return partial(_restore_tensor, tensor, *saved, tensor.grad if tensor.is_leaf else None)


def _restore_tensor(
    tensor: Tensor, data: Tensor, content: Tensor, requires_grad: bool, grad: Tensor | None
) -> None:
    """Writes through `.data`, so that a pending backward pass can still run."""
    if data.layout == torch.strided and not torch.equal(data, content):
        data.copy_(content)
    if tensor.is_leaf and not tensor.is_inference():
        tensor.data = data
        tensor.requires_grad_(requires_grad).grad = grad
