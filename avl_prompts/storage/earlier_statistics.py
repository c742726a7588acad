"""Convert the class statistics of formats 1 and 2, which were sums of raw products in fp64."""

from typing import Any

import torch
from torch import Tensor

_NAMES = "projection", "drift.0.affine", "scatter.values", "means", "counts", "taught"
_PANEL = 256


def upgrade_statistics(state: dict[str, Any]) -> None:
    """The head stays RanPAC's, and gets the solution that its release would have found."""
    weights, prefix = state["weights"], "head.statistics."
    state.setdefault("leverage", None)
    for options in state["settings"]["plugins"].values():
        if "correct_drift" in options:
            options |= {"features": "random", "inner_layers": []}
    if any(name.startswith("head.trained.") for name in weights):
        if f"{prefix}gram" not in weights:  # An entry without rows leaves the model's as it is.
            weights |= {prefix + name: torch.zeros(0, dtype=torch.bool) for name in _NAMES}
        elif state["solved"] is None and weights[f"{prefix}counts"].any():
            parts = [weights.get(prefix + name) for name in ("gram", "sums", "counts", "taught")]
            state["solved"], state["leverage"] = _solution(*parts)
    for name in [name for name in weights if name.endswith("statistics.gram")]:
        upgrade_sums(weights, name.removesuffix("gram"))


def upgrade_sums(weights: dict[str, Tensor], prefix: str) -> None:
    """Replace the earlier entries of a state dict, if it has them."""
    if f"{prefix}gram" not in weights:
        return
    gram, sums, affine = (weights.pop(prefix + name) for name in ("gram", "sums", "to_reference"))
    counts = weights[f"{prefix}counts"]
    means = sums / counts.clamp(min=1)[:, None]
    scatter = torch.addmm(gram, means.T, sums, alpha=-1).float()
    panels = [scatter[i : i + _PANEL, : i + _PANEL].flatten() for i in range(0, len(gram), _PANEL)]
    new = {"drift.0.affine": affine, "scatter.values": torch.cat(panels), "means": means}
    weights |= {prefix + name: value.float() for name, value in new.items()}
    weights.setdefault(f"{prefix}taught", torch.zeros_like(counts, dtype=torch.bool))


def _solution(
    gram: Tensor, sums: Tensor, counts: Tensor, taught: Tensor | None
) -> tuple[Tensor, float]:
    """Today's estimate of the cross-validation error might prefer a neighbouring penalty."""
    own, means = counts[counts > 0].double(), sums / counts.clamp(min=1)[:, None]
    worth = len(own) * (own.mean() / own.reciprocal().mean()).sqrt()
    values, vectors = torch.linalg.eigh(gram + means.T @ ((own.mean() - counts[:, None]) * means))
    values, targets = values.clamp(min=0), vectors.T @ (own.mean() * means).T
    penalties = torch.logspace(2, -2, 17, dtype=torch.float64) * values.mean().clamp(min=1e-30)
    shrunk = values + penalties[:, None]
    explained = targets.square().sum(dim=1) * (shrunk + penalties[:, None]) / shrunk.square()
    spare = worth - (values / shrunk).sum(dim=1)
    best = torch.where(spare > 0, (own.sum() - explained.sum(dim=1)) / spare**2, torch.inf).argmin()
    weight = vectors @ (targets / shrunk[best, :, None])
    if taught is not None:
        usual = counts[(counts > 0) & ~taught].double().mean()
        gains = (1 + 2.5 / counts.clamp(min=1)) / (1 + 2.5 / usual)
        weight *= torch.where(taught, gains.clamp(1, 2), 1)
    return weight.float(), min(1 - (spare[best] / worth).item(), 0.99)
