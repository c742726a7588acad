"""Do not update the classifier weights of a class while it is out of the loss.

Adam corrects its moments for one step count per parameter. On a stream, where it is never reset,
a class that arrives late starts from empty moments that the count takes for full ones. Its steps
are then up to six times as large as the first classes' were, and it drowns them out.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer


@contextmanager
def skipping_absent_classes(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Around a step: treat each row as a parameter of its own, whose zero gradient is None.

    Such a row keeps its value and its optimizer state. Nothing is read from the device.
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
        scale = _own_clock(state, active, *group["betas"]) if isinstance(optimizer, Adam) else 1
        moved = start + scale * (parameter.detach() - start)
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
