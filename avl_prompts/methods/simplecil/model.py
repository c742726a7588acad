"""SimpleCIL: the frozen backbone's features, and their mean for each class."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.heads.base import as_head
from avl_prompts.heads.cosine import ClassMeans
from avl_prompts.methods.simplecil import SimpleCILOptions
from avl_prompts.models.prompt_model import PromptModel

if TYPE_CHECKING:
    from avl_prompts.passes import ImageSet


class SimpleCILModel(PromptModel):
    def __init__(self, backbone: FrozenViT, num_classes: int, options: SimpleCILOptions) -> None:
        super().__init__(backbone, ClassMeans(backbone.width, num_classes), options)

    @property
    def uses_query(self) -> bool:  # type: ignore[override]
        return not as_head(self.head).layers

    def read_experience(self, images: "ImageSet") -> None:
        if not self.uses_query:  # The solved head makes its own pass, and replaces the means.
            return
        # The unprompted feature is the query, which later passes over the task then reuse.
        for labels, features in images.map(lambda x: [self.features(x)]):
            self.trained_head.update(features, labels)

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        if layers:
            return super().features(x, layers=layers)
        return self.backbone.embed_and_query(x)[1]
