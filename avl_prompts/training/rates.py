"""Scale the learning rates for one step, by the schedule and by the task.

The optimizer keeps its own rates between steps, so this combines with a scheduler of the user's.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from avl_prompts.optimizers import is_within

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


def rate_factors(strategy: "Strategy") -> list[Any]:
    """The next step's factors on the head's rate, and on all others."""
    curve = 1.0 if strategy.online else _curve(strategy)
    return [own * curve for own in strategy.options.rate_factors(strategy.clock.train_exp_counter)]


@contextmanager
def scaled_rates(optimizer: Optimizer, factors: Sequence[Any]) -> Iterator[None]:
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for group, rate in rates:
        group["lr"] = rate * factors[not is_within(group.get("part"), "head")]
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _curve(strategy: "Strategy") -> float:
    options, epoch, epochs = (
        strategy.options,
        strategy.clock.train_exp_epochs,
        strategy.train_epochs,
    )
    match options.schedule:
        case "constant":
            return 1.0
        case "epoch-cosine":
            return _cosine(epoch / epochs)
        case "epochs":  # CODA-Prompt's scheduler is stepped so that it lags by one epoch.
            return math.cos(0.495 * math.pi * max(epoch - 1, 0) / max(epochs - 1, 1))
    done = min(strategy.clock.train_exp_iterations / strategy.task_steps, 1)
    if options.schedule == "steps":
        return 0.1 ** sum(done >= share for share in options.milestones)
    return _cosine(done)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
