"""The linear algebra of gradient projection memory (GPM; Saha et al., 2021).

Everything is batched over a leading dimension of independent groups, such as attention heads,
and is float64: a Gram matrix squares the spread of the singular values, and float32 products
may run at the precision of TF32.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from avl_prompts.backbones.hardware import as_float64

# Energy below this share of the total is rounding noise. Without the margin, a threshold of 1
# would fill the basis with the null space.
_NOISE = 1e-12
_SMOOTHED_FROM = 128


def gram_matrix(rows: Tensor) -> Tensor:
    """The uncentred sum of outer products: (groups, n, dim) to (groups, dim, dim)."""
    rows = as_float64(rows)
    return rows.mT @ rows


def stacked(grams: Sequence[Tensor]) -> Tensor:
    """The Gram matrix of all the sources' rows, each source scaled to unit energy."""
    return torch.stack([_unit_energy(gram) for gram in grams]).sum(dim=0)


def summed(grams: Sequence[Tensor]) -> Tensor:
    """The paper's space: compress the sources by PCA to the same number of rows, and add them.

    That number is the lowest rank among the sources. Each is scaled to unit energy, and each
    component's largest entry is made positive, so the sum is free of sample counts and of the
    eigensolver's signs.
    """
    values, vectors = _eigenpairs(torch.stack([_unit_energy(gram) for gram in grams]))
    signs = vectors.gather(-2, vectors.abs().argmax(dim=-2, keepdim=True)).sign()
    kept = (values > _NOISE).all(dim=0)
    components = vectors * signs * (values.sqrt() * kept).unsqueeze(-2)
    return gram_matrix(components.sum(dim=0).mT)


class Subspace:
    """A growing orthonormal basis per group.

    `basis` is (groups, dim, highest rank). Group g owns its first `ranks[g]` columns, and the
    others are zero.
    """

    moment: Tensor | None = None

    def __init__(self, groups: int, dim: int, device: torch.device | str = "cpu") -> None:
        self.basis = torch.zeros(groups, dim, 0, dtype=torch.float64, device=device)
        self.ranks = [0] * groups

    @classmethod
    def of(cls, basis: Tensor) -> "Subspace":
        """From a `basis`, which may have more zero columns."""
        subspace = cls(0, 0)
        subspace.basis, subspace.ranks = basis, basis.any(dim=1).sum(dim=1).tolist()
        return subspace

    def extend(self, gram: Tensor, threshold: float) -> Tensor:
        """Add the fewest directions that bring the explained share of energy to `threshold`.

        Returns the share that each group's basis then explains.
        """
        gram = _unit_energy(gram)
        old = [basis[:, :rank] for basis, rank in zip(self.basis, self.ranks, strict=True)]
        return self._take([_extend(b, g, threshold) for b, g in zip(old, gram, strict=True)], gram)

    def cut(self, gram: Tensor) -> Tensor:
        """Add `gram` to the running `moment`, and keep its eigenvectors before the sharpest bend.

        Returns the share of that moment that each group's basis explains.
        """
        self.moment = gram if self.moment is None else gram + self.moment.to(gram)
        pairs = zip(*_eigenpairs(self.moment), strict=True)
        new = [vectors[:, : sharpest_bend(values)] for values, vectors in pairs]
        return self._take(new, _unit_energy(self.moment))

    def _take(self, new: list[Tensor], gram: Tensor) -> Tensor:
        self.ranks = [basis.shape[1] for basis in new]
        self.basis = torch.nn.utils.rnn.pad_sequence([b.T for b in new], batch_first=True).mT
        return (self.basis * (gram @ self.basis)).sum(dim=(1, 2))

    def random_basis(self, seed: int) -> Tensor:
        """Like `basis`, in random directions. Those of a lower rank stay among them."""
        groups, dim, rank = self.basis.shape
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(groups, dim, dim, dtype=torch.float64, generator=generator)
        owned = torch.arange(rank) < torch.tensor(self.ranks)[:, None, None]
        return (torch.linalg.qr(noise).Q[..., :rank] * owned).to(self.basis.device)


def sharpest_bend(values: Tensor) -> int:
    """The index at which descending eigenvalues curve most, by VPT-NSP²'s rule."""
    spectrum, margin = values.cpu().numpy(), 0
    if len(spectrum) >= _SMOOTHED_FROM:
        spectrum, margin = gaussian_filter1d(spectrum, 10), int(0.015 * len(spectrum))
    bends = np.diff(spectrum, 2)[margin : -margin or None]
    return 1 + margin + int(bends.argmax()) if len(bends) else len(spectrum) - 1


def _extend(basis: Tensor, gram: Tensor, threshold: float) -> Tensor:
    # Working in coordinates of the complement keeps even the faintest new direction orthogonal
    # to the old ones.
    complement = torch.linalg.qr(basis, mode="complete").Q[:, basis.shape[1] :]
    values, vectors = _eigenpairs(complement.T @ gram @ complement)
    unexplained = values.flip(0).cumsum(0).flip(0)  # Entry i: what is left after adding i.
    count = int((unexplained > 1 - threshold + _NOISE).sum())
    return torch.cat([basis, complement @ vectors[:, :count]], dim=1)


def _eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors (in columns), largest first."""
    values, vectors = torch.linalg.eigh(gram)
    return values.flip(-1).clamp(min=0), vectors.flip(-1)


def _unit_energy(gram: Tensor) -> Tensor:
    energy = gram.diagonal(dim1=-2, dim2=-1).sum(dim=-1)
    return gram / energy.clamp(min=torch.finfo(gram.dtype).tiny)[..., None, None]
