"""The model of a method whose backbone trains."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from avl_prompts.backbones.tuned import TunedViT
from avl_prompts.models.prompt_model import PromptModel


class TunedModel(PromptModel):
    """The base class of a model whose backbone's own weights train, and which has no prompts.

    `backbone` is a `TunedViT`, whose weights are parameters of the model and go into checkpoints.
    """

    backbone: TunedViT  # type: ignore[assignment]

    @classmethod
    def build(
        cls, backbone: str | nn.Module, classes: Any, options: Any, dtype: torch.dtype
    ) -> Self:
        if cls.edits is not PromptModel.edits or cls.tokens is not PromptModel.tokens:
            raise ValueError(f"{cls.__name__} trains its backbone, so it takes no edits or tokens")
        size, crop = options.image_size, options.test_crop
        tuned: Any = TunedViT(backbone, image_size=size, dtype=dtype, test_crop=crop)
        return cls(tuned, classes, options)

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self.backbone(x)
