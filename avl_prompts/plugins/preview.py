"""Evaluate in mid-task the model that the task would leave if it ended now."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from avl_prompts.passes import memo_of
from avl_prompts.snapshot import Snapshot
from avl_prompts.view import StrategyView


@contextmanager
def as_if_ended(strategy: StrategyView, workers: int) -> Iterator[None]:
    """Afterwards, training goes on as if nothing had happened.

    A plugin that changes the model's predictions at the end of a task takes part by having
    `unfinished`, which is true until then, and `finish_task(strategy, workers)`.
    """
    plugins = [plugin for plugin in strategy.plugins if getattr(plugin, "unfinished", False)]
    if not plugins:
        yield
        return
    snapshot = Snapshot(
        [strategy.model, memo_of(strategy), *plugins], strategy.device, skip=[strategy]
    )
    try:
        with torch.enable_grad():
            for plugin in plugins:
                plugin.finish_task(strategy, workers)
        yield
    finally:
        snapshot.restore()
