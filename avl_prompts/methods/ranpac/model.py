"""RanPAC: adapters that the first task trains, under a head solved from random features."""

from torch import Tensor

from avl_prompts.backbones.edits import Edits
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.heads.cosine import CosineHead
from avl_prompts.methods.ranpac import RanPACOptions
from avl_prompts.models.blocks import Adapters
from avl_prompts.models.prompt_model import PromptModel


class RanPACModel(PromptModel):
    """The cosine head only trains the adapters. `ClassStatisticsPlugin` adds the solved head."""

    options: RanPACOptions

    def __init__(self, backbone: FrozenViT, num_classes: int, options: RanPACOptions) -> None:
        super().__init__(backbone, CosineHead(backbone.width, num_classes), options)
        self.adapters = Adapters(backbone, options.adapter_width, options.adapter_scale)

    def edits(self, x: Tensor) -> Edits:
        return self.adapters()

    def training_features(self, x: Tensor) -> tuple[Tensor, float]:
        edits = self.adapters(self.options.dropout if self.training else 0.0)
        return self.backbone(self.backbone.embed(x), edits), 0.0
