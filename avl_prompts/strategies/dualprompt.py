"""DualPrompt as an Avalanche strategy."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from avl_prompts.models.dualprompt import DualPromptModel
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions


class DualPrompt(PromptTemplate):
    """DualPrompt (Wang et al., 2022), with its CIFAR-100 settings as defaults.

    Every experience trains the general prefix and an expert of its own. `num_experts` are made
    at the start, and more as they are needed. A training image's query only trains the key, and
    `key_images` saves time by computing it for only so many images of each minibatch.
    `PromptTemplate` describes the other keywords.
    """

    default_epochs = 20

    def __init__(
        self,
        *,
        num_classes: int,
        general_layers: Sequence[int] = (0, 1),
        general_length: int = 5,
        expert_layers: Sequence[int] = (2, 3, 4),
        expert_length: int = 5,
        num_experts: int = 10,
        key_loss_weight: float = 1.0,
        key_images: int | None = None,
        lr: float = 0.0028125,
        train_mb_size: int = 24,
        **options: Unpack[TemplateOptions],
    ) -> None:
        super().__init__(
            build_model=partial(
                DualPromptModel,
                num_classes=num_classes,
                general_layers=general_layers,
                general_length=general_length,
                expert_layers=expert_layers,
                expert_length=expert_length,
                num_experts=num_experts,
                key_loss_weight=key_loss_weight,
                key_images=key_images,
            ),
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )
