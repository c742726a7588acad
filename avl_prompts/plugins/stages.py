"""When a plugin consolidates: after each experience, or every so many updates without them."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor

from avl_prompts.checks import check_counts
from avl_prompts.data.experiences import is_online
from avl_prompts.data.loader import BatchLoader
from avl_prompts.distributed import Shard, shard_of


class StagedPlugin(SupervisedPlugin):
    """Cuts training into stages, and calls `begin_stage` and `consolidate` around each.

    A stage is one experience. On an online stream it is `consolidate_every` updates, wherever
    the sub-experiences and the calls of `train` happen to end.
    """

    def __init__(self, consolidate_every: int) -> None:
        super().__init__()
        check_counts(consolidate_every=consolidate_every)
        self.consolidate_every = consolidate_every
        self.consolidations = 0
        self.stage_updates = 0
        self._clock: Any = None

    def begin_stage(self, strategy: Any) -> None:
        """Called before a stage's first step."""

    def consolidate(self, strategy: Any, workers: int) -> None:
        """Called after a stage's last step. `workers` is the loader's `num_workers`."""

    @property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint's plugin must have been built with."""
        return {"consolidate_every": self.consolidate_every}

    def state_dict(self) -> dict[str, Any]:
        return {"consolidations": self.consolidations, "stage_updates": self.stage_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The tensors may be on any device. `resume` must follow."""
        self.consolidations, self.stage_updates = state["consolidations"], state["stage_updates"]

    def resume(self, strategy: Any) -> None:
        """Take up the loaded state with `strategy`, whose model has been loaded too."""
        self._clock = strategy.clock

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        shard_of(strategy)
        if (self.consolidations or self.stage_updates) and strategy.clock is not self._clock:
            raise ValueError(
                f"This {type(self).__name__} holds the state of another strategy's run. "
                "Give each strategy a plugin of its own."
            )
        self._clock = strategy.clock
        if not (self.stage_updates and is_online(strategy.experience)):
            self.begin_stage(strategy)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.stage_updates += 1
        if is_online(strategy.experience) and self.stage_updates >= self.consolidate_every:
            self._end_stage(strategy, **kwargs)
            self.begin_stage(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if not is_online(strategy.experience):
            self._end_stage(strategy, **kwargs)

    def _end_stage(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        self.consolidate(strategy, num_workers)
        self.consolidations += 1
        self.stage_updates = 0


def log(plugin: Any, strategy: Any, name: str, value: float) -> None:
    """Publish a value at the end of a stage."""
    step = strategy.clock.train_iterations
    if is_online(strategy.experience):
        step += 1  # The clock is the last plugin to hear of the step that just ended.
    strategy.evaluator.publish_metric_value(MetricValue(plugin, name, value, step))


def random_order(strategy: Any) -> list[int]:
    """Of the experience's images. The run's batches and crops stay as they are without it."""
    seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(len(strategy.experience.dataset), generator=generator).tolist()


def sharded_batches(
    strategy: Any, dataset: Any, workers: int
) -> Iterator[tuple[Tensor, Tensor, Shard]]:
    """This rank's unaugmented images of each minibatch and their labels, on the device."""
    loader = BatchLoader(dataset.eval(), strategy.train_mb_size, num_workers=workers)
    for x, labels, *_ in loader:
        yield x.to(strategy.device), labels.to(strategy.device).long(), loader.shard
