"""Load and prepare minibatches, and mask the logits of the classes that do not count."""

from typing import TYPE_CHECKING, Any

import torch
from avalanche.training.plugins import BiCPlugin
from torch import Tensor, nn
from torch.optim import Optimizer

from avl_prompts import distributed
from avl_prompts.backbones.hardware import to_device
from avl_prompts.backbones.preprocess import Augment, Preprocess
from avl_prompts.data.loader import BatchLoader
from avl_prompts.training.numerics import StepGuard
from avl_prompts.training.seen_classes import SeenClasses, masked_cross_entropy

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as _Template
else:
    _Template = object  # Each strategy names its own Avalanche template after this mixin.


class Minibatches(_Template):
    device: torch.device
    optimizer: Optimizer
    mbatch: Any
    classes: SeenClasses
    preprocess: Preprocess
    augment: Augment | None
    max_grad_norm: float | None
    online = False
    """Whether the latest call of `train` was given an online stream."""
    unmasked_output: Tensor
    """An evaluation minibatch's logits, those of the classes that do not compete included."""
    _eval_loss: Tensor
    _guard: StepGuard
    _default_augment: Augment | None = None

    def make_train_dataloader(
        self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any
    ) -> None:
        # Avalanche's own reads task labels to rebalance the batches, or ignores `collate_fn`.
        self.dataloader = BatchLoader(
            self.adapted_dataset,
            self.train_mb_size,
            training=True,
            shuffle=shuffle,
            drop_last=drop_last,
            **self._loader_options(**kwargs),
        )
        if len(self.dataloader) == 0:
            raise ValueError(
                "With drop_last=True, this experience does not fill one minibatch. Lower "
                "train_mb_size, or pass drop_last=False."
            )

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        options = self._loader_options(**kwargs)
        self.dataloader = BatchLoader(self.adapted_dataset, self.eval_mb_size, **options)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        return self.model if model is None else model

    def criterion(self) -> Tensor:
        return super().criterion() if self.is_training else self._eval_loss

    def backward(self) -> None:
        self._guard.backward(self.loss, self.optimizer, self.retain_graph)
        self._share_gradients()
        self._guard.unscale(self.optimizer)

    def optimizer_step(self) -> None:
        self._guard.step(self.loss, self.optimizer, self.max_grad_norm)

    def training_epoch(self, **kwargs: Any) -> None:
        super().training_epoch(**kwargs)
        self._guard.check(self.model)

    def eval_epoch(self, **kwargs: Any) -> None:
        super().eval_epoch(**kwargs)
        self._guard.check(self.model)

    def _before_forward(self, **kwargs: Any) -> None:
        if not self.model.training:  # RWalk and BiC leave it in evaluation mode.
            self.model.train()
        super()._before_forward(**kwargs)

    def _share_gradients(self) -> None:
        """With the other processes, for a strategy that has any."""

    def _known_tasks(self) -> Tensor | None:
        return self.mb_task_id if self.classes.scenario == "task" else None

    def _masked_logits(self, logits: Tensor) -> Tensor:
        """An evaluation minibatch's logits, with -inf for the classes that do not compete."""
        for plugin in self.plugins:
            if isinstance(plugin, BiCPlugin):
                logits = plugin.bias_forward(logits)
        self.unmasked_output = logits
        mask = self.classes.evaluation_mask(self._known_tasks()).expand_as(logits)
        # An image's own class joins in its loss, which so stays finite for tasks yet to come.
        own = mask.scatter(1, self.mb_y[:, None], True)
        self._eval_loss = masked_cross_entropy(logits, self.mb_y, own)
        self._guard.record(self._eval_loss)
        return logits.masked_fill(~mask, -torch.inf)

    def _unpack_minibatch(self) -> None:
        streaming = self.online and self.is_training
        if streaming:
            self.classes.check_batch(self.mb_y)
        self.mbatch = [to_device(part, self.device) for part in self.mbatch]
        self.mbatch[0] = self._prepared(self.mbatch[0])
        self.mbatch[1] = self.mbatch[1].long()
        if streaming:
            self.classes.add_batch(distributed.shard_of(self).gather(self.mb_y))

    def _prepared(self, images: Tensor) -> Tensor:
        twice = self.experience.is_augmented and self.augment is self._default_augment
        if not self.is_training or self.augment is None or twice:
            return self.preprocess(images)
        with distributed.own_random_state(self.device, self.clock.train_iterations):
            return self.preprocess(images, self.augment)

    def _loader_options(
        self,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        return {
            "num_workers": num_workers,
            "pin_memory": self.device.type == "cuda" if pin_memory is None else pin_memory,
            "persistent_workers": persistent_workers and num_workers > 0,
        }
