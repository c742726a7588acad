"""Give an optimizer the parameters that were made after it."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def add_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Add the trainable ones that it lacks.

    They join the first group rather than a new one, which a rate scheduler would not know.
    """
    groups = optimizer.param_groups
    known = {id(parameter) for group in groups for parameter in group["params"]}
    groups[0]["params"].extend(p for p in parameters if p.requires_grad and id(p) not in known)
