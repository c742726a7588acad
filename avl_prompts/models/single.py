"""One prefix shared by all tasks, with no query pass."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.models.base import PromptModel
from avl_prompts.models.prefix import Prefixes, prefix_activations
from avl_prompts.protocol import Prompt


class SinglePromptModel(PromptModel):
    def __init__(self, backbone: FrozenViT, num_classes: int, lengths: Mapping[int, int]) -> None:
        super().__init__(backbone, num_classes)
        self.prompt = Prefixes(backbone, lengths)

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:
        return self.backbone(self.backbone.embed(x), prefixes=self.prompt())

    def prompt_parameters(self) -> Iterator[Prompt]:
        return self.prompt.prompt_parameters()

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        return prefix_activations(self.backbone, x, self.prompt())
