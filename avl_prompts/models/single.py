"""One prefix shared by all tasks, with no query pass."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_positive
from avl_prompts.models.base import PromptModel
from avl_prompts.models.prefix import Prefixes, prefix_activations
from avl_prompts.protocol import Prompt


class SinglePromptModel(PromptModel):
    def __init__(
        self,
        backbone: FrozenViT,
        num_classes: int,
        lengths: Mapping[int, int],
        temperature: float = 1.0,
        first_task_only: bool = False,
    ) -> None:
        super().__init__(backbone, num_classes)
        check_positive(temperature=temperature)
        self.settings = {
            "lengths": dict(lengths),
            "temperature": temperature,
            "first_task_only": first_task_only,
        }
        self.needs_boundaries = "first_task_only=True" if first_task_only else None
        self.temperature = temperature
        self.first_task_only = first_task_only
        self.experiences = 0
        self.prompt = Prefixes(backbone, lengths)

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        if self.first_task_only and self.experiences:
            self.prompt.requires_grad_(False).zero_grad()
        self.experiences += 1

    def training_logits(self, features: Tensor) -> Tensor:
        return super().training_logits(features) / self.temperature

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.experiences)

    def set_extra_state(self, state: Tensor) -> None:
        self.experiences = int(state)

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:
        return self.backbone(self.backbone.embed(x), prefixes=self.prompt())

    def prompt_parameters(self) -> Iterator[Prompt]:
        return self.prompt.prompt_parameters()

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        return prefix_activations(self.backbone, x, self.prompt())
