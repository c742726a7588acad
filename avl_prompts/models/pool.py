"""L2P's pool: prompts that an image picks by the similarity of its query to their keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.models.blocks import uniform_parameter


def cosine_distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Return one minus the cosine, as (queries, keys)."""
    return 1 - F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).T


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
