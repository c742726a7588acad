"""Predict with a head that is solved from class statistics, as an Avalanche plugin."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.distributed import shard_of
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.models.probing import HeadInput, evaluating, find_head, head_inputs
from avl_prompts.models.prompt_model import PromptModel, solved_head
from avl_prompts.models.versions import Version, current_version, has_moved
from avl_prompts.passes import ImageSet, store_of
from avl_prompts.plugins.base import StatefulPlugin, as_if_ended
from avl_prompts.snapshot import Journal
from avl_prompts.view import StrategyView


class ClassStatisticsPlugin(StatefulPlugin):
    """Predicts with a ridge classifier that is solved from running statistics of the features.

    After each experience, it adds the images' features to the sums, with a correction for their
    drift. On an online stream, each sub-experience counts as an experience. The model's head
    becomes a `SolvedHead`, which holds the sums and predicts. The original head stays inside it,
    and still trains the prompts.

    Its keywords are the fields of `StatisticsOptions`, of which `size` may be given by position.

    The classifier follows McDonnell et al., [RanPAC: Random Projections and Pre-trained Models for
    Continual Learning](https://arxiv.org/abs/2307.02251), NeurIPS 2023.
    """

    Options = StatisticsOptions
    options: StatisticsOptions
    replayable = fits_head = True

    def __init__(self, *values: Any, **keywords: Any) -> None:
        super().__init__(*values, **keywords)
        self._defaults: dict[str, Any] = {}  # Those of the method.
        self._layers: tuple[int, ...] = ()
        self._before: Version = {}
        # A user's module knows no `training_logits`, so it has its own layer back while it trains.
        self._set_aside: SolvedHead | None = None
        self._evaluation = ExitStack()
        self._journal = Journal("scatter.values", "projection")

    def join(self, strategy: Any) -> None:
        own = strategy.options.PRESETS.get("always", {})
        self._defaults = {"features": own.get("statistics.features", "all")}
        self.attach(strategy.model)

    def attach(self, model: nn.Module, shape: tuple[int, int] | None = None) -> SolvedHead:
        """Give a model its solved head, unless it has one.

        This library's strategies do so when they are built. A module of your own gets its solved
        head during training, so call this on a new one before you load a trained state dict into
        it.

        Args:
            model: The model whose head is replaced.
            shape: The width of the features and the number of classes. By default they are those of
                the head's linear layer.

        Returns:
            The model's solved head.
        """
        head: Any = find_head(model, self.options.head)
        if (solved := self._solved_head(model)) is None:
            shape = shape or (head.in_features, head.out_features)
            self.options = self.Options.at_width(shape[0], self._defaults | self._given)
            solved = self._empty_head(model, head, shape)
        model.set_submodule(self.options.head, solved)
        return solved

    def inherit_options(self, strategy: StrategyView, saved: Mapping[str, Any]) -> None:
        before, solved = self.options, self._solved_head(strategy.model)
        super().inherit_options(strategy, saved)
        if solved is not None and self.options != before:
            shape = solved.statistics.widths[0], solved.out_features
            empty = self._empty_head(strategy.model, solved.trained, shape)
            solved.statistics, solved.layers = empty.statistics, empty.layers

    def stored_options(self) -> dict[str, Any]:
        return super().stored_options() | {"inner_layers": list(self._layers)}

    def statistics(self, strategy: StrategyView) -> ClassStatistics | None:
        """The running sums of the strategy's model, or None until it has its solved head."""
        solved = self._solved_head(strategy.model)
        return None if solved is None else solved.statistics

    def before_training(self, strategy: StrategyView, **kwargs: Any) -> None:
        shard_of(strategy)
        self._step_aside(strategy.model)

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        if (statistics := self.statistics(strategy)) is None:
            statistics = self.attach(strategy.model, self._shape(strategy)).statistics
            self._step_aside(strategy.model)
        # On a stream, a rollback would otherwise copy the scatter matrix before every step.
        self._journal.follow(statistics if is_online(strategy.experience) else None)
        follows = self.options.correct_drift and not statistics.is_empty
        self._before = current_version(strategy.model, self.options.head) if follows else {}
        self.unfinished = True

    def after_training_exp(
        self, strategy: StrategyView, num_workers: int = 0, **kwargs: Any
    ) -> None:
        self.finish_task(strategy, num_workers)

    def after_training(self, strategy: StrategyView, **kwargs: Any) -> None:
        if self._set_aside is not None:
            self.attach(strategy.model)
        self._set_aside = None

    def before_eval(self, strategy: StrategyView, num_workers: int = 0, **kwargs: Any) -> None:
        self._journal.release()  # Solving needs the memory.
        if self._set_aside is not None:
            self._evaluation.close()  # The last evaluation may have raised.
            self._evaluation.enter_context(as_if_ended(strategy, num_workers))
            self.attach(strategy.model)
            self._evaluation.callback(self._step_aside, strategy.model)

    def after_eval(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._evaluation.close()

    def finish_task(self, strategy: StrategyView, workers: int) -> None:
        before, self._before, self.unfinished = self._before, {}, False
        solved = self._solved_head(strategy.model)
        assert solved is not None
        model, images = strategy.model, ImageSet.of_task(strategy, workers)
        head, count = self.options.head, self.options.drift_samples
        if has_moved(model, before):
            parts = self._measured(strategy, before)
            done = sum(len(labels) for labels, *_ in parts)
            parts += images[done:count].map(head_inputs(model, head, before, {}))
            labels, old, new = map(torch.cat, zip(*parts, strict=True))
            self._journal.apply(solved.statistics.follow_drift, old, new)
            self._journal.apply(solved.update, new, labels)
            images = images[count:]
        for labels, features in images.map(head_inputs(model, head, {})):
            self._journal.apply(solved.update, features, labels)
        if not solved.statistics.means.isfinite().all():
            raise FloatingPointError("The features for the class statistics are not finite")

    def _empty_head(self, model: nn.Module, head: nn.Module, shape: tuple[int, int]) -> SolvedHead:
        solved = solved_head(model, head, shape, self.options, next(model.parameters()).device)
        self._layers = solved.layers
        return solved

    def _measured(self, strategy: StrategyView, before: Version) -> list[list[Tensor]]:
        """The labels and the old and new features that the drift limit has left, if they hold."""
        drift = store_of(strategy).drift
        if drift is None or self.options.head != "head" or has_moved(strategy.model, drift.after):
            return []
        same_start = all(torch.equal(value, before[name]) for name, value in drift.before.items())
        return [[rows[: self.options.drift_samples] for rows in drift[2:]]] if same_start else []

    def _solved_head(self, model: nn.Module) -> SolvedHead | None:
        head, aside = find_head(model, self.options.head), self._set_aside
        if isinstance(head, SolvedHead):
            return head
        return aside if aside is not None and aside.trained is head else None

    def _step_aside(self, model: nn.Module) -> None:
        if not isinstance(model, PromptModel):
            self._set_aside = self._solved_head(model)
            if self._set_aside is not None:
                model.set_submodule(self.options.head, self._set_aside.trained)

    def _shape(self, strategy: StrategyView) -> tuple[int, int]:
        """The width of the features, and the number of classes."""
        ((x, _, _),) = ImageSet.of_task(strategy)[:1].batches()
        with (
            evaluating(strategy.model),
            closing(HeadInput(strategy.model, self.options.head)) as tap,
        ):
            classes = strategy.model(x).shape[1]
            return tap.take().shape[1], classes
