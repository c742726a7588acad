"""A learning rate schedule that starts again with each task."""

import math
from typing import Any

from avl_prompts.config.plugins import ScheduleOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.view import StrategyView


class TaskSchedule(StatefulPlugin):
    """Scales each group's learning rate for the length of a step, and then puts it back.

    So it combines with a scheduler of the user's.
    """

    Options = ScheduleOptions
    options: ScheduleOptions

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._steps = strategy.train_epochs * len(strategy.dataloader)

    def before_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        clock = strategy.clock
        scale = 1.0 if clock.train_exp_counter else self.options.first_scale
        if self.options.by_epoch:
            scale *= math.cos(
                0.495 * math.pi * clock.train_exp_epochs / max(strategy.train_epochs - 1, 1)
            )
        elif self.options.cosine and not is_online(strategy.experience):
            scale *= (1 + math.cos(math.pi * min(clock.train_exp_iterations / self._steps, 1))) / 2
        self._rates = [group["lr"] for group in strategy.optimizer.param_groups]
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["lr"] * scale

    def after_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
