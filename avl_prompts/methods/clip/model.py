"""CLIP with one image prompt for all tasks, and a learned text context."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from avl_prompts.backbones.clip import ImageProjection, image_tower, load_clip
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.heads.text import TextHead, class_words
from avl_prompts.methods.clip import CLIPOptions
from avl_prompts.models.blocks import uniform_parameter
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.models.protocol import Prompt


class CLIPModel(PromptModel):
    """`backbone` wraps `clip`'s image tower. The features are CLIP's image embeddings."""

    options: CLIPOptions
    growing = (*PromptModel.growing, "head._extra_state", "head.trained._extra_state")

    def __init__(
        self, backbone: FrozenViT, clip: Any, class_names: Sequence[str], options: CLIPOptions
    ) -> None:
        head = TextHead(clip, class_names, options.context, options.context_per, backbone.dtype)
        super().__init__(backbone, head, options)
        self.projection = ImageProjection(clip)
        self.image_prompt: nn.Parameter | None = None
        if (length := options.image_prompt_length) and options.image_prompt_start == "blank":
            self.image_prompt = nn.Parameter(_blank_patches(backbone, length))
        elif length:
            self.image_prompt = uniform_parameter(length, backbone.width)
            self.image_prompt.data /= backbone.width**0.5

    @classmethod
    def build(
        cls, backbone: str | nn.Module, classes: Any, options: Any, dtype: torch.dtype
    ) -> Self:
        class_words(classes)  # This fails before the weights load.
        clip, size, crop = load_clip(backbone), options.image_size, options.test_crop
        frozen = FrozenViT(image_tower(clip), image_size=size, dtype=dtype, test_crop=crop)
        return cls(frozen, clip, classes, options)

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        self.trained_head.begin_experience(classes)

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        pooled = self.backbone(self.backbone.embed(x), prompts=self.image_prompt, layers=layers)
        width = self.backbone.width
        return torch.cat([self.projection(pooled[:, :width]), pooled[:, width:]], dim=1)

    def parameter_groups(self) -> dict[str, float]:
        return {} if self.image_prompt is None else {"image_prompt": self.options.image_lr_scale}

    def learned_parameters(self) -> int:
        head = self.trained_head
        template = head.contexts[0].numel() if head.context_per == "task" else 0
        return super().learned_parameters() - template

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        self.trained_head.forget_tasks()
        # Classes that the checkpoint lacks keep their fresh contexts.
        own = {name: value for name, value in self.state_dict().items() if ".contexts." in name}
        super().restore({**own, **weights})

    def prompt_parameters(self) -> Iterator[Prompt]:
        """The text context is not listed: freezing it already protects earlier classes."""
        if self.image_prompt is not None:
            yield Prompt("image_prompt", self.image_prompt)

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self.image_prompt is not None:
            yield "image_prompt", self.backbone.patches(self.backbone.embed(x))
            yield "image_prompt", self.image_prompt


def _blank_patches(backbone: FrozenViT, count: int) -> Tensor:
    """A grey image's tokens at evenly spaced positions. Noise lets any repeats grow apart."""
    grey = torch.full((1, 3, *backbone.preprocess.size), 128, dtype=torch.uint8)
    patches = backbone.patches(backbone.embed(grey))[0].float()
    chosen = patches[torch.linspace(0, len(patches) - 1, count).round().long()]
    return chosen + 0.01 * chosen.std() * torch.randn_like(chosen)
