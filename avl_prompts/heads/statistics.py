"""A classifier solved in closed form from running sums of features."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.hardware import as_float64, float64_device, spare_memory

# The ridge penalties are multiples of the Gram matrix's mean eigenvalue. Smaller ones are unsafe,
# because images that recur, as on a task-free stream, pass for independent ones and favour them.
_PENALTIES = torch.logspace(-2, 2, 17, dtype=torch.float64)
_DRIFT_PENALTY = 2.0
_MOST_LEVERAGE = 0.99
_NOISE_IMAGES, _MOST_GAIN = 2.5, 2.0  # These were chosen on held-out training images.
# Memory is counted in Gram matrices. Solving holds the matrix, two copies, the eigenvectors and
# their workspace. Saving holds a tensor and two strings of bytes in the host's memory.
_COPIES_TO_SOLVE, _COPIES_TO_SAVE = 6, 3


def check_memory(size: int, device: torch.device) -> None:
    """Refuse before training a size that would run out of memory after it."""
    for place, copies in ((device, _COPIES_TO_SOLVE), (torch.device("cpu"), _COPIES_TO_SAVE)):
        if (needed := copies * 8 * size**2) > (spare := spare_memory(place)):
            raise ValueError(
                f"Class statistics of size {size} need about {needed / 2**30:,.1f} GiB, and this "
                f"process may take only {spare / 2**30:.1f} GiB more on {place}. Choose a smaller "
                "size, or allow it more memory."
            )


class ClassStatistics(nn.Module):
    """Ridge regression from random ReLU features onto one-hot labels, as in RanPAC.

    Every class counts equally, however many images it has.

    All sums are in the feature space of the first task. `to_reference` is the affine map that
    takes today's features back there, so the sums never need to change.
    """

    projection: Tensor
    to_reference: Tensor
    gram: Tensor
    sums: Tensor
    counts: Tensor
    taught: Tensor
    """Which classes `teach` has added."""
    weight: Tensor | None

    def __init__(self, width: int, num_classes: int, size: int, seed: int = 0) -> None:
        super().__init__()
        self.penalty: float | None = None
        """The ridge penalty of the latest solution."""
        self.leverage: float | None = None
        """In that solution, the share of a typical image's score that its own label gave it."""
        projection = torch.randn(width, size, generator=torch.Generator().manual_seed(seed))
        self.register_buffer("projection", projection)
        self.register_buffer("to_reference", torch.eye(width + 1, width, dtype=torch.float64))
        self.register_buffer("gram", torch.zeros(size, size, dtype=torch.float64))
        self.register_buffer("sums", torch.zeros(num_classes, size, dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.long))
        self.register_buffer("taught", torch.zeros(num_classes, dtype=torch.bool))
        self.register_buffer("weight", None, persistent=False)

    @property
    def is_empty(self) -> bool:
        return self.weight is None and not self.counts.any()

    def forward(self, features: Tensor) -> Tensor:
        """Return scores near 1 for the class and 0 for others. They are not log-odds."""
        weight = self.solve() if self.weight is None else self.weight
        return (self.expand(features) @ weight).to(features.device)

    def exported(self) -> Callable[[Tensor], Tensor]:
        """Like `forward`, but in fp32 and with the drift correction folded into the projection."""
        solution = self.solve() if self.weight is None else self.weight
        affine = (self.to_reference @ self.projection.double()).float()
        weight, bias = affine[:-1].T.contiguous(), affine[-1].clone()
        return lambda features: F.linear(features, weight, bias).relu() @ solution

    def expand(self, features: Tensor) -> Tensor:
        reference = (
            features.to(self.gram.device).to(self.gram.dtype) @ self.to_reference[:-1]
            + self.to_reference[-1]
        )
        return (reference.to(self.projection) @ self.projection).relu()

    def clear(self) -> None:
        for total in (self.gram, self.sums, self.counts, self.taught):
            total.zero_()
        self.to_reference.zero_().fill_diagonal_(1)
        self.weight = None

    @torch.no_grad()
    def add(self, features: Tensor, labels: Tensor) -> None:
        expanded = self.expand(features).double()
        targets = F.one_hot(labels.to(self.counts.device), len(self.counts))
        self.gram.addmm_(expanded.T, expanded)
        self.sums.addmm_(targets.T.double(), expanded)
        self.counts += targets.sum(dim=0)
        self.weight = None

    @torch.no_grad()
    def follow_drift(self, before: Tensor, after: Tensor) -> None:
        """Learn from some images' features before and after training how to undo its effect.

        The move is regressed on the new features with a ridge penalty, so directions that the
        images hardly span are taken to have stayed.
        """
        move, after = as_float64(before - after), as_float64(after)
        centred, eye = after - after.mean(dim=0), torch.eye(after.shape[1]).to(after)
        gram = centred.T @ centred
        penalty = (_DRIFT_PENALTY * gram.trace() / min(centred.shape)).clamp(min=1e-30)
        slope = torch.linalg.solve(gram + penalty * eye, centred.T @ move)
        offset = move.mean(dim=0) - after.mean(dim=0) @ slope
        linear, shift = self.to_reference[:-1], self.to_reference[-1]
        self.to_reference = torch.cat([(eye + slope) @ linear, (offset @ linear + shift)[None]])

    @torch.inference_mode(False)
    @torch.no_grad()
    def solve(self) -> Tensor:
        """Solve for the weights, with the penalty that generalised cross-validation picks."""
        gram, sums = self._balanced()
        values, vectors = torch.linalg.eigh(gram)
        values, images = values.clamp(min=0), self.counts.sum()
        targets = vectors.T @ sums.T
        penalties = _PENALTIES.to(values) * values.mean().clamp(min=1e-30)
        shrunk = values + penalties[:, None]
        explained = targets.square().sum(dim=1) * (shrunk + penalties[:, None]) / shrunk.square()
        spare = self._effective_images() - (values / shrunk).sum(dim=1)
        error = torch.where(spare > 0, (images - explained.sum(dim=1)) / spare.square(), torch.inf)
        best = len(error) - 1 - int(error.flip(0).argmin())  # A tie goes to the largest.
        self.penalty = penalties[best].item()
        self.leverage = min(1 - (spare[best] / self._effective_images()).item(), _MOST_LEVERAGE)
        self.weight = (vectors @ (targets / shrunk[best, :, None]) * self._gains()).to(
            self.projection
        )
        return self.weight

    @torch.no_grad()
    def held_out_moments(self) -> tuple[Tensor, Tensor]:
        """Estimate the class means and the pooled covariance of leave-one-out scores.

        As in generalised cross-validation, every image has the mean leverage. The part of it
        that only makes the image's class rarer is not counted. Classes without images are left out.
        """
        weight = self.solve() if self.weight is None or self.leverage is None else self.weight
        assert self.leverage is not None
        seen, images, rest = self.counts > 0, self.counts.sum().item(), 1 - self.leverage
        weight, counts = weight[:, seen].double(), self.counts[seen, None]
        means = self.sums[seen] @ weight / counts
        scatter = weight.T @ self.gram @ weight - means.T @ (counts * means)
        means.diagonal().sub_(self.leverage - 1 / images)
        return means / rest, scatter / (images * rest**2)

    def _gains(self) -> Tensor:
        """Return a factor for each class's scores, which is above 1 for a small taught class.

        A mean of few images is noisy, so new images of its class would score too low.
        """
        usual = self.counts[(self.counts > 0) & ~self.taught].double().mean()
        gains = (1 + _NOISE_IMAGES / self.counts.clamp(min=1)) / (1 + _NOISE_IMAGES / usual)
        return torch.where(self.taught, gains.clamp(1, _MOST_GAIN), 1)

    def _balanced(self) -> tuple[Tensor, Tensor]:
        """Return the Gram matrix and the sums as if every class had equally many images.

        The classes keep their means, and the pooled scatter around those stays as it is.
        """
        seen = self.counts > 0
        counts, even = self.counts[:, None].double(), self.counts[seen].double().mean()
        means = self.sums / counts.clamp(min=1)
        return self.gram + means.T @ ((even - counts) * means), even * means

    def _effective_images(self) -> Tensor:
        """Return how many images the balanced sums are worth. With even classes it is all.

        The scatter rests on every image. The means are as noisy as if each class had the harmonic
        mean of the counts. Taking either figure alone penalises too little or too much.
        """
        counts = self.counts[self.counts > 0].double()
        return len(counts) * (counts.mean() / counts.reciprocal().mean()).sqrt()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the sums on the CPU when the model moves to a device without float64."""
        device = fn(self.projection.new_zeros(())).device
        return super()._apply(fn if float64_device(device) == device else Tensor.cpu, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self.weight = None
        super()._load_from_state_dict(state, prefix, *others)
