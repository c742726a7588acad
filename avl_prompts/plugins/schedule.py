"""A learning rate schedule that starts again with each task."""

import math
from typing import Any

from avl_prompts.config.plugins import ScheduleOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.view import StrategyView


class TaskSchedule(StatefulPlugin):
    """Scales each group's learning rate for the length of a step, and then puts it back.

    It follows the strategy's option `schedule`, and combines with a scheduler of the user's.
    """

    Options = ScheduleOptions
    options: ScheduleOptions
    replayable = True

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._steps = strategy.train_epochs * len(strategy.dataloader)

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        clock = strategy.clock
        scale = 1.0 if clock.train_exp_counter else self.options.first_scale
        epoch, epochs = clock.train_exp_epochs, strategy.train_epochs
        match "constant" if is_online(strategy.experience) else strategy.options.schedule:
            case "cosine":
                scale *= _cosine(min(clock.train_exp_iterations / self._steps, 1))
            case "epoch-cosine":
                scale *= _cosine(epoch / epochs)
            case "epochs":  # CODA-Prompt's scheduler is stepped so that it lags by one epoch.
                scale *= math.cos(0.495 * math.pi * max(epoch - 1, 0) / max(epochs - 1, 1))
        self.scale = scale

    def before_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._rates = [group["lr"] for group in strategy.optimizer.param_groups]
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["lr"] * self.scale

    def after_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
