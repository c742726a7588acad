"""Whole tasks of five epochs, through one call of `strategy.train`."""

from typing import Any

from avalanche.core import SupervisedPlugin
from harness import Setup, now, peak_gib, skim, stream

EPOCHS = 5


def five_epochs(strategy: Any, setup: Setup, resize: bool) -> dict[str, float]:
    """Images per second over the fastest of three tasks of `steps` minibatches, and peak memory.

    On a shared machine, a single task of a few seconds varies by up to a quarter.
    """
    images, seconds = setup.steps * setup.batch_size, []
    first, *later = stream(4, images, 2, setup.image_size if resize else None).train_stream
    if setup.device == "cuda":
        strategy.train(first, num_workers=setup.workers)
    else:
        skim(strategy, [first])
    strategy.train_epochs = EPOCHS
    for experience in later:
        start = now(setup.device)
        strategy.train(experience, num_workers=setup.workers)
        seconds.append(now(setup.device) - start)
    return {"rate": EPOCHS * images / min(seconds), "gib": peak_gib(setup.device)}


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
