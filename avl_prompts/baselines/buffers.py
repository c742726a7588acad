"""Avalanche's buffers, without the deprecation warning that its own plugins set off."""

from typing import Any

from avalanche.training.storage_policy import ExperienceBalancedBuffer, ReservoirSamplingBuffer


def _update(self: Any, strategy: Any, **kwargs: Any) -> None:
    self.post_adapt(strategy, strategy.experience)


class PerTaskBuffer(ExperienceBalancedBuffer):
    update = _update


class Reservoir(ReservoirSamplingBuffer):
    update = _update
