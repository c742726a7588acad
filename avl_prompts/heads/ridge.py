"""Ridge regression from a Gram matrix, in fp32, with a penalty that cross-validation picks."""

import math
from bisect import bisect
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.linalg import solve_triangular

# The penalties are multiples of the Gram matrix's mean eigenvalue. Smaller ones are unsafe, because
# images that recur, as on a task-free stream, pass for independent ones and favour them.
PENALTIES = [10 ** (step / 4) for step in range(-8, 9)]
_USUAL_PENALTY = 0.35  # With as many images as features. It falls in proportion to the images.
_PROBES = 256
_EXTRA_DIRECTIONS = 32
_LEAST_ERROR = 1e-5  # Of the targets' energy. Rounding hides a smaller one.
_PANEL = 256


class Triangle(nn.Module):
    """A sum of outer products, of which only the lower triangle is kept, in panels of rows."""

    values: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.rows = [slice(start, min(start + _PANEL, size)) for start in range(0, size, _PANEL)]
        self.lengths = [(rows.stop - rows.start) * rows.stop for rows in self.rows]
        self.register_buffer("values", torch.zeros(sum(self.lengths)))

    def add(self, vectors: Tensor) -> None:
        for rows, panel in self._panels():
            panel.addmm_(vectors[:, rows].T, vectors[:, : rows.stop])

    def square(self) -> Tensor:
        matrix = self.values.new_empty(self.size, self.size)
        for rows, panel in self._panels():
            matrix[: rows.stop, rows] = panel.T
            matrix[rows, : rows.stop] = panel
        return matrix

    def _panels(self) -> list[tuple[slice, Tensor]]:
        parts = zip(self.rows, self.values.split(self.lengths), strict=True)
        return [(rows, part.view(-1, rows.stop)) for rows, part in parts]


class Ridge(NamedTuple):
    weight: Tensor
    penalty: float
    freedom: float
    """The degrees of freedom that the fit uses, which is the trace of its hat matrix."""
    error: float
    """The score of generalised cross-validation."""


def fit_ridge(gram: Tensor, targets: Tensor, energy: float, images: float, rank: int) -> Ridge:
    """Walk from the usual penalty to the one that generalised cross-validation prefers.

    The walk always starts there, so that the result does not depend on earlier solutions.

    Args:
        gram: XᵀX for the features X. Its diagonal is overwritten.
        targets: XᵀY for the targets Y.
        energy: The sum of the squares of Y.
        images: The number of independent images.
        rank: An upper bound on the rank of X.
    """
    unit, basis = max(gram.diagonal().mean().item(), 1e-30), None
    usual = _USUAL_PENALTY * len(gram) / max(images, 1)
    step = min(bisect(PENALTIES, usual / 10 ** (1 / 8)), len(PENALTIES) - 1)  # The nearest.
    generator = torch.Generator().manual_seed(0)
    if (span := rank + _EXTRA_DIRECTIONS) < len(gram) / 6:
        # Few images span few directions. In the others, the probes would only gather noise.
        gram, targets = gram.double(), targets.double()
        sketch = gram @ torch.randn(len(gram), span, generator=generator).to(gram)
        basis = torch.linalg.qr(sketch).Q
        gram, targets = basis.T @ (gram @ basis), basis.T @ targets
    size, diagonal = len(gram), gram.diagonal().clone()
    # Each coordinate joins one probe, with a random sign. A small matrix gets its exact trace.
    signs = 2 * torch.randint(2, (size, 1), generator=generator) - 1
    probes = (signs * F.one_hot(torch.arange(size) % _PROBES)).to(gram)

    @cache
    def fit(step: int) -> Ridge:
        penalty = unit * PENALTIES[step]
        gram.diagonal().copy_(diagonal + penalty)
        factor, failed = torch.linalg.cholesky_ex(gram)
        halves = solve_triangular(factor, torch.cat([targets, probes], dim=1), upper=False)
        half, probed = halves.tensor_split([targets.shape[1]], dim=1)
        weight = solve_triangular(factor.T, half, upper=True)
        freedom = size - penalty * _squares(probed)
        residual = max(energy - _squares(half) - penalty * _squares(weight), _LEAST_ERROR * energy)
        error = math.inf if failed or freedom >= images else residual / (images - freedom) ** 2
        return Ridge(weight, penalty, freedom, error)

    while step + 1 < len(PENALTIES) and fit(step + 1).error <= fit(step).error:
        step += 1
    while step > 0 and fit(step - 1).error < fit(step).error:
        step -= 1
    best = fit(step)
    return best if basis is None else best._replace(weight=basis @ best.weight)


def _squares(values: Tensor) -> float:
    return values.double().square().sum().item()
