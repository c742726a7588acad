"""Whole tasks of five epochs, through one call of `strategy.train`."""

from typing import Any

from avalanche.core import SupervisedPlugin
from harness import Setup, now, peak_gib, skim, stream
from turns import wait_for_turn

EPOCHS = 5


class _TakesTurns(SupervisedPlugin):
    """Lets the other processes work before each epoch, and counts the seconds that it waits."""

    waited = 0.0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        start = now(strategy.device)
        wait_for_turn()
        self.waited += now(strategy.device) - start


def five_epochs(strategy: Any, setup: Setup, resize: bool) -> dict[str, float]:
    """Images per second over some tasks of `steps` minibatches each, and peak memory."""
    images, tasks = setup.steps * setup.batch_size, 1 if setup.device == "cuda" else 3
    first, *later = stream(1 + tasks, images, 2, setup.image_size if resize else None).train_stream
    if setup.device == "cuda":
        strategy.train(first, num_workers=setup.workers)
    else:
        skim(strategy, [first])
    strategy.plugins.insert(0, turns := _TakesTurns())
    wait_for_turn()
    strategy.train_epochs, start = EPOCHS, now(setup.device)
    for experience in later:  # In epochs this short, starting workers each time would weigh much.
        strategy.train(experience, num_workers=setup.workers, persistent_workers=setup.workers > 0)
    seconds = now(setup.device) - start - turns.waited
    return {"rate": tasks * EPOCHS * images / seconds, "gib": peak_gib(setup.device)}


class _EpochClock(SupervisedPlugin):
    seconds = 0.0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds -= now(strategy.device)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds += now(strategy.device)


def around_the_steps(strategy: Any, setup: Setup, images: int) -> dict[str, float]:
    """Seconds of a second task with its head solved, of its steps, and of one pass over it."""
    first, second = stream(2, images, 10, classes_per_task=10).train_stream
    skim(strategy, [first])
    strategy.plugins.insert(0, clock := _EpochClock())
    strategy.train_epochs, start = EPOCHS, now(setup.device)
    strategy.train(second)
    strategy.model.head.statistics.solve()
    trained = now(setup.device)
    strategy.eval(second)
    return {"task": trained - start, "steps": clock.seconds, "pass": now(setup.device) - trained}
