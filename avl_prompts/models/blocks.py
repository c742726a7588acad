"""Learned parts to build a prompt model from."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.blocks import site_shape
from avl_prompts.backbones.edits import Edit, Edits, LowRank, Prefix, Site
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_choice, check_counts
from avl_prompts.models.protocol import Prompt


def uniform_parameter(*shape: int) -> nn.Parameter:
    """Return a parameter that is uniform in [-1, 1], like L2P's first prompts and keys."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


def cosine_distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Return one minus the cosine, as (queries, keys)."""
    return 1 - F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).T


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
        ups = [*self.up]
        for shape in dict.fromkeys(up.shape for up in ups):  # One operation scales all of a shape.
            alike = [i for i, up in enumerate(ups) if up.shape == shape]
            for i, up in zip(alike, self.scale * torch.stack([ups[i] for i in alike]), strict=True):
                ups[i] = up
        for (layer, site), down, up in zip(self.places, self.down, ups, strict=True):
            changes.setdefault(layer, {})[site] = LowRank(down, up)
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


class LayerTokens(nn.Module):
    """Learned prompt tokens for some of the backbone's layers. Calling it returns `Edits`.

    Args:
        backbone: The backbone that the tokens are for.
        lengths: The number of tokens by layer.
    """

    def __init__(self, backbone: FrozenViT, lengths: Mapping[int, int]) -> None:
        super().__init__()
        backbone.check_layers(lengths)
        check_counts(**{f"the number of tokens in layer {i}": n for i, n in lengths.items()})
        self.layers = tuple(lengths)
        self.tokens = nn.ParameterList(
            uniform_parameter(n, backbone.width) for n in lengths.values()
        )

    def forward(self) -> Edits:
        return Edits({i: Edit(tokens=own) for i, own in zip(self.layers, self.tokens, strict=True)})

    def prompt_parameters(self) -> Iterator[Prompt]:
        for layer, tokens in zip(self.layers, self.tokens, strict=True):
            yield Prompt(f"layer{layer}.tokens", tokens)
            yield Prompt(f"layer{layer}.token_weights", tokens, "token_weights")


class Adapters(nn.ModuleList):
    """A bottleneck beside the MLP of every layer, with no effect at first. It returns `Edits`.

    Call it with a `dropout` rate for the bottleneck in training, and without one otherwise.

    Args:
        backbone: The backbone that the adapters are for.
        width: The width of each bottleneck.
        scale: The factor on each adapter's output.
    """

    def __init__(self, backbone: FrozenViT, width: int, scale: float = 0.1) -> None:
        check_counts(width=width)
        super().__init__(_Adapter(backbone.width, width, scale) for _ in range(backbone.depth))

    def forward(self, dropout: float = 0.0) -> Edits:
        return Edits({i: Edit(adapter=partial(own, dropout=dropout)) for i, own in enumerate(self)})


class _Adapter(nn.Module):
    def __init__(self, outer: int, inner: int, scale: float) -> None:
        super().__init__()
        self.down, self.up, self.scale = nn.Linear(outer, inner), nn.Linear(inner, outer), scale
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, dropout: float) -> Tensor:
        return self.scale * self.up(F.dropout(self.down(tokens).relu(), dropout))


class PromptPool(nn.Module):
    """L2P's pool, from which an image picks the prompts whose keys are nearest to its query.

    With `diversify`, training scales each key's distance by its use in earlier experiences.
    """

    uses: Tensor
    earlier_uses: Tensor

    def __init__(self, width: int, size: int, top_k: int, length: int, diversify: bool) -> None:
        super().__init__()
        self.top_k = top_k
        self.diversify = diversify
        self.prompts = uniform_parameter(size, length, width)
        self.keys = uniform_parameter(size, width)
        self.register_buffer("uses", torch.zeros(size, dtype=torch.long))
        self.register_buffer("earlier_uses", torch.zeros(size, dtype=torch.long))

    def begin_experience(self) -> None:
        self.earlier_uses.copy_(self.uses)

    def selection(self, queries: Tensor) -> Tensor:
        distances = cosine_distances(queries, self.keys)
        chosen = self._cheapest(distances)
        return torch.zeros_like(distances, dtype=torch.bool).scatter(1, chosen, True)

    def forward(self, queries: Tensor, learning: bool = False) -> tuple[Tensor, Tensor]:
        """Return the tokens as (batch, top_k * length, width), and the summed key distances."""
        distances = cosine_distances(queries, self.keys)
        cost = distances.detach()
        if learning and self.diversify:
            cost = cost * (self.earlier_uses + 1)  # The 1 keeps unused keys ranked by distance.
        chosen = self._cheapest(cost)
        if learning and self.training:  # A plugin's pass in evaluation mode is not counted.
            self.uses += (
                torch.zeros_like(cost, dtype=torch.bool).scatter_(1, chosen, True).sum(dim=0)
            )
        # Unlike indexing, an embedding lookup sums its gradient in a fixed order.
        tokens = F.embedding(chosen, self.prompts.flatten(1)).flatten(1)
        return tokens.unflatten(1, (-1, self.keys.shape[1])), distances.gather(1, chosen).sum(1)

    def _cheapest(self, cost: Tensor) -> Tensor:
        return cost.topk(self.top_k, largest=False).indices


class PerTask(nn.Module):
    """Holds one module for each task, of which only the latest trains. Iterate over it for all.

    Loading a state dict restores its number of tasks.

    Args:
        first: The first task's module. Each later task gets a copy of it.
    """

    def __init__(self, first: nn.Module) -> None:
        super().__init__()
        self.tasks = nn.ModuleList([first])
        self.begun = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)

    def begin_task(self, new: nn.Module | None = None) -> Any:
        """Freeze the earlier tasks' modules, and return the new task's.

        After the first task that is `new`, which must have the first module's form, or else a copy
        of the first module for you to initialise.
        """
        if self.begun:
            self.requires_grad_(False).zero_grad()
            self.tasks.append(copy.deepcopy(self.tasks[0]))
            if new is not None:
                self.tasks[-1].load_state_dict(new.state_dict())
        self.begun += 1
        return self.tasks[-1].requires_grad_(True)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.begun)

    def set_extra_state(self, state: Tensor) -> None:
        self.begun = int(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        count = max(int(state.get(f"{prefix}_extra_state", self.begun)), 1)
        del self.tasks[count:]
        self.tasks.extend([copy.deepcopy(self.tasks[0]) for _ in range(count - len(self.tasks))])
        super()._load_from_state_dict(state, prefix, *others)
