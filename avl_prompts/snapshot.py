"""Record the state of objects, to restore it in place later."""

import random
from collections import deque
from collections.abc import Callable, Iterable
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
    another library's objects, whose files and threads cannot be taken back.
    """

    def __init__(
        self, roots: Iterable[Any], device: torch.device, skip: Iterable[Any] = ()
    ) -> None:
        pending = list(roots)
        self._packages = {"avalanche", "avl_prompts", *map(_package, pending)}
        self._undo: list[Callable[[], Any]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        seen = {id(value) for value in skip}
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                pending.extend(self._remember(value))

    def restore(self) -> None:
        """Every object keeps its identity, so references to it stay good."""
        for undo in self._undo:
            undo()

    def _remember(self, value: Any) -> Iterable[Any]:
        """Returns what `value` holds."""
        if isinstance(value, dict):
            self._undo.append(partial(_refill, value, value.update, dict(value)))
            return value.values()
        if isinstance(value, Tensor):
            saved = value.data, value.data.clone(), value.requires_grad
            grad = value.grad if value.is_leaf else None
            self._undo.append(partial(_restore_tensor, value, *saved, grad))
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


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _refill(container: Any, fill: Callable[[Any], None], content: Any) -> None:
    container.clear()
    fill(content)


def _restore_tensor(
    tensor: Tensor, data: Tensor, content: Tensor, requires_grad: bool, grad: Tensor | None
) -> None:
    """Through `.data`, which a pending graph does not take for a change."""
    if data.layout == torch.strided and not torch.equal(data, content):
        data.copy_(content)
    if tensor.is_leaf and not tensor.is_inference():
        tensor.data = data
        tensor.requires_grad_(requires_grad).grad = grad
