"""DualPrompt as an Avalanche strategy."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Unpack

import torch

from avl_prompts.models.dualprompt import DualPromptModel, Keys
from avl_prompts.plugins.stages import random_order, sharded_batches
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions

_KEY_SAMPLES = 256


class DualPrompt(PromptTemplate):
    """DualPrompt (Wang et al., 2022), with its CIFAR-100 settings and solved keys as defaults.

    Every experience trains the general prefix and an expert of its own. `num_experts` are made
    at the start, and more as they are needed. `PAPER` holds the keywords that give the paper's
    method, and `PromptTemplate` describes those not listed here.

    Args:
        keys: "solved" sets each expert's key to the optimum of the key loss, on a sample of its
            task. "learned" trains it on that loss, as the paper does. By default keys are solved,
            unless one of the next two is given or a checkpoint with learned keys is loaded.
        key_loss_weight: The weight of the loss for learned keys. By default 1.
        key_images: Train a learned key on only so many images of each minibatch, which is faster.
    """

    model: DualPromptModel
    default_epochs = 20
    PAPER: Mapping[str, Any] = MappingProxyType({"keys": "learned"})

    def __init__(
        self,
        *,
        num_classes: int,
        general_layers: Sequence[int] = (0, 1),
        general_length: int = 5,
        expert_layers: Sequence[int] = (2, 3, 4),
        expert_length: int = 5,
        num_experts: int = 10,
        keys: Keys | None = None,
        key_loss_weight: float | None = None,
        key_images: int | None = None,
        lr: float = 0.0028125,
        train_mb_size: int = 24,
        **options: Unpack[TemplateOptions],
    ) -> None:
        tunes_loss = key_loss_weight is not None or key_images is not None
        if keys == "solved" and tunes_loss:
            raise ValueError("Solved keys have no loss: leave out key_loss_weight and key_images")
        self._keys_unset = keys is None and not tunes_loss
        super().__init__(
            build_model=partial(
                DualPromptModel,
                num_classes=num_classes,
                general_layers=general_layers,
                general_length=general_length,
                expert_layers=expert_layers,
                expert_length=expert_length,
                num_experts=num_experts,
                keys=keys or ("learned" if tunes_loss else "solved"),
                key_loss_weight=1.0 if key_loss_weight is None else key_loss_weight,
                key_images=key_images,
            ),
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )

    def inherit_defaults(self, saved: dict[str, Any]) -> None:
        if self._keys_unset:
            self.model.settings["keys"] = saved["prompts"]["keys"]

    def check_model_and_optimizer(
        self, reset_optimizer_state: bool | None = None, num_workers: int = 0, **kwargs: Any
    ) -> None:
        super().check_model_and_optimizer(reset_optimizer_state, **kwargs)
        if self.model.solves_keys:  # No training changes a query, so this can come first.
            sample = self.experience.dataset.subset(random_order(self)[:_KEY_SAMPLES])
            queries = [
                shard.gather(self.model.backbone.embed_and_query(x)[1])
                for x, _, shard in sharded_batches(self, sample, num_workers)
            ]
            self.model.solve_key(torch.cat(queries))
