"""What online streams need: their checks, `eval_every`, and updates that skip absent classes."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import torch
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor
from torch.optim import Adam, Optimizer

from avl_prompts.data.experiences import is_online
from avl_prompts.plugins.base import as_if_ended

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


def of_one_kind(experiences: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first experience or None, and all of them, checked against it as they are read."""
    remaining = iter(experiences)
    first = list(islice(remaining, 1))
    online = any(map(is_online, first))
    checked = (_checked(experience, online) for experience in chain(first, remaining))
    return next(iter(first), None), checked


def check_online(strategy: "Strategy", eval_streams: Any) -> None:
    if strategy.needs_boundaries or strategy.classes.scenario == "task":
        culprit = strategy.needs_boundaries or "scenario='task'"
        raise ValueError(
            f"{culprit} needs task boundaries, so it cannot learn from an online or task-free "
            "stream. For a single pass, train on the unsplit tasks with train_epochs=1."
        )
    if eval_streams is None and strategy.eval_every >= 0:
        raise ValueError("On an online stream, eval_every needs train(..., eval_streams=[...])")


def _checked(experience: Any, online: bool) -> Any:
    if is_online(experience) != online:
        raise ValueError("Pass whole tasks and online streams in separate calls of train")
    if online and len(experience.dataset) == 0:
        raise ValueError("A sub-experience of the online stream is empty")
    return experience


class StreamPeriodicEval(PeriodicEval):
    """Counts updates or sub-experiences along the whole of an online stream.

    Avalanche's counts start again with each sub-experience, so it would evaluate after every one
    whatever `eval_every` is. On other streams this is Avalanche's.
    """

    def before_training(self, strategy: "Strategy", **kwargs: Any) -> None:
        if not (strategy.online and strategy.clock.train_iterations):
            super().before_training(strategy, **kwargs)

    def after_training_iteration(self, strategy: "Strategy", **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_iteration(strategy, **kwargs)
        elif self.peval_mode == "iteration":
            self._maybe_peval(strategy, strategy.clock.train_iterations + 1, **kwargs)

    def after_training_epoch(self, strategy: "Strategy", **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_epoch(strategy, **kwargs)

    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs < strategy.train_epochs:
            # Early stopping may have gone back to a model other than the one last evaluated.
            self.do_final = self.eval_every >= 0
        if not strategy.online or self.eval_every == 0:
            super().after_training_exp(strategy, **kwargs)
        elif self.peval_mode != "iteration":
            self._maybe_peval(strategy, strategy.clock.train_exp_counter + 1, **kwargs)

    def _peval(self, strategy: "Strategy", **kwargs: Any) -> None:
        with as_if_ended(strategy, kwargs.get("num_workers", 0)):  # Once for all the streams.
            super()._peval(strategy, **kwargs)


@contextmanager
def skipping_absent_classes(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Around a step: a row whose gradient is zero keeps its value and its optimizer state.

    Weight decay would otherwise wear away the classes that do not compete.

    Adam corrects its moments for one step count per parameter. On a stream, where it is never
    reset, a class that arrives late starts from empty moments that the count takes for full ones.
    Its steps are then up to six times as large as the first classes' were, and it drowns them out.
    So each row gets a step count of its own. Nothing is read from the device.
    """
    wanted = {id(parameter) for parameter in parameters if parameter.grad is not None}
    before = [
        (parameter, group, parameter.detach().clone(), _row_state(optimizer, parameter))
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) in wanted
    ]
    yield
    for parameter, group, start, old_state in before:
        active, state = _non_zero_rows(parameter.grad), optimizer.state[parameter]
        if isinstance(optimizer, Adam) and not state:  # fp16 has skipped the very first step.
            continue
        for name, old in old_state.items():
            state[name].copy_(torch.where(active, state[name], old))
        moved = parameter.detach()
        if isinstance(optimizer, Adam):
            moved = start + _own_clock(state, active, *group["betas"]) * (moved - start)
        parameter.detach().copy_(torch.where(active, moved, start))


def _row_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {
        name: value.clone()
        for name, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape
    }


def _non_zero_rows(tensor: Tensor) -> Tensor:
    """Shaped to broadcast against `tensor`."""
    return tensor.reshape(len(tensor), -1).any(dim=1).view(-1, *[1] * (tensor.ndim - 1))


def _own_clock(state: dict[str, Any], active: Tensor, beta1: float, beta2: float) -> Tensor:
    """The factor that swaps Adam's bias correction for that of each row's own step count."""
    if "row_steps" not in state:
        state["row_steps"] = (state["step"] - 1) * _non_zero_rows(state["exp_avg_sq"])
    state["row_steps"] += active

    def correction(steps: Tensor) -> Tensor:
        first, second = (-(steps.clamp(min=1) * _log(beta)).expm1() for beta in (beta1, beta2))
        return second.sqrt() / first

    return correction(state["row_steps"]) / correction(state["step"])


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
