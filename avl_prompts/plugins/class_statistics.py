"""Predict with a head that is solved from class statistics, as an Avalanche plugin."""

from contextlib import closing
from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avl_prompts.checks import check_counts
from avl_prompts.data.experiences import image_batches
from avl_prompts.distributed import shard_of
from avl_prompts.models.statistics import ClassStatistics, attach, attached
from avl_prompts.plugins.features import Version, current_version, feature_batches, has_moved
from avl_prompts.plugins.stages import random_order
from avl_prompts.probing import HeadInput, evaluating, find_head


class ClassStatisticsPlugin(SupervisedPlugin):
    """After each experience, add its images' features to sums from which a head is solved.

    The model's own head still trains the prompts. Outside training, the solved one answers in its
    place. On an online stream each sub-experience counts as an experience.

    Args:
        size: The number of random features. The sums take 8 * size ** 2 bytes.
        correct_drift: Measure how each experience moved the features, and undo that for the head.
        drift_samples: On how many of the experience's images, at one more forward pass each.
        head: The name of the model's submodule that reads the pooled features.
        seed: Fixes the random features.
    """

    def __init__(
        self,
        size: int = 2000,
        *,
        correct_drift: bool = True,
        drift_samples: int = 512,
        head: str = "head",
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_counts(size=size, drift_samples=drift_samples)
        self.size = size
        self.correct_drift = correct_drift
        self.drift_samples = drift_samples
        self.head = head
        self.seed = seed
        self._before: Version = {}
        self._training = False

    @property
    def settings(self) -> dict[str, Any]:
        names = ("size", "correct_drift", "drift_samples", "head", "seed")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Empty: the sums are part of the model, which predicts with them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._training = False

    def statistics(self, strategy: Any) -> ClassStatistics | None:
        """None until the first experience has been learned."""
        return attached(find_head(strategy.model, self.head))

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        shard_of(strategy)
        self._training = True
        self._activate(strategy, False)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        self._training = False
        self._activate(strategy, True)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._activate(strategy, True)

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._activate(strategy, not self._training)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self.statistics(strategy) is None:
            self._shape(strategy)  # A head that does not fit fails before training.
        elif self.correct_drift:
            self._before = current_version(strategy.model, self.head)

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        before, self._before = self._before, {}
        if (statistics := self.statistics(strategy)) is None:
            statistics = ClassStatistics(*self._shape(strategy), self.size, self.seed)
            statistics.active = False
            attach(find_head(strategy.model, self.head), statistics.to(strategy.device))
        order = random_order(strategy)
        read = partial(feature_batches, strategy, self.head, num_workers)
        if has_moved(strategy.model, before):
            sample, order = order[: self.drift_samples], order[self.drift_samples :]
            labels, new, old = map(torch.cat, zip(*read(sample, {}, before), strict=True))
            statistics.follow_drift(old, new)
            statistics.add(new, labels)
        for labels, features in read(order, {}):
            statistics.add(features, labels)
        if not statistics.sums.isfinite().all():
            raise FloatingPointError("The features for the class statistics are not finite")

    def _shape(self, strategy: Any) -> tuple[int, int]:
        """The width of the features, and the number of classes."""
        (x,) = image_batches(strategy.experience.dataset.subset([0]), 1, strategy.device)
        with evaluating(strategy.model), closing(HeadInput(strategy.model, self.head)) as tap:
            classes = strategy.model(x).shape[1]
            return tap.take().shape[1], classes

    def _activate(self, strategy: Any, active: bool) -> None:
        if (statistics := self.statistics(strategy)) is not None:
            statistics.active = active
