"""SD-LoRA: each task adds a low-rank direction, and trains the magnitudes of all so far."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts import Edit, FrozenViT, LowRank, LowRankChanges, PerTask, PromptModel
from avl_prompts.methods.sdlora import SDLoRAOptions


class Direction(nn.Module):
    """One task's factors in every layer, and the magnitude that they share."""

    def __init__(self, backbone: FrozenViT, options: SDLoRAOptions) -> None:
        super().__init__()
        self.factors = LowRankChanges(backbone, range(backbone.depth), options.rank, ("q", "v"))
        self.magnitude = nn.Parameter(torch.tensor(options.magnitude))


class SDLoRAModel(PromptModel):
    options: SDLoRAOptions

    def __init__(self, backbone: FrozenViT, num_classes: int, options: SDLoRAOptions) -> None:
        super().__init__(backbone, num_classes, options)
        nn.init.kaiming_uniform_(self.head.weight, nonlinearity="linear")
        self.directions = PerTask(Direction(backbone, options))

    @torch.no_grad()
    def begin_experience(self, classes: Collection[int] = ()) -> None:
        self.directions.begin_task(Direction(self.backbone, self.options))
        for earlier in [*self.directions][:-1]:
            earlier.magnitude.requires_grad_(True)
            if self.options.restart:
                earlier.magnitude.fill_(self.options.magnitude)
                for factor in earlier.factors.parameters():
                    factor /= factor.norm().clamp(min=1e-30)

    def edits(self, x: Tensor) -> dict[int, Edit]:
        """The tasks' changes add up, as one change whose rank is the sum of theirs."""
        tasks = [direction.factors for direction in self.directions]
        magnitudes = torch.stack([direction.magnitude for direction in self.directions])
        scales = magnitudes.repeat_interleave(self.options.rank)[:, None]
        edits: dict[int, Any] = {layer: {} for layer in range(self.backbone.depth)}
        for index, (layer, site) in enumerate(tasks[0].places):
            down = scales * torch.cat([task.down[index] for task in tasks])
            edits[layer][site] = LowRank(down, torch.cat([task.up[index] for task in tasks], dim=1))
        return {layer: Edit(low_rank=own) for layer, own in edits.items()}
