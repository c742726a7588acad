"""Learning to Prompt as an Avalanche strategy."""

from functools import partial
from typing import Unpack

from torch import Tensor

from avl_prompts.models.l2p import L2PModel
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions


class L2P(PromptTemplate):
    """Learning to Prompt (Wang et al., 2022), with its CIFAR-100 settings as defaults.

    Each image picks `top_k` of `pool_size` prompts, each `prompt_length` tokens long. With
    `diversify`, training steers away from the prompts that earlier experiences used most.
    `PromptTemplate` describes the other keywords.
    """

    model: L2PModel
    default_epochs = 5

    def __init__(
        self,
        *,
        num_classes: int,
        pool_size: int = 10,
        top_k: int = 5,
        prompt_length: int = 5,
        key_loss_weight: float = 0.1,
        diversify: bool = False,
        lr: float = 0.001875,
        train_mb_size: int = 16,
        **options: Unpack[TemplateOptions],
    ) -> None:
        super().__init__(
            build_model=partial(
                L2PModel,
                num_classes=num_classes,
                pool_size=pool_size,
                top_k=top_k,
                prompt_length=prompt_length,
                key_loss_weight=key_loss_weight,
                diversify=diversify,
            ),
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )

    def forward(self) -> Tensor:
        if self.shard.ranks == 1 or not self.model.training:
            return super().forward()
        uses = self.model.pool.uses  # Each process counts its own images' picks.
        before = uses.clone()
        logits = super().forward()
        uses.copy_(before + self.shard.sum(uses - before))
        return logits
