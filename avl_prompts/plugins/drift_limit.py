"""Take back as much of a task's training as moved the features too far to correct."""

import math
from typing import Any

import torch

from avl_prompts.config.plugins import DriftLimitOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.models.probing import head_inputs
from avl_prompts.models.versions import Version, current_version, has_moved
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.view import ImageSet, StrategyView

_SAMPLES = 128
_MARGIN = 0.95  # Each try aims a little under the limit, so that few are needed.


class DriftLimit(StatefulPlugin):
    """After each task but the first, pulls the prompt back towards its value at the task's start.

    It goes as far as brings the features' mean squared move within `limit` times their variance,
    on a sample of the task's images. It comes before the plugins that read the prompt.
    """

    Options = DriftLimitOptions
    options: DriftLimitOptions
    _before: Version

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        limited = strategy.clock.train_exp_counter and not is_online(strategy.experience)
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
        kept = 1.0
        while (move := _move(strategy, before, workers)) > self.options.limit:
            share = _MARGIN * math.sqrt(self.options.limit / move)
            kept *= share
            for name, start in before.items():
                parameter = strategy.model.get_parameter(name)
                parameter.copy_(start.lerp(parameter, share))
        return {"Move": move, "Kept": kept}


def _move(strategy: StrategyView, before: Version, workers: int) -> float:
    """Both versions read each minibatch together, since a dataset's transform may be random."""
    sample = ImageSet.of_task(strategy, workers)[:_SAMPLES]
    _, old, new = sample.collect(head_inputs(strategy.model, "head", before, {}))
    if (old == old[0]).all():  # One image has no variance to measure a move against.
        return 0.0
    return float((new - old).square().sum(dim=1).mean() / old.var(dim=0).sum())
