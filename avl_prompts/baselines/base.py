"""Put one of Avalanche's strategies under the rules of the prompt methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from avl_prompts import distributed
from avl_prompts.config.baselines import BaselineOptions
from avl_prompts.models.tuned import TunedModel, TunedViT
from avl_prompts.training.base import Strategy
from avl_prompts.training.keywords import avalanche_keywords
from avl_prompts.training.seen_classes import TaskLoss


class Baseline(Strategy):
    """Fine-tunes the whole backbone, by the Avalanche strategy that follows it among the bases."""

    Options: ClassVar[type[BaselineOptions]] = BaselineOptions
    options: BaselineOptions
    _cut_short = False

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        distributed.shard_of(self)
        size, crop = self.options.image_size, self.options.test_crop
        vit = TunedViT(backbone, image_size=size, dtype=dtype, test_crop=crop)
        vit.preprocess.follow(self.options)
        return TunedModel(vit, classes).to(self.device)

    def template_keywords(self) -> dict[str, Any]:
        """The method's own options go to Avalanche's class under their names."""
        own = self.Options.specs().keys() - BaselineOptions.specs().keys()
        keywords = {k: getattr(self.options, k) for k in own & avalanche_keywords(type(self))}
        loss = TaskLoss(self.classes) if self.options.masked_loss else nn.CrossEntropyLoss()
        return keywords | {"model": self.network, "criterion": loss}

    def forward(self) -> torch.Tensor:
        if not self.is_training:
            return self._masked_logits(self.model(self.mb_x))
        with self.network.backbone.keeping_patches(self.options.keep_patches):
            return self.model(self.mb_x)

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        """A copy of the backbone and its optimizer, to go back to, would double the memory."""
        if self._cut_short:
            raise RuntimeError(
                f"An earlier call of train stopped part-way through an experience, which "
                f"{type(self).__name__} cannot take back. Build a new strategy."
            )
        yield

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._cut_short = True
        if not self.online:
            self.classes.add(self._labels.pop(0), self.experience)
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        self._cut_short = False
