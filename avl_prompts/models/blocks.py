"""Learned parts to build a prompt model from. Each lists its own prompts for the plugins."""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import torch
from torch import Tensor, nn

from avl_prompts.backbones.block import site_shape
from avl_prompts.backbones.edits import Edit, Edits, LowRank, Prefix, Site
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_choice, check_counts
from avl_prompts.models.protocol import Prompt


def uniform_parameter(*shape: int) -> nn.Parameter:
    """A parameter that is uniform in [-1, 1], as L2P and DualPrompt start their prompts and
    keys."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


class Prefixes(nn.Module):
    """Learned key/value prefixes for some of the backbone's layers. Calling it returns `Edits`.

    Args:
        backbone: The backbone that the prefixes are for.
        lengths: The prefix's length by layer. A length of 5 is five keys and five values.
        pool_size: Give each layer this many prefixes. The call then takes weights of the shape
            (batch, pool_size), and each image gets its weighted sum of them.
    """

    def __init__(
        self, backbone: FrozenViT, lengths: Mapping[int, int], pool_size: int | None = None
    ) -> None:
        super().__init__()
        backbone.check_layers(lengths)
        check_counts(**{f"the prefix length in layer {i}": n for i, n in lengths.items()})
        check_counts(pool_size=pool_size)
        self.layers, self.pool = tuple(lengths), () if pool_size is None else (pool_size,)
        shapes = [(*self.pool, backbone.heads, n, backbone.head_dim) for n in lengths.values()]
        self.k = nn.ParameterList(uniform_parameter(*shape) for shape in shapes)
        self.v = nn.ParameterList(uniform_parameter(*shape) for shape in shapes)

    def forward(self, weights: Tensor | None = None) -> Edits:
        if (weights is None) == bool(self.pool):
            raise ValueError("Pass weights to Prefixes if, and only if, it has a pool_size")
        keys, values = (
            own if weights is None else [torch.tensordot(weights, pool, 1) for pool in own]
            for own in (self.k, self.v)
        )
        return Edits(zip(self.layers, map(Edit, map(Prefix, keys, values)), strict=True))

    def prompt_parameters(self) -> Iterator[Prompt]:
        for layer, keys, values in zip(self.layers, self.k, self.v, strict=True):
            yield Prompt(f"layer{layer}.keys", keys, "prefix_keys")
            yield Prompt(f"layer{layer}.values", values, "prefix_values")


class LowRankChanges(nn.Module):
    """Learned LoRA changes to the backbone's linear maps. Calling it returns `Edits`.

    The changes start at zero.

    Args:
        backbone: The backbone that the changes are for.
        layers: The layers to change.
        rank: The rank of each change.
        sites: The maps to change in each layer: "q", "k", "v", "proj", "fc1" or "fc2".
        scale: The factor on each change.
    """

    def __init__(
        self,
        backbone: FrozenViT,
        layers: Iterable[int],
        rank: int,
        sites: Iterable[Site] = ("k", "v"),
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        sites, self.scale = tuple(sites), scale
        self.places = [(layer, site) for layer in layers for site in sites]
        backbone.check_layers({layer for layer, _ in self.places})
        check_counts(rank=rank)
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for layer, site in self.places:
            check_choice("a site", site, get_args(Site))
            inputs, outputs = site_shape(backbone.vit.blocks[layer], site)
            self.down.append(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
            self.up.append(torch.zeros(outputs, rank))

    def forward(self) -> Edits:
        changes: dict[int, dict[Site, LowRank]] = {}
        for (layer, site), down, up in zip(self.places, self.down, self.up, strict=True):
            changes.setdefault(layer, {})[site] = LowRank(down, self.scale * up)
        return Edits({layer: Edit(low_rank=own) for layer, own in changes.items()})

    def prompt_parameters(self) -> Iterator[Prompt]:
        for (layer, site), down in zip(self.places, self.down, strict=True):
            yield Prompt(f"layer{layer}.{site}", down, "input_factor")


class PromptTokens(nn.Module):
    """`length` learned tokens that join each image's own. Calling it returns them."""

    def __init__(self, backbone: FrozenViT, length: int) -> None:
        super().__init__()
        check_counts(length=length)
        self.tokens = uniform_parameter(length, backbone.width)

    def forward(self) -> Tensor:
        return self.tokens

    def prompt_parameters(self) -> Iterator[Prompt]:
        yield Prompt("tokens", self.tokens)
