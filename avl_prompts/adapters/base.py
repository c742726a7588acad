"""What the adapters share."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from avalanche.core import SupervisedPlugin

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


class FinishesTask(SupervisedPlugin):
    """For a plugin whose `after_training_exp` changes predictions: see `plugins.preview`."""

    unfinished = False

    def before_training_epoch(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().before_training_epoch(strategy, **kwargs)
        self.unfinished = True

    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        self.unfinished = False
        super().after_training_exp(strategy, **kwargs)

    def finish_task(self, strategy: "CheckedCalls", workers: int) -> None:
        self.after_training_exp(strategy, num_workers=workers)


def view(strategy: "CheckedCalls", **changes: Any) -> SimpleNamespace:
    """The strategy's attributes, with `changes` that only Avalanche's code is to see."""
    return SimpleNamespace(**vars(strategy) | changes)
