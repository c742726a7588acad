"""Build an optimizer from options, group its parameters, and save and load its state."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from avl_prompts.config.training import TrainingOptions


def build_optimizer(options: TrainingOptions, model: nn.Module) -> Optimizer:
    """A CUDA graph needs the fused form. So does Adam on CUDA, to launch few kernels."""
    parameters, is_sgd = list(model.parameters()), options.optimizer == "sgd"
    fuses = getattr(options, "cuda_graph", False) or (parameters[0].is_cuda and not is_sgd)
    keywords: dict[str, Any] = {"momentum": options.momentum} if is_sgd else {}
    if (decay := options.specs()["weight_decay"].default) is not None:
        keywords["weight_decay"] = decay
    kind = {"adam": Adam, "adamw": AdamW, "sgd": SGD}[options.optimizer]
    return kind(parameters, lr=options.lr, fused=fuses or None, **keywords)


def optimized(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in optimized(optimizer) if parameter.grad is not None]


def add_groups(optimizer: Optimizer, model: nn.Module, rates: Mapping[str, float]) -> None:
    """Give each of the model's submodules or parameters that `rates` names a group of its own."""
    for name, rate in rates.items():
        try:
            attrgetter(name)(model)
        except AttributeError:
            raise ValueError(f"parameter_groups names {name!r}, which the model lacks") from None
        moved = {id(p) for own, p in model.named_parameters() if is_within(own, name)}
        for group in optimizer.param_groups:
            group["params"] = [p for p in group["params"] if id(p) not in moved]
        optimizer.add_param_group({"params": [], "lr": rate, "part": name})
    add_parameters(optimizer, model.named_parameters())


def add_parameters(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]]) -> None:
    """Add each trainable parameter that it lacks to the innermost part's group, or to the first.

    They never make a new group, which a rate scheduler would not know.
    """
    known, groups = set(map(id, optimized(optimizer))), optimizer.param_groups
    for name, parameter in named:
        if parameter.requires_grad and id(parameter) not in known:
            own = [group for group in groups if is_within(name, group.get("part"))]
            max(own, key=lambda g: len(g["part"]), default=groups[0])["params"].append(parameter)


def is_within(name: str | None, part: str | None) -> bool:
    return f"{name}.".startswith(f"{part}.")


class OptimizerState:
    """Saves and loads an optimizer's rates, and the state of each of its parameters.

    The parameters of the model and of our plugins are saved by name. Any others are the user's, and
    are saved with their values, by their place in their group. A plugin may add those only once
    training has begun, so their loaded state waits until `claim` finds them.
    """

    def __init__(self) -> None:
        self.waiting: dict[int, dict[str, Any]] = {}
        self.resets = 0

    def collect(self, optimizer: Optimizer, named: Mapping[str, Tensor]) -> list[Any]:
        """The order is kept: it is the order in which the gradient's norm is summed."""
        names = {id(parameter): name for name, parameter in named.items()}
        groups = {
            number: {
                "lr": float(group["lr"]),
                "state": [
                    [names[id(p)], optimizer.state.get(p, {})]
                    for p in group["params"]
                    if id(p) in names
                ],
                "others": [[p, optimizer.state.get(p, {})] for p in others],
            }
            for number, (group, others) in enumerate(
                zip(optimizer.param_groups, unnamed(optimizer, named), strict=True)
            )
        }
        for number, saved in self.waiting.items():
            groups[number] = groups.get(number, saved) | {"others": saved["others"]}
        return list(groups.values())

    def load(
        self,
        optimizer: Optimizer,
        named: Mapping[str, Tensor],
        others: list[list[Tensor]],
        groups: list[Any],
        with_rates: bool,
    ) -> None:
        """`others` is `unnamed` from before the model and the plugins were loaded."""
        if any(saved["state"] for saved in groups[len(optimizer.param_groups) :]):
            raise ValueError(
                f"The checkpoint's optimizer has {len(groups)} parameter groups, and this one has "
                f"{len(optimizer.param_groups)}. Add the same groups before you load it."
            )
        states: dict[Tensor, dict[str, Any]] = {}
        for group, own, saved in zip(optimizer.param_groups, others, groups, strict=False):
            group["params"] = [*(named[name] for name, _ in saved["state"]), *own]
            group["lr"] = saved["lr"] if with_rates else group["lr"]
            states |= {named[name]: state for name, state in saved["state"]}
        optimizer.state.clear()
        _set_states(optimizer, states)
        self.waiting = {
            number: saved | {"state": [], "set_rate": with_rates and number >= len(others)}
            for number, saved in enumerate(groups)
            if saved["others"] or number >= len(others)
        }
        self.claim(optimizer, named)

    def claim(self, optimizer: Optimizer, named: Mapping[str, Tensor]) -> None:
        for number, others in enumerate(unnamed(optimizer, named)):
            if not others or (saved := self.waiting.pop(number, None)) is None:
                continue
            if saved["set_rate"]:
                optimizer.param_groups[number]["lr"] = saved["lr"]
            if saved["others"]:
                values, states = zip(*saved["others"], strict=True)
                if [p.shape for p in others] != [value.shape for value in values]:
                    raise ValueError(
                        f"The parameters added to the optimizer's group {number} differ in number "
                        "or shape from the checkpoint's. Add the same ones as when it was saved."
                    )
                for parameter, value in zip(others, values, strict=True):
                    parameter.data.copy_(value)
                _set_states(optimizer, dict(zip(others, states, strict=True)))

    def reset(self, optimizer: Optimizer) -> None:
        self.resets += 1
        optimizer.state.clear()
        for saved in self.waiting.values():
            saved["others"] = [[value, {}] for value, _ in saved["others"]]


def unnamed(optimizer: Optimizer, named: Mapping[str, Tensor]) -> list[list[Tensor]]:
    """Each group's parameters that are not among `named`."""
    known = set(map(id, named.values()))
    return [[p for p in group["params"] if id(p) not in known] for group in optimizer.param_groups]


def _set_states(optimizer: Optimizer, states: Mapping[Tensor, dict[str, Any]]) -> None:
    """New rows of a parameter that has grown start with empty state."""
    whole = optimizer.state_dict()
    for index, parameter in enumerate(optimized(optimizer)):
        if state := states.get(parameter):
            whole["state"][index] = {k: _padded(value, parameter) for k, value in state.items()}
    optimizer.load_state_dict(whole)  # It moves them to the devices and types that steps expect.


def _padded(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.ndim == 0 or value.ndim != parameter.ndim:
        return value
    return torch.cat([value, value.new_zeros(len(parameter) - len(value), *value.shape[1:])])
