"""A classifier solved in closed form from running sums of features."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.hardware import float64_device, spare_memory
from avl_prompts.heads.ridge import Triangle, fit_ridge
from avl_prompts.storage.earlier_statistics import upgrade_sums

_DRIFT_PENALTY = 2.0
_MOST_LEVERAGE = 0.99
# These were chosen on held-out training images.
_NOISE_IMAGES, _MOST_GAIN = 2.5, 2.0
_INNER_IMAGES = 8  # With so many images per class, the inner features get half of their weight.
# The bytes for each entry of the square matrix. Solving holds the triangle, the square and its
# factor. Saving holds three copies of the triangle in the host's memory.
_BYTES_TO_SOLVE, _BYTES_TO_SAVE = 16, 6


def check_memory(size: int, device: torch.device) -> None:
    """Refuse before training a number of features that would run out of memory after it."""
    for place, each in ((device, _BYTES_TO_SOLVE), (torch.device("cpu"), _BYTES_TO_SAVE)):
        if (needed := each * size**2) > (spare := spare_memory(place)):
            raise ValueError(
                f"Class statistics of {size} features need about {needed / 2**30:,.1f} GiB, and "
                f"this process may take only {spare / 2**30:.1f} GiB more on {place}. Choose a "
                "smaller size, or allow it more memory."
            )


class DriftMap(nn.Module):
    """The affine map that takes a pooled feature of today back to that of the first task."""

    affine: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("affine", torch.eye(width + 1, width))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.affine[:-1] + self.affine[-1]

    def follow(self, before: Tensor, after: Tensor) -> None:
        """Regress the move on the new features with a ridge penalty, and undo it from now on.

        Directions that these images hardly span are thus taken to have stayed.
        """
        move, mean = before - after, after.mean(dim=0)
        centred, shift = after - mean, move.mean(dim=0)
        is_tall = len(after) > after.shape[1]
        gram = centred.T @ centred if is_tall else centred @ centred.T  # The smaller one.
        gram.diagonal().add_((_DRIFT_PENALTY * gram.diagonal().mean()).clamp(min=1e-30))
        linear = self.affine[:-1]
        change = (move - shift) @ linear
        if is_tall:
            slope = torch.linalg.solve(gram, centred.T @ change)
        else:
            slope = centred.T @ torch.linalg.solve(gram, change)
        self.affine = self.affine + torch.cat([slope, (shift @ linear - mean @ slope)[None]])


class ClassStatistics(nn.Module):
    """Ridge regression onto one-hot labels, in which every class counts equally.

    It keeps each class's mean, and the pooled scatter around the means. Unlike sums of raw
    products, those are precise enough in fp32. They are in the feature space of the first task.

    Args:
        widths: The widths of the pooled features, which come side by side. The first is the last
            layer's, and the random features are made from it.
        num_classes: The number of classes.
        size: The number of random features.
        seed: The seed of the random projection.
        random_only: Regress on the random features as they are, as RanPAC does. Otherwise the
            pooled features join them, and each of these blocks is centred and scaled as a whole.
    """

    projection: Tensor
    means: Tensor
    counts: Tensor
    taught: Tensor
    """Which classes `teach` has added."""
    weight: Tensor | None

    def __init__(
        self,
        widths: Sequence[int],
        num_classes: int,
        size: int,
        seed: int = 0,
        random_only: bool = False,
    ) -> None:
        super().__init__()
        self.widths, self.random_only = list(widths), random_only
        self.blocks = [size] if random_only else [size, *widths]
        self.last_layer = slice(size, size + widths[0])  # Its columns, unless `random_only`.
        self.penalty: float | None = None
        """The ridge penalty of the latest solution."""
        self.leverage: float | None = None
        """In that solution, the share of a typical image's score that its own label gave it."""
        projection = torch.randn(widths[0], size, generator=torch.Generator().manual_seed(seed))
        self.register_buffer("projection", projection)
        self.drift: Any = nn.ModuleList(map(DriftMap, widths))
        self.scatter = Triangle(sum(self.blocks))
        self.register_buffer("means", torch.zeros(num_classes, sum(self.blocks)))
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.long))
        self.register_buffer("taught", torch.zeros(num_classes, dtype=torch.bool))
        self.register_buffer("weight", None, persistent=False)

    @property
    def is_empty(self) -> bool:
        return self.weight is None and not self.counts.any()

    def forward(self, features: Tensor) -> Tensor:
        """Return scores near 1 for the class and 0 for others. They are not log-odds."""
        return self.exported()(features.to(self.means.device)).to(features.device)

    def exported(self) -> Callable[[Tensor], Tensor]:
        weight = self.solve() if self.weight is None else self.weight
        centre, intercept = self._centres()
        return lambda features: (self.expand(features) - centre) @ weight + intercept

    def expand(self, features: Tensor) -> Tensor:
        """Return what the regression reads."""
        pairs = zip(self.drift, self._split(features), strict=True)
        pooled = [to_reference(part) for to_reference, part in pairs]
        random = (pooled[0] @ self.projection).relu()
        return random if self.random_only else torch.cat([random, *pooled], dim=1)

    def clear(self) -> None:
        for total in (self.scatter.values, self.means, self.counts, self.taught):
            total.zero_()
        for to_reference in self.drift:
            to_reference.affine.zero_().fill_diagonal_(1)
        self.weight = None

    @torch.no_grad()
    def add(self, features: Tensor, labels: Tensor) -> None:
        with self._without_autocast():
            labels = labels.to(self.counts.device)
            offsets = self.expand(features) - self.means[labels]
            members = F.one_hot(labels, len(self.counts))
            new = members.sum(dim=0)
            moves = members.T.to(offsets) @ offsets / new.clamp(min=1)[:, None]
            self.counts += new
            share = (new / self.counts.clamp(min=1))[:, None]
            # These rows give the new images' own scatter, and that between their mean and the old.
            self.scatter.add(offsets - ((1 - (1 - share).sqrt()) * moves)[labels])
            self.means += share * moves
        self.weight = None

    @torch.no_grad()
    def follow_drift(self, before: Tensor, after: Tensor) -> None:
        """Learn from some images' features before and after training how to undo its effect."""
        pairs = zip(self.drift, self._split(before), self._split(after), strict=True)
        with self._without_autocast():
            for to_reference, old, new in pairs:
                to_reference.follow(old, new)

    @torch.inference_mode(False)
    @torch.no_grad()
    def solve(self) -> Tensor:
        """Solve as if every class had equally many images, with its mean and the same scatter."""
        seen, images, (centre, _) = self.counts > 0, int(self.counts.sum()), self._centres()
        even, worth = images / int(seen.sum()), self._effective_images()
        intercepts = 0 if self.random_only else 1
        with self._without_autocast():
            means = self.means[seen] - centre
            gram = self.scatter.square().addmm_(means.T, means, alpha=even)
            scales = self._scales(gram.diagonal() / images, centre)[:, None]
            scales[self.last_layer.stop :] *= worth / (worth + _INNER_IMAGES * len(means))
            gram.mul_(scales).mul_(scales.T)
            energy = images - intercepts * even
            ridge = fit_ridge(gram, even * scales * means.T, energy, worth - intercepts, images)
        self.penalty = ridge.penalty
        self.leverage = min((ridge.freedom + intercepts) / worth, _MOST_LEVERAGE)
        weight = torch.zeros_like(self.means.T, memory_format=torch.contiguous_format)
        weight[:, seen] = (scales * ridge.weight * self._gains()[seen]).to(weight)
        self.weight = weight
        return weight

    @torch.no_grad()
    def held_out_moments(self, with_last_layer: bool = False) -> tuple[Tensor, Tensor]:
        """Estimate the class means and the pooled covariance of leave-one-out scores.

        As in generalised cross-validation, every image has the mean leverage. The part of it
        that only makes the image's class rarer is not counted. Classes without images are left out.
        `with_last_layer` puts that layer's features after the scores.
        """
        weight = self.solve() if self.weight is None or self.leverage is None else self.weight
        assert self.leverage is not None
        seen, images, rest = self.counts > 0, self.counts.sum().item(), 1 - self.leverage
        weight, (centre, intercept) = weight[:, seen] / rest, self._centres()
        with self._without_autocast():
            means = (self.means[seen] - centre) @ weight + intercept[seen] / rest
            means.diagonal().sub_((self.leverage - 1 / images) / rest)
            if with_last_layer:
                picks = weight.new_zeros(len(weight), self.widths[0])
                picks[self.last_layer].fill_diagonal_(1)
                weight = torch.cat([weight, picks], dim=1)
                means = torch.cat([means, self.means[seen, self.last_layer]], dim=1)
            return means, weight.T @ (self.scatter.square() @ weight) / images

    def _split(self, features: Tensor) -> Sequence[Tensor]:
        if features.shape[1] != sum(self.widths):
            raise ValueError(
                f"The solved head reads {sum(self.widths)} features, of which "
                f"{sum(self.widths[1:])} are from inner layers, and got {features.shape[1]}. "
                "Call model(x), or pass model.head_input(x) to the head."
            )
        return features.to(self.means.device).to(self.means.dtype).split(self.widths, dim=1)

    def _centres(self) -> tuple[Tensor, Tensor]:
        """Return what to subtract from the features, and what to add to their scores."""
        seen = (self.counts > 0) & (not self.random_only)
        shares = seen / seen.sum().clamp(min=1)
        return (shares[:, None] * self.means).sum(dim=0), shares * self._gains()

    def _scales(self, variances: Tensor, centre: Tensor) -> Tensor:
        """Return the factor for each coordinate that gives its block a total variance of 1."""
        if self.random_only:
            return torch.ones_like(variances)
        # The second term keeps the rounding errors of a constant block small.
        blocks = (variances + 1e-6 * centre.square() + 1e-20).split(self.blocks)
        return torch.cat([block.sum().rsqrt().expand_as(block) for block in blocks])

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self.means.device.type, enabled=False)

    def _gains(self) -> Tensor:
        """Return a factor for each class's scores, which is above 1 for a small taught class.

        A mean of few images is noisy, so new images of its class would score too low.
        """
        trained = self.counts * ~self.taught
        usual = trained.sum() / (trained > 0).sum()
        gains = (1 + _NOISE_IMAGES / self.counts.clamp(min=1)) / (1 + _NOISE_IMAGES / usual)
        return torch.where(self.taught, gains.clamp(1, _MOST_GAIN), 1)

    def _effective_images(self) -> float:
        """Return how many images the balanced sums are worth. With even classes it is all.

        The scatter rests on every image. The means are as noisy as if each class had the harmonic
        mean of the counts. Taking either figure alone penalises too little or too much.
        """
        counts = self.counts[self.counts > 0].double()
        return len(counts) * (counts.mean() / counts.reciprocal().mean()).sqrt().item()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the sums on the CPU when the model moves to a device without float64."""
        device = fn(self.projection.new_zeros(())).device
        return super()._apply(fn if float64_device(device) == device else Tensor.cpu, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self.weight = None
        upgrade_sums(state, prefix)  # A user may have saved the state dict of their own module.
        super()._load_from_state_dict(state, prefix, *others)
