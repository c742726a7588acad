"""SLCA: the whole backbone trains, far more slowly than the head."""

from typing import Any

from torch import nn

from avl_prompts import TunedModel
from avl_prompts.methods.slca import SLCAOptions


class SLCAModel(TunedModel):
    """The final normalisation starts afresh. The alignment is the plugin's."""

    options: SLCAOptions

    def __init__(self, backbone: Any, num_classes: int, options: SLCAOptions) -> None:
        super().__init__(backbone, num_classes, options)
        last = "norm" if isinstance(backbone.vit.fc_norm, nn.Identity) else "fc_norm"
        backbone.vit.set_submodule(last, nn.LayerNorm(backbone.width))

    def parameter_groups(self) -> dict[str, float]:
        return {"backbone": self.options.backbone_lr_scale}
