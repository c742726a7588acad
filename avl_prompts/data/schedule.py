"""The Gaussian class schedule: which classes each episode of a task-free stream holds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class GaussianSchedule:
    """Classes peak at evenly spaced episodes. `sigma` is a share of the stream's length."""

    classes: int
    episodes: int
    sigma: float

    def log_heights(self, episode: int) -> NDArray[np.float64]:
        """The log of each class's Gaussian. A peak falls on an episode, so no class is missed."""
        peaks = (2 * np.arange(self.classes) + 1) * self.episodes // (2 * self.classes)
        return -0.5 * ((episode - peaks) / (self.sigma * self.episodes)) ** 2

    def draw(self, episode: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Each class joins with the probability of its height, given that at least one does."""
        log_heights = self.log_heights(episode)
        heights = np.exp(log_heights)
        # Repeating empty draws could take for ever between narrow peaks. Drawing the first member
        # by its chance of being first, and the later ones freely, has the same distribution.
        with np.errstate(divide="ignore"):
            log_none_before = np.cumsum(np.log1p(-np.r_[0, heights[:-1]]))
        first = np.argmax(log_heights + log_none_before + rng.gumbel(size=self.classes))
        joins = rng.random(self.classes) < heights
        joins[:first], joins[first] = False, True
        return np.flatnonzero(joins)
