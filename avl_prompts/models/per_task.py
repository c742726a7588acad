"""One copy of a module for each task."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


class PerTask(nn.Module):
    """Holds one module for each task, of which only the latest trains. Iterate over it for all.

    Loading a state dict restores its number of tasks.

    Args:
        first: The first task's module. Each later task gets a copy of it.
    """

    def __init__(self, first: nn.Module) -> None:
        super().__init__()
        self.tasks = nn.ModuleList([first])
        self.begun = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def begin_task(self) -> Any:
        """Freeze the earlier tasks' modules, and return the new task's for you to initialise."""
        if self.begun:
            self.requires_grad_(False).zero_grad()
            self.tasks.append(copy.deepcopy(self.tasks[0]))
        self.begun += 1
        return self.tasks[-1].requires_grad_(True)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.begun)

    def set_extra_state(self, state: Tensor) -> None:
        self.begun = int(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        count = max(int(state.get(f"{prefix}_extra_state", self.begun)), 1)
        del self.tasks[count:]
        self.tasks.extend([copy.deepcopy(self.tasks[0]) for _ in range(count - len(self.tasks))])
        super()._load_from_state_dict(state, prefix, *others)
