"""Pretrained weights that nothing can train, copy or save."""

import copy
from typing import Any, Self

from torch import nn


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

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update({id(weight): weight for weight in self.buffers()})
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__dict__, memo))
        return clone
