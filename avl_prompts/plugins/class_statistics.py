"""Predict with a head that is solved from class statistics, as an Avalanche plugin."""

from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avl_prompts.backbones.hardware import total_memory
from avl_prompts.checks import check_counts
from avl_prompts.data.experiences import image_batches
from avl_prompts.distributed import shard_of
from avl_prompts.models.feature_model import FeatureModel
from avl_prompts.models.solved_head import SolvedHead
from avl_prompts.models.statistics import ClassStatistics
from avl_prompts.plugins.features import Version, current_version, feature_batches, has_moved
from avl_prompts.plugins.preview import as_if_ended
from avl_prompts.plugins.stages import random_order
from avl_prompts.probing import HeadInput, evaluating, find_head

# For each entry of the Gram matrix: itself, two copies, the eigenvectors and their workspace.
_SOLVING_BYTES = 6 * 8


class ClassStatisticsPlugin(SupervisedPlugin):
    """After each experience, add its images' features to sums from which a head is solved.

    The model's head becomes a `SolvedHead`, which predicts. The model's own stays inside it, and
    still trains the prompts. On an online stream each sub-experience counts as an experience.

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
        self.unfinished = False
        # A user's module knows no `training_logits`, so it has its own layer back while it trains.
        self._set_aside: SolvedHead | None = None
        self._evaluation = ExitStack()

    @property
    def settings(self) -> dict[str, Any]:
        names = ("size", "correct_drift", "drift_samples", "head", "seed")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Empty: the sums are part of the model, which predicts with them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def attach(self, model: nn.Module, shape: tuple[int, int] | None = None) -> SolvedHead:
        """Give `model` its solved head, unless it has one.

        This library's strategies do so when they are built. A module of your own gets it in
        training, so call this before you load a trained one's state dict into a new one. `shape`
        is the features' width and the number of classes, by default those of the head's layer.
        """
        head: Any = find_head(model, self.head)
        if (solved := self._solved_head(model)) is None:
            width, classes = shape or (head.in_features, head.out_features)
            device = next(model.parameters()).device
            if (needed := _SOLVING_BYTES * self.size**2) > (memory := total_memory(device)):
                raise ValueError(
                    f"Class statistics of size {self.size} need about {needed / 2**30:,.0f} GiB "
                    f"to solve, and {device} has {memory / 2**30:.0f} GiB. Choose a smaller size."
                )
            statistics = ClassStatistics(width, classes, self.size, self.seed)
            solved = SolvedHead(head, statistics.to(device))
        model.set_submodule(self.head, solved)
        return solved

    def statistics(self, strategy: Any) -> ClassStatistics | None:
        """None until the model has its solved head."""
        solved = self._solved_head(strategy.model)
        return None if solved is None else solved.statistics

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        shard_of(strategy)
        self._step_aside(strategy.model)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if (statistics := self.statistics(strategy)) is None:
            statistics = self.attach(strategy.model, self._shape(strategy)).statistics
            self._step_aside(strategy.model)
        follows = self.correct_drift and not statistics.is_empty
        self._before = current_version(strategy.model, self.head) if follows else {}
        self.unfinished = True

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        self.finish_task(strategy, num_workers)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        if self._set_aside is not None:
            self.attach(strategy.model)
        self._set_aside = None

    def before_eval(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        if self._set_aside is not None:
            self._evaluation.close()  # The last evaluation may have raised.
            self._evaluation.enter_context(as_if_ended(strategy, num_workers))
            self.attach(strategy.model)
            self._evaluation.callback(self._step_aside, strategy.model)

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._evaluation.close()

    def finish_task(self, strategy: Any, workers: int) -> None:
        before, self._before, self.unfinished = self._before, {}, False
        solved = self._solved_head(strategy.model)
        assert solved is not None
        order = random_order(strategy)
        read = partial(feature_batches, strategy, self.head, workers)
        if has_moved(strategy.model, before):
            sample, order = order[: self.drift_samples], order[self.drift_samples :]
            labels, new, old = map(torch.cat, zip(*read(sample, {}, before), strict=True))
            solved.statistics.follow_drift(old, new)
            solved.update(new, labels)
        for labels, features in read(order, {}):
            solved.update(features, labels)
        if not solved.statistics.sums.isfinite().all():
            raise FloatingPointError("The features for the class statistics are not finite")

    def _solved_head(self, model: nn.Module) -> SolvedHead | None:
        head, aside = find_head(model, self.head), self._set_aside
        if isinstance(head, SolvedHead):
            return head
        return aside if aside is not None and aside.trained is head else None

    def _step_aside(self, model: nn.Module) -> None:
        if not isinstance(model, FeatureModel):
            self._set_aside = self._solved_head(model)
            if self._set_aside is not None:
                model.set_submodule(self.head, self._set_aside.trained)

    def _shape(self, strategy: Any) -> tuple[int, int]:
        """The width of the features, and the number of classes."""
        (x,) = image_batches(strategy.experience.dataset.subset([0]), 1, strategy.device)
        with evaluating(strategy.model), closing(HeadInput(strategy.model, self.head)) as tap:
            classes = strategy.model(x).shape[1]
            return tap.take().shape[1], classes
