"""A method of your own: a prefix in the first two layers, and low-rank changes in the others.

docs/guides/own-method.md explains each part. To train it on a CPU:

    avl-prompts run strategies/own_method.py:MyMethod --data digits --preset small --out runs/own
"""

from dataclasses import dataclass

from torch import Tensor

from avl_prompts import (
    Edits,
    FrozenViT,
    LowRankChanges,
    Prefixes,
    PromptModel,
    PromptOptions,
    PromptTemplate,
)


@dataclass(frozen=True, kw_only=True)
class MyOptions(PromptOptions):
    length: int = 5
    """The length of the prefix in each of the first two layers."""
    rank: int = 4
    """The rank of the changes to the other layers' keys and values."""
    penalty: float = 0.01
    """The weight of the loss that keeps those changes small."""
    lr: float = 0.005


class MyModel(PromptModel):
    def __init__(self, backbone: FrozenViT, num_classes: int, options: MyOptions) -> None:
        super().__init__(backbone, num_classes, options)
        self.prefixes = Prefixes(backbone, {0: options.length, 1: options.length})
        self.changes = LowRankChanges(backbone, range(2, backbone.depth), options.rank)

    def edits(self, x: Tensor) -> Edits:
        return self.prefixes() | self.changes()

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        size = sum(up.square().sum() for up in self.changes.up)
        return self.features(x), self.options.penalty * size


class MyMethod(PromptTemplate):
    Options = MyOptions
    Model = MyModel
    replayable = True
