"""Undo as much of a task's training as changed the features too much to correct."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.backbones.memo import Drift
from avl_prompts.config.plugins import DriftLimitOptions
from avl_prompts.data.experiences import item_labels
from avl_prompts.distributed import Shard
from avl_prompts.heads.base import as_head
from avl_prompts.models.probing import evaluating, head_inputs
from avl_prompts.models.versions import Version, current_version, has_moved
from avl_prompts.passes import ImageSet, store_of
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.view import StrategyView

_SAMPLES = 128
_MARGIN = 0.95  # Each try aims a little under the limit, so that few are needed.
_FULL_SHARE = 0.1


class DriftLimit(StatefulPlugin):
    """After each experience, pulls the prompt back towards its value at the experience's start.

    It stops once the mean squared change of the features, on a sample of the images, is within
    `limit` times their variance. The errors of correcting drift add up, so an experience with less
    than a tenth of all images so far gets a limit that is smaller in proportion. The first one has
    no limit. One with a single class shows nothing of how others move, and is taken back whole.

    It runs before the plugins that read the prompt.
    """

    Options = DriftLimitOptions
    options: DriftLimitOptions
    replayable = True
    images = 0
    _before: Version

    def state_dict(self) -> dict[str, Any]:
        return {"images": self.images}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.images = state["images"]

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        labels = item_labels(strategy.experience.dataset, with_tasks=False)
        self.images += len(labels)
        share = min(len(labels) / self.images / _FULL_SHARE, 1) if len(set(labels)) > 1 else 0
        self._limit = share * self.options.limit
        limited = strategy.clock.train_exp_counter or not share
        self._before = current_version(strategy.model, "head") if limited else {}
        self.unfinished = bool(self._before)

    def after_training_exp(
        self, strategy: StrategyView, num_workers: int = 0, **kwargs: Any
    ) -> None:
        for name, value in self.finish_task(strategy, num_workers).items():
            self.log(strategy, f"Drift_Limit/{name}", value)

    @torch.no_grad()
    def finish_task(self, strategy: StrategyView, workers: int) -> dict[str, float]:
        before, self._before, self.unfinished = self._before, {}, False
        if not has_moved(strategy.model, before):
            return {}
        model, kept = strategy.model, 1.0
        # The images are read once, since a dataset's transform may be random.
        batches = list(ImageSet.of_task(strategy, workers)[:_SAMPLES].batches())
        old = _features(strategy, batches, before)
        last = as_head(model.get_submodule("head")).last_layer
        if not self._limit or (last(old) == last(old)[0]).all():  # No variance to compare with.
            _pull_back(model, before, 0)
            return {"Move": 0.0, "Kept": 0.0}
        new = _features(strategy, batches, {})
        while (move := _move(last(old), last(new))) > self._limit:
            share = _MARGIN * math.sqrt(self._limit / move)
            kept *= share
            _pull_back(model, before, share)
            new = _features(strategy, batches, {})
        labels = torch.cat([shard.gather(labels) for _, labels, shard in batches])
        store_of(strategy).drift = Drift(before, current_version(model, "head"), labels, old, new)
        return {"Move": move, "Kept": kept}


def _pull_back(model: nn.Module, before: Version, share: float) -> None:
    for name, start in before.items():
        parameter = model.get_parameter(name)
        parameter.copy_(start.lerp(parameter, share))


def _features(
    strategy: StrategyView, batches: list[tuple[Tensor, Tensor, Shard]], version: Version
) -> Tensor:
    read = head_inputs(strategy.model, "head", version)
    with evaluating(strategy.model):
        return torch.cat([shard.gather(read(x)[0]) for x, _, shard in batches])


def _move(old: Tensor, new: Tensor) -> float:
    return float((new - old).square().sum(dim=1).mean() / old.var(dim=0).sum())
