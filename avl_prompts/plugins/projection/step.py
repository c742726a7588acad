"""Take the protected part out of prompts' gradients and moves, with few kernels per step."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avl_prompts.backbones.hardware import as_float64
from avl_prompts.models.protocol import Prompt


class Protected(NamedTuple):
    """A prompt, its float64 value when the stage began, and its space's `Subspace.basis`."""

    prompt: Prompt
    start: Tensor
    basis: Tensor


class StepProjector:
    """Projects those of the prompts that have a gradient."""

    def __init__(self, protected: Sequence[Protected]) -> None:
        self._protected = protected
        self._active: list[bool] = []
        self._batches: list[_Batch] = []

    def project_gradients(self) -> None:
        active = [member.prompt.parameter.grad is not None for member in self._protected]
        if active != self._active:
            alike = defaultdict(list)
            for member in compress(self._protected, active):
                alike[member.prompt.kind, member.start.shape].append(member)
            self._active, self._batches = active, [_Batch(group) for group in alike.values()]
        for batch in self._batches:
            batch.project_gradients()

    def project_moves(self) -> None:
        for batch in self._batches:
            batch.project_moves()


class _Batch:
    """Prompts of one kind and shape, projected as one batch."""

    def __init__(self, group: Sequence[Protected]) -> None:
        self.prompt = group[0].prompt
        self.parameters = [member.prompt.parameter for member in group]
        self.starts = torch.stack([member.start for member in group])
        rank = max(member.basis.shape[-1] for member in group)
        self.bases = torch.stack([F.pad(m.basis, (0, rank - m.basis.shape[-1])) for m in group])

    @torch.no_grad()
    def project_gradients(self) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        self._subtract(gradients, as_float64(torch.stack(gradients)))

    @torch.no_grad()
    def project_moves(self) -> None:
        # Earlier steps are already orthogonal, so projecting the whole move since the start
        # projects this step, and rounding cannot build up in the subspace.
        self._subtract(self.parameters, as_float64(torch.stack(self.parameters)) - self.starts)

    def _subtract(self, tensors: list[Tensor], changes: Tensor) -> None:
        # As (prompts, pool, heads, rows, width), in which tokens have one pool and one head.
        shape = changes.shape[-3:] if self.prompt.is_prefix else (1, -1, changes.shape[-1])
        rows, bases = (
            changes.view(len(changes), -1 if self.prompt.is_prefix else 1, *shape),
            self.bases[:, None],
        )
        if self.prompt.kind == "prefix_values":  # Their space runs along the prefix's length.
            parts = (bases @ (bases.mT @ rows)).view_as(changes)
        else:
            parts = (rows @ bases @ bases.mT).view_as(changes)
        torch._foreach_sub_(tensors, parts.to(tensors[0].dtype).to(tensors[0].device).unbind())
