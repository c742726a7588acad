"""What a method may change in a layer of the frozen backbone, for one pass."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

Site = Literal["q", "k", "v", "proj", "fc1", "fc2"]
"""A block's linear maps: attention's queries, keys, values and output, and the MLP's two."""


class Prefix(NamedTuple):
    """Extra attention keys and values, each (heads, length, head_dim).

    With a leading batch dimension, each image has its own.
    """

    keys: Tensor
    values: Tensor

    def of(self, images: slice) -> "Prefix":
        return Prefix(*(part[images] if part.ndim == 4 else part for part in self))


class LowRank(NamedTuple):
    """Adds `up @ down` to a linear map's weight: (outputs, rank) times (rank, inputs).

    With a leading batch dimension, each image has its own.
    """

    down: Tensor
    up: Tensor

    def of(self, images: slice) -> "LowRank":
        return LowRank(*(part[images] if part.ndim == 3 else part for part in self))


class Edit(NamedTuple):
    """The changes to one layer.

    `adapter` runs beside the MLP. It gets the tokens after attention in fp32, and its output is
    added to the layer's. It may be given any part of a batch.
    """

    prefix: Prefix | None = None
    low_rank: Mapping[Site, LowRank] = {}
    adapter: Callable[[Tensor], Tensor] | None = None

    def of(self, images: slice) -> "Edit":
        low_rank = {site: change.of(images) for site, change in self.low_rank.items()}
        return Edit(self.prefix and self.prefix.of(images), low_rank, self.adapter)


NO_EDIT = Edit()


class Edits(dict[int, Edit]):
    """By layer. `first | second` holds both sets of changes, also where they share a layer."""

    def __or__(self, other: Mapping[int, Edit]) -> "Edits":  # type: ignore[override]
        joined = Edits(self)
        for layer, new in other.items():
            old = self.get(layer, NO_EDIT)
            two_adapters = old.adapter is not None and new.adapter is not None
            if (old.prefix and new.prefix) or two_adapters or {*old.low_rank} & {*new.low_rank}:
                raise ValueError(f"Two edits change the same part of layer {layer}")
            adapter = new.adapter if old.adapter is None else old.adapter
            joined[layer] = Edit(
                old.prefix or new.prefix, {**old.low_rank, **new.low_rank}, adapter
            )
        return joined

    def __ior__(self, other: Mapping[int, Edit]) -> "Edits":  # type: ignore[override]
        self.update(self | other)
        return self
