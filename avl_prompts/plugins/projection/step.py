"""Take the protected part out of prompts' gradients and moves, with few kernels per step."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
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
    """Projects those of the prompts that have a gradient. A `strength` selects VPT-NSP²'s form."""

    def __init__(self, protected: Sequence[Protected], strength: float | None = None) -> None:
        self._protected, self._strength = protected, strength
        self._active: list[bool] = []
        self._batches: list[_Batch] = []

    def before_step(self) -> None:
        active = [member.prompt.parameter.grad is not None for member in self._protected]
        if active != self._active:
            alike = defaultdict(list)
            for member in compress(self._protected, active):
                alike[member.prompt.kind, member.start.shape].append(member)
            kind = _Batch if self._strength is None else partial(_NullSpace, self._strength)
            self._active, self._batches = active, [kind(group) for group in alike.values()]
        for batch in self._batches:
            batch.before_step()

    def after_step(self) -> None:
        for batch in self._batches:
            batch.after_step()


class _Batch:
    """Prompts of one kind and shape, projected as one batch."""

    def __init__(self, group: Sequence[Protected]) -> None:
        self.prompt = group[0].prompt
        self.parameters = [member.prompt.parameter for member in group]
        self.shape = torch.atleast_2d(group[0].start).shape[-2:]
        if not (self.prompt.is_prefix or self.prompt.is_weighted):  # One product is quickest.
            self.shape = torch.Size([group[0].start.numel() // self.shape[1], self.shape[1]])
        self.starts = torch.stack([member.start for member in group])
        rank = max(member.basis.shape[-1] for member in group)
        self.bases = torch.stack([F.pad(m.basis, (0, rank - m.basis.shape[-1])) for m in group])

    @torch.no_grad()
    def before_step(self) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        self._subtract(gradients, as_float64(torch.stack(gradients)))

    @torch.no_grad()
    def after_step(self) -> None:
        # Earlier steps are already orthogonal, so projecting the whole move since the start
        # projects this step, and rounding cannot build up in the subspace.
        self._subtract(self.parameters, as_float64(torch.stack(self.parameters)) - self.starts)

    def _subtract(self, tensors: list[Tensor], changes: Tensor) -> None:
        # As (prompts, pool, heads, rows, width), in which tokens have one head.
        heads = changes.shape[-3] if self.prompt.is_prefix else 1
        rows = changes.view(len(changes), -1, heads, *self.shape)
        parts = self._removed(rows).view_as(changes)
        torch._foreach_sub_(tensors, parts.to(tensors[0].dtype).to(tensors[0].device).unbind())

    def _removed(self, rows: Tensor) -> Tensor:
        bases = self.bases[:, None]
        return bases @ (bases.mT @ rows) if self.prompt.is_weighted else rows @ bases @ bases.mT


class _NullSpace(_Batch):
    """Turns a step into `strength` times its scaled null-space part, plus the rest of itself.

    That part is divided by its projector's norm. This is no projection, so each step gets it once.
    """

    def __init__(self, strength: float, group: Sequence[Protected]) -> None:
        super().__init__(group)
        free = self.bases.shape[-2] - self.bases.square().sum(dim=(-2, -1), keepdim=True)
        self.strength, self.kept = strength, strength / free[:, None].sqrt()

    @torch.no_grad()
    def before_step(self) -> None:
        self.starts.copy_(torch.stack(self.parameters))

    def _removed(self, rows: Tensor) -> Tensor:
        return (self.strength - self.kept) * rows + self.kept * super()._removed(rows)
