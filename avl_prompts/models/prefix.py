"""Learned key/value prefixes for a set of layers."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from avl_prompts.backbones.block import Prefix
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_counts
from avl_prompts.models.base import uniform_parameter
from avl_prompts.protocol import Prompt


class Prefixes(nn.Module):
    """One prefix per layer in `lengths`. A length counts keys and values each."""

    def __init__(self, backbone: FrozenViT, lengths: Mapping[int, int]) -> None:
        super().__init__()
        backbone.check_layers(lengths)
        check_counts(**{f"the prefix length in layer {i}": n for i, n in lengths.items()})
        self.layers = tuple(lengths)
        shapes = [(backbone.heads, length, backbone.head_dim) for length in lengths.values()]
        self.k = nn.ParameterList(uniform_parameter(*shape) for shape in shapes)
        self.v = nn.ParameterList(uniform_parameter(*shape) for shape in shapes)

    def forward(self) -> dict[int, Prefix]:
        return dict(zip(self.layers, map(Prefix, self.k, self.v), strict=True))

    def prompt_parameters(self) -> Iterator[Prompt]:
        for layer, prefix in self().items():
            yield Prompt(f"layer{layer}.keys", prefix.keys, "prefix_keys")
            yield Prompt(f"layer{layer}.values", prefix.values, "prefix_values")


def prefix_activations(
    backbone: FrozenViT, x: Tensor, prefixes: Mapping[int, Prefix]
) -> Iterator[tuple[str, Tensor]]:
    """What the spaces of `Prefixes.prompt_parameters` meet: queries, and attention weights."""
    for layer, queries, weights in backbone.prefix_activations(backbone.embed(x), prefixes):
        yield f"layer{layer}.keys", queries
        yield f"layer{layer}.values", weights
