"""The base classes of this library's plugins, and the preview of a task's end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, ClassVar

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor

from avl_prompts.config import options as config
from avl_prompts.config.plugins import StageOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.distributed import shard_of
from avl_prompts.passes import store_of
from avl_prompts.snapshot import Snapshot
from avl_prompts.view import Clock, StrategyView


class StatefulPlugin(SupervisedPlugin):
    """The base class for an Avalanche plugin whose options and state are saved in checkpoints.

    Its constructor takes the fields of its `Options`, and `load` compares their values with the
    checkpoint's. The state is stored under the name of the plugin's class.
    """

    Options: ClassVar[type[config.Options]] = config.Options
    """The dataclass whose fields are the plugin's keywords. `self.options` holds their values."""
    unfinished = False
    """Whether `finish_task` has yet to change the model's predictions in this task."""

    def __init__(self, *values: Any, **keywords: Any) -> None:
        super().__init__()
        positional = [field.name for field in fields(self.Options) if not field.kw_only]
        if len(values) > len(positional):
            raise TypeError(f"{type(self).__name__} takes only {positional} by position")
        self._given = dict(**dict(zip(positional, values, strict=False)), **keywords)
        self.options = self.Options.of(self._given)

    def state_dict(self) -> dict[str, Any]:
        """The state to save: tensors, numbers and strings, in lists and dictionaries."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved state, whose tensors may be on any device. `resume` is called next."""

    def named_parameters(self) -> dict[str, Tensor]:
        """The parameters that the plugin adds to the optimizer, so that their state is saved."""
        return {}

    def join(self, strategy: StrategyView) -> None:
        """Called when one of this library's strategies is built with the plugin."""

    def resume(self, strategy: StrategyView) -> None:
        """Called after the plugin's state and the strategy's model have both been loaded."""

    def finish_task(self, strategy: StrategyView, workers: int) -> Any:
        """Do the work of a task's end. An evaluation in mid-task calls this, and then undoes it."""

    def stored_options(self) -> dict[str, Any]:
        return self.options.values()

    def inherit_options(self, strategy: StrategyView, saved: Mapping[str, Any]) -> None:
        self.options = replace(self.options, **self.Options.inherited(self._given, saved))

    def log(self, strategy: StrategyView, name: str, value: float) -> None:
        """Send a value to the strategy's loggers, at the end of a task or a stage."""
        step = strategy.clock.train_iterations
        if is_online(strategy.experience):
            step += 1  # The clock is the last plugin to hear of the step that just ended.
        strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))


class StagedPlugin(StatefulPlugin):
    """Cuts training into stages, and calls `begin_stage` and `consolidate` around each.

    A stage is one experience. On an online stream it is `consolidate_every` updates, wherever
    the sub-experiences and the calls of `train` happen to end.
    """

    Options = StageOptions
    options: StageOptions
    consolidations = 0
    stage_updates = 0
    _clock: Clock | None = None

    def begin_stage(self, strategy: StrategyView) -> None:
        """Called before a stage's first step."""

    def consolidate(self, strategy: StrategyView, workers: int) -> None:
        """Called after a stage's last step. `workers` is the loader's `num_workers`."""

    def state_dict(self) -> dict[str, Any]:
        return {"consolidations": self.consolidations, "stage_updates": self.stage_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.consolidations, self.stage_updates = state["consolidations"], state["stage_updates"]

    def resume(self, strategy: StrategyView) -> None:
        self._clock = strategy.clock

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        shard_of(strategy)
        if (self.consolidations or self.stage_updates) and strategy.clock is not self._clock:
            raise ValueError(
                f"This {type(self).__name__} holds the state of another strategy's run. "
                "Give each strategy a plugin of its own."
            )
        self._clock = strategy.clock
        if not (self.stage_updates and is_online(strategy.experience)):
            self.begin_stage(strategy)

    def after_training_iteration(self, strategy: StrategyView, **kwargs: Any) -> None:
        self.stage_updates += 1
        if is_online(strategy.experience) and self.stage_updates >= self.options.consolidate_every:
            self._end_stage(strategy, **kwargs)
            self.begin_stage(strategy)

    def after_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        if not is_online(strategy.experience):
            self._end_stage(strategy, **kwargs)

    def _end_stage(self, strategy: StrategyView, num_workers: int = 0, **kwargs: Any) -> None:
        self.consolidate(strategy, num_workers)
        self.consolidations += 1
        self.stage_updates = 0


@contextmanager
def as_if_ended(strategy: StrategyView, workers: int) -> Iterator[None]:
    """Within it, the model is the one that the task would leave if it ended now.

    A plugin that changes the model's predictions at the end of a task takes part by having
    `unfinished`, which is true until then, and `finish_task(strategy, workers)`. On exit, all that
    it did is undone.
    """
    plugins = [plugin for plugin in strategy.plugins if getattr(plugin, "unfinished", False)]
    if not plugins:
        yield
        return
    snapshot = Snapshot([strategy.model, *plugins], strategy.device, skip=[strategy])
    try:
        with store_of(strategy).previewing():
            with torch.enable_grad():
                for plugin in plugins:
                    plugin.finish_task(strategy, workers)
            yield
    finally:
        snapshot.restore()
