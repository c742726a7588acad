"""Earlier values of a model's parameters, to stand in for its own."""

import torch
from torch import Tensor, nn

Version = dict[str, Tensor]
"""Parameters by name. Empty is the model as it is."""


def current_version(model: nn.Module, head: str) -> Version:
    """A copy of the trainable parameters outside the head."""
    return {
        name: parameter.detach().clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not name.startswith(f"{head}.")
    }


def has_moved(model: nn.Module, version: Version) -> bool:
    return not all(torch.equal(value, model.get_parameter(name)) for name, value in version.items())


def grown(saved: Tensor, current: Tensor) -> Tensor:
    """`saved` on the device of `current`, followed by any further rows of that."""
    saved = saved.to(current.device)
    return torch.cat([saved, current.detach()[len(saved) :]]) if saved.ndim else saved
