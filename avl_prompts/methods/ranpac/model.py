"""RanPAC: adapters that the first task trains, under a head solved from random features."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.edits import Edit
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.heads.cosine import CosineHead
from avl_prompts.methods.ranpac import RanPACOptions
from avl_prompts.models.prompt_model import PromptModel


class Adapter(nn.Module):
    """A bottleneck beside a block's MLP. It starts with no effect."""

    def __init__(self, width: int, options: RanPACOptions) -> None:
        super().__init__()
        self.scale = options.adapter_scale
        self.down = nn.Linear(width, options.adapter_width)
        self.up = nn.Linear(options.adapter_width, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, dropout: float = 0.0) -> Tensor:
        return self.scale * self.up(F.dropout(self.down(tokens).relu(), dropout))


class RanPACModel(PromptModel):
    """The cosine head only trains the adapters. `ClassStatisticsPlugin` adds the solved head."""

    options: RanPACOptions

    def __init__(self, backbone: FrozenViT, num_classes: int, options: RanPACOptions) -> None:
        super().__init__(backbone, CosineHead(backbone.width, num_classes), options)
        self.adapters = nn.ModuleList(
            Adapter(backbone.width, options) for _ in range(backbone.depth)
        )

    def edits(self, x: Tensor, dropout: float = 0.0) -> dict[int, Edit]:
        adapters = (partial(adapter, dropout=dropout) for adapter in self.adapters)
        return {layer: Edit(adapter=adapter) for layer, adapter in enumerate(adapters)}

    def training_features(self, x: Tensor) -> tuple[Tensor, float]:
        edits = self.edits(x, self.options.dropout if self.training else 0.0)
        return self.backbone(self.backbone.embed(x), edits), 0.0
