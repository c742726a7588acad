"""A learning rate schedule that starts again with each task."""

import math
from typing import Any, Literal

from avalanche.core import SupervisedPlugin

Schedule = Literal["cosine", "constant"]


class TaskSchedule(SupervisedPlugin):
    """Scales each group's learning rate for the length of a step, and then puts it back.

    So it combines with a scheduler of the user's. The first task's rates are multiplied by
    `first_scale`, and with `cosine` each task's fall towards 0 over its steps.
    """

    def __init__(self, first_scale: float, cosine: bool) -> None:
        super().__init__()
        self.first_scale = first_scale
        self.cosine = cosine
        self._rates: list[float] = []
        self._steps = 1

    @property
    def settings(self) -> dict[str, Any]:
        return {"first_scale": self.first_scale, "cosine": self.cosine}

    def state_dict(self) -> dict[str, Any]:
        """Empty: the schedule follows the strategy's clock."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._steps = strategy.train_epochs * len(strategy.dataloader)

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        clock = strategy.clock
        scale = 1.0 if clock.train_exp_counter else self.first_scale
        if self.cosine and not strategy.online:
            scale *= (1 + math.cos(math.pi * min(clock.train_exp_iterations / self._steps, 1))) / 2
        self._rates = [group["lr"] for group in strategy.optimizer.param_groups]
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["lr"] * scale

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
