"""Put one of Avalanche's strategies under the rules of the prompt methods."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from avl_prompts import distributed
from avl_prompts.backbones.hardware import Precision, resolve_device, resolve_dtype
from avl_prompts.backbones.preprocess import Augment
from avl_prompts.backbones.vit import DEFAULT_BACKBONE
from avl_prompts.data.augment import PAPERS_AUGMENT
from avl_prompts.data.floats import FloatImages
from avl_prompts.evaluation.evaluator import make_evaluator, silent_evaluator
from avl_prompts.models.tuned import TunedModel, TunedViT
from avl_prompts.optimizers import adam
from avl_prompts.strategies.classes import Scenario, SeenClasses, TaskLoss
from avl_prompts.strategies.rules import SharedRules, check_options


class Baseline(SharedRules):
    """Comes before an Avalanche strategy among a class's bases, and builds its model.

    `PromptTemplate` describes the keywords. Any others go to the Avalanche strategy.

    Args:
        lr: For all of the backbone's weights, and so far below a prompt's.
        masked_loss: The loss covers only the current task's classes, as the prompt methods' does,
            instead of all. By default so in the task scenario, where it gives each task a head of
            its own. Not for the baselines that replay, whose losses must span the tasks.
    """

    default_epochs = 5
    replays = False
    _cut_short = False

    def __init__(
        self,
        *,
        num_classes: int,
        lr: float = 1e-4,
        train_mb_size: int = 24,
        train_epochs: int | None = None,
        masked_loss: bool | None = None,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        image_size: int | None = None,
        precision: Precision = "auto",
        scenario: Scenario = "class",
        augment: Augment | None = PAPERS_AUGMENT,
        test_crop: float = 1.0,
        float_images: FloatImages = "auto",
        check_class_names: bool = True,
        optimizer: Callable[..., Optimizer] = adam,
        max_grad_norm: float | None = 1.0,
        eval_mb_size: int | None = 128,
        device: str | torch.device = "auto",
        plugins: Sequence[Any] | None = None,
        evaluator: Any = make_evaluator,
        **avalanches: Any,
    ) -> None:
        distributed.shard_of(self)
        sizes = {"train_mb_size": train_mb_size, "eval_mb_size": eval_mb_size}
        check_options(optimizer, lr, max_grad_norm, train_epochs=train_epochs, **sizes)
        if masked_loss is None:
            masked_loss = scenario == "task" and not self.replays
        if masked_loss and self.replays:
            raise ValueError(f"{type(self).__name__} trains on all tasks: it has no masked_loss")
        if masked_loss:
            self.needs_boundaries = f"{type(self).__name__} with masked_loss=True"
        device = resolve_device(device)
        dtype = resolve_dtype(precision, device)
        vit = TunedViT(backbone, image_size=image_size, dtype=dtype, test_crop=test_crop)
        # iCaRL puts the backbone and the head into a model of its own.
        self.network = TunedModel(vit, num_classes).to(device)
        classes = SeenClasses(num_classes, scenario, 1, device)
        criterion = TaskLoss(classes) if masked_loss else nn.CrossEntropyLoss()
        super().__init__(
            **self._model_keywords(criterion),
            optimizer=optimizer(self.network.parameters(), lr=lr),
            train_epochs=train_epochs,
            device=device,
            plugins=list(plugins or ()),  # Avalanche appends to the list that it is given.
            evaluator=silent_evaluator if evaluator is None else evaluator,
            **sizes,
            **avalanches,
        )
        self.set_rules(
            classes, vit.preprocess, augment, max_grad_norm, float_images, check_class_names
        )

    def _model_keywords(self, criterion: Any) -> dict[str, Any]:
        return {"model": self.network, "criterion": criterion}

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

    def forward(self) -> torch.Tensor:
        logits = self.model(self.mb_x)
        return logits if self.is_training else self._among_rivals(logits)
