"""Take back as much of a task's training as moved the features too far to correct."""

import math
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avl_prompts.checks import check_positive
from avl_prompts.data.experiences import is_online
from avl_prompts.plugins.features import Version, current_version, feature_batches, has_moved
from avl_prompts.plugins.stages import log, random_order

_SAMPLES = 128
_MARGIN = 0.95  # Each try aims a little under the limit, so that few are needed.


class DriftLimit(SupervisedPlugin):
    """After each task but the first, pulls the prompt back towards where the task found it.

    It goes as far as brings the features' mean squared move within `limit` times their variance,
    on a sample of the task's images. It must come before the plugins that read the prompt.
    """

    def __init__(self, limit: float) -> None:
        super().__init__()
        check_positive(drift_limit=limit)
        self.limit = limit
        self._before: Version = {}

    @property
    def settings(self) -> dict[str, Any]:
        return {"limit": self.limit}

    @property
    def unfinished(self) -> bool:
        return bool(self._before)

    def state_dict(self) -> dict[str, Any]:
        """Empty: nothing outlasts a task."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        limited = strategy.clock.train_exp_counter and not is_online(strategy.experience)
        self._before = current_version(strategy.model, "head") if limited else {}

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        for name, value in self.finish_task(strategy, num_workers).items():
            log(self, strategy, f"Drift_Limit/{name}", value)

    @torch.no_grad()
    def finish_task(self, strategy: Any, workers: int) -> dict[str, float]:
        before, self._before = self._before, {}
        if not has_moved(strategy.model, before):
            return {}
        kept = 1.0
        while (move := _move(strategy, before, workers)) > self.limit:
            share = _MARGIN * math.sqrt(self.limit / move)
            kept *= share
            for name, start in before.items():
                parameter = strategy.model.get_parameter(name)
                parameter.copy_(start.lerp(parameter, share))
        return {"Move": move, "Kept": kept}


def _move(strategy: Any, before: Version, workers: int) -> float:
    """Both versions read each minibatch together, since a dataset's transform may be random."""
    sample = random_order(strategy)[:_SAMPLES]
    batches = feature_batches(strategy, "head", workers, sample, before, {})
    _, old, new = map(torch.cat, zip(*batches, strict=True))
    if (old == old[0]).all():  # One image has no variance to measure a move against.
        return 0.0
    return float((new - old).square().sum(dim=1).mean() / old.var(dim=0).sum())
