"""What a method may change in a layer of the frozen backbone, for one pass."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Site = Literal["q", "k", "v", "proj", "fc1", "fc2"]
"""A block's linear maps: attention's queries, keys, values and output, and the MLP's two."""


class Prefix(NamedTuple):
    """Extra attention keys and values for one layer, each of the shape (heads, length, head_dim).

    With a leading batch dimension, each image has its own prefix.
    """

    keys: Tensor
    values: Tensor

    def for_images(self, images: slice) -> "Prefix":
        return Prefix(*(part[images] if part.ndim == 4 else part for part in self))


class LowRank(NamedTuple):
    """A change `up @ down` that is added to the weight of a linear map.

    `down` has the shape (rank, inputs), and `up` has (outputs, rank). With a leading batch
    dimension, each image has its own change.
    """

    down: Tensor
    up: Tensor

    def for_images(self, images: slice) -> "LowRank":
        return LowRank(*(part[images] if part.ndim == 3 else part for part in self))


class Edit(NamedTuple):
    """The changes to one layer of the backbone, for one forward pass.

    Attributes:
        prefix: Extra attention keys and values.
        low_rank: Changes to linear maps, by site: "q", "k", "v", "proj", "fc1" or "fc2".
        adapter: A function that runs beside the MLP. It gets the tokens after attention in fp32,
            and its output is added to the layer's. It may be called on any part of a batch.
        tokens: Prompt tokens, as (length, width) or (batch, length, width). They join the layer's
            input, and their own outputs are dropped, as in deep visual prompt tuning.
    """

    prefix: Prefix | None = None
    low_rank: Mapping[Site, LowRank] = {}
    adapter: Callable[[Tensor], Tensor] | None = None
    tokens: Tensor | None = None

    def for_images(self, images: slice) -> "Edit":
        low_rank = {site: change.for_images(images) for site, change in self.low_rank.items()}
        tokens = self.tokens if self.tokens is None or self.tokens.ndim < 3 else self.tokens[images]
        return Edit(self.prefix and self.prefix.for_images(images), low_rank, self.adapter, tokens)


NO_EDIT = Edit()


class Edits(dict[int, Edit]):
    """A dictionary from a layer's index to its `Edit`.

    `first | second` combines two sets of changes, also where they share a layer. Two changes to the
    same part of a layer raise `ValueError`.
    """

    def __or__(self, other: Mapping[int, Edit]) -> "Edits":  # type: ignore[override]
        joined = Edits(self)
        for layer, new in other.items():
            old = self.get(layer, NO_EDIT)
            parts = {k: v for k, v in new._asdict().items() if v is not None and k != "low_rank"}
            if any(getattr(old, k) is not None for k in parts) or {*old.low_rank} & {*new.low_rank}:
                raise ValueError(f"Two edits change the same part of layer {layer}")
            joined[layer] = old._replace(low_rank={**old.low_rank, **new.low_rank}, **parts)
        return joined

    def __ior__(self, other: Mapping[int, Edit]) -> "Edits":  # type: ignore[override]
        self.update(self | other)
        return self


def cast_edits(edits: Mapping[int, Edit], dtype: torch.dtype) -> Mapping[int, Edit]:
    """Convert the prefixes and low-rank changes, with one operation for all tensors of a shape."""
    alike: dict[Any, list[Tensor]] = {}
    for edit in edits.values():
        for pair in (edit.prefix or (), *edit.low_rank.values()):
            for tensor in pair:
                if tensor.dtype != dtype:
                    alike.setdefault((tensor.shape, tensor.requires_grad), []).append(tensor)
    if not alike:
        return edits
    cast = {key: list(torch.stack(own).to(dtype).unbind()) for key, own in alike.items()}

    def converted(pair: Any) -> Any:
        own = [t if t.dtype == dtype else cast[t.shape, t.requires_grad].pop(0) for t in pair]
        return type(pair)(*own)

    return {
        layer: Edit(
            edit.prefix and converted(edit.prefix),
            {site: converted(change) for site, change in edit.low_rank.items()},
            edit.adapter,
            edit.tokens,
        )
        for layer, edit in edits.items()
    }
