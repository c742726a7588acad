"""When a plugin consolidates: after each experience, or every so many updates without them."""

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue

from avl_prompts.checks import check_counts
from avl_prompts.data.experiences import is_online


class StagedPlugin(SupervisedPlugin):
    """Cuts training into stages, and calls `begin_stage` and `consolidate` around each.

    A stage is one experience. On an online stream it is `consolidate_every` updates, wherever
    the sub-experiences and the calls of `train` happen to end.
    """

    def __init__(self, consolidate_every: int) -> None:
        super().__init__()
        check_counts(consolidate_every=consolidate_every)
        self.consolidate_every = consolidate_every
        self.consolidations = 0
        self.stage_updates = 0
        self._clock: Any = None

    def begin_stage(self, strategy: Any) -> None:
        """Called before a stage's first step."""

    def consolidate(self, strategy: Any, workers: int) -> None:
        """Called after a stage's last step. `workers` is the loader's `num_workers`."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if (self.consolidations or self.stage_updates) and strategy.clock is not self._clock:
            raise ValueError(
                f"This {type(self).__name__} holds the state of another strategy's run. "
                "Give each strategy a plugin of its own."
            )
        self._clock = strategy.clock
        if not (self.stage_updates and is_online(strategy.experience)):
            self.begin_stage(strategy)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.stage_updates += 1
        if is_online(strategy.experience) and self.stage_updates >= self.consolidate_every:
            self._end_stage(strategy, **kwargs)
            self.begin_stage(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if not is_online(strategy.experience):
            self._end_stage(strategy, **kwargs)

    def log(self, strategy: Any, name: str, value: float) -> None:
        step = strategy.clock.train_iterations
        if is_online(strategy.experience):
            step += 1  # The clock is the last plugin to hear of the step that just ended.
        strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))

    def _end_stage(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        self.consolidate(strategy, num_workers)
        self.consolidations += 1
        self.stage_updates = 0
