"""Pretrained weights that nothing can train, copy or save."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn


class Frozen(nn.Module):
    """Always in evaluation mode. After `freeze`, the weights are buffers outside the state dict.

    Optimizers, EWC and checkpoints then never see them, and deep copies (LwF's, say) share them.
    """

    def freeze(self) -> None:
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)
        self.eval()

    def cast(self, dtype: torch.dtype) -> None:
        """Give that format to the weights that do nearly all the computing."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False) if self.training else self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update({id(weight): weight for weight in self.buffers()})
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__dict__, memo))
        return clone


def probe_image(*shape: int) -> Tensor:
    """A fixed batch of one prepared image, on which two models can be compared."""
    return torch.arange(math.prod(shape)).float().sin().view(1, *shape)
