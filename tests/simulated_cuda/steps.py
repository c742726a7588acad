"""Put one training step under a context manager."""

from contextlib import ExitStack, closing

from helpers import Hooks


def watch_last_step(strategy, experience, watch):
    """Train on `experience`, in `watch()` from an epoch's last minibatch to that step's metrics.

    Returns what `watch()` yielded.
    """
    yielded = []

    def watched(batches):
        *others, last = batches
        yield from others
        with watch() as value:
            yielded.append(value)
            yield last

    with ExitStack() as cleanup:  # Or a failure would leave the watch on for later tests.

        def wrap_loader(strategy):
            strategy.dataloader = cleanup.enter_context(closing(watched(strategy.dataloader)))

        hooks = Hooks(before_training_epoch=wrap_loader)
        strategy.plugins.insert(0, hooks)
        cleanup.callback(strategy.plugins.remove, hooks)
        strategy.train(experience)
    return yielded[-1]
