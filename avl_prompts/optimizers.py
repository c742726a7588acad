"""The default optimizer, and an optimizer's parameters and state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer


def adam(parameters: Iterable[Tensor], lr: float) -> Adam:
    """Fused on CUDA, where a step would otherwise wait on the launches of many small kernels."""
    parameters = list(parameters)
    return Adam(parameters, lr=lr, fused=parameters[0].is_cuda or None)


def add_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Add the trainable ones that it lacks.

    They join the first group rather than a new one, which a rate scheduler would not know.
    """
    groups = optimizer.param_groups
    known = {id(parameter) for group in groups for parameter in group["params"]}
    groups[0]["params"].extend(p for p in parameters if p.requires_grad and id(p) not in known)


def optimizer_state(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> list[Any]:
    """Each group's rate, and its parameters' state by name.

    Their order is kept: it is the order in which the gradient's norm is summed.
    """
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [
        {
            "lr": float(group["lr"]),
            "state": [
                [names[id(p)], optimizer.state.get(p, {})]
                for p in group["params"]
                if id(p) in names
            ],
        }
        for group in optimizer.param_groups
    ]


def load_optimizer_state(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], groups: list[Any], with_rates: bool
) -> None:
    """New rows of a parameter that has grown start with empty state."""
    states = []
    for group, saved in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [parameters[name] for name, _ in saved["state"]]
        group["lr"] = saved["lr"] if with_rates else group["lr"]
        states += [
            {key: _padded(value, parameters[name]) for key, value in state.items()}
            for name, state in saved["state"]
        ]
    optimizer.state.clear()
    # torch moves the state to the devices and types that its steps expect.
    state = {index: state for index, state in enumerate(states) if state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _padded(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.ndim == 0 or value.ndim != parameter.ndim:
        return value
    return torch.cat([value, value.new_zeros(len(parameter) - len(value), *value.shape[1:])])
