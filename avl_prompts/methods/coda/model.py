"""CODA-Prompt: an image's prefix is a weighted sum of components, of which each task adds some."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.edits import Edit, Edits, Prefix
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.methods.coda import CODAOptions
from avl_prompts.models.blocks import PerTask, Prefixes
from avl_prompts.models.prompt_model import PromptModel


class Components(nn.Module):
    """One task's share. In each layer, a component has a prefix, a key and an attention vector."""

    def __init__(self, backbone: FrozenViT, options: CODAOptions) -> None:
        super().__init__()
        count = options.pool_size // options.num_tasks
        self.prefixes = Prefixes(backbone, dict.fromkeys(options.layers, options.length), count)
        self.keys = nn.Parameter(torch.zeros(len(options.layers), count, backbone.width))
        self.attention = nn.Parameter(torch.zeros_like(self.keys))

    def vectors(self, index: int) -> list[list[Tensor]]:
        """For one layer, the three kinds of vector. Keys and values together are one prefix."""
        prefix = [self.prefixes.k[index], self.prefixes.v[index]]
        return [[self.keys[index]], [self.attention[index]], prefix]


class CODAModel(PromptModel):
    options: CODAOptions
    uses_query = True

    def __init__(self, backbone: FrozenViT, num_classes: int, options: CODAOptions) -> None:
        super().__init__(backbone, num_classes, options)
        self.components = PerTask(Components(backbone, options))
        self._start_latest()

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        self.components.begin_task()
        if self.components.begun > 1:
            self._start_latest()

    def edits(self, x: Tensor) -> Edits:
        """A component's weight is the cosine between its key and the query times its attention."""
        queries, tasks = self.backbone.embed_and_query(x)[1], list(self.components)
        keys = F.normalize(torch.cat([task.keys for task in tasks], dim=1), dim=-1)
        attention = torch.cat([task.attention for task in tasks], dim=1)
        lengths = (queries.square() @ attention.square().mT).clamp(min=1e-24).sqrt()
        weights, edits = queries @ (attention * keys).mT / lengths, Edits()
        for index, layer in enumerate(self.options.layers):
            pools = zip(*(task.vectors(index)[2] for task in tasks), strict=True)
            parts = (torch.tensordot(weights[index], torch.cat(pool), 1) for pool in pools)
            edits[layer] = Edit(Prefix(*parts))
        return edits

    @torch.no_grad()
    def _start_latest(self) -> None:
        for index in range(len(self.options.layers)):
            for kind in zip(*(task.vectors(index) for task in self.components), strict=True):
                *earlier, own = (
                    torch.cat([p.flatten(1) for p in parts], 1).cpu() for parts in kind
                )
                new = _orthonormal_rows(torch.cat([own[:0], *earlier]), len(own))
                for part, values in zip(kind[-1], new.chunk(len(kind[-1]), dim=1), strict=True):
                    part.copy_(values.reshape(part.shape))


def _orthonormal_rows(earlier: Tensor, count: int) -> Tensor:
    """Gaussian rows of length 1, orthogonal to `earlier` and to each other while there is room."""
    rows = F.normalize(torch.randn(count, earlier.shape[1]))
    fresh = torch.linalg.qr(torch.cat([earlier, rows]).double().T).Q.T[len(earlier) :]
    rows[: len(fresh)] = fresh
    return rows
