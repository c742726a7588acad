"""The Avalanche template that all prompt strategies share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypedDict

import torch
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from avl_prompts.backbones.hardware import Precision, resolve_device, resolve_dtype
from avl_prompts.backbones.preprocess import Augment
from avl_prompts.backbones.vit import DEFAULT_BACKBONE, FrozenViT
from avl_prompts.checks import check_counts, check_positive
from avl_prompts.data.augment import CropAndFlip
from avl_prompts.data.experiences import ordered_loader
from avl_prompts.evaluation.evaluator import make_evaluator, new_metrics, silent_evaluator
from avl_prompts.models.base import PromptModel
from avl_prompts.optimizers import add_parameters
from avl_prompts.strategies.classes import Labels, Scenario, SeenClasses, masked_cross_entropy
from avl_prompts.strategies.guards import FiniteGuard, check_keywords
from avl_prompts.strategies.online import check_online, of_one_kind
from avl_prompts.strategies.periodic import StreamPeriodicEval
from avl_prompts.strategies.resting import resting_rows

_PAPERS_AUGMENT = CropAndFlip()


class TemplateOptions(TypedDict, total=False):
    """The keywords of `PromptTemplate` whose default is the same for every method."""

    backbone: str | nn.Module
    image_size: int | None
    precision: Precision
    train_epochs: int | None
    scenario: Scenario
    recent_batches: int
    augment: Augment | None
    test_crop: float
    optimizer: Callable[..., Optimizer]
    max_grad_norm: float | None
    eval_mb_size: int | None
    device: str | torch.device
    plugins: Sequence[Any] | None
    evaluator: Any
    eval_every: int
    peval_mode: Literal["experience", "epoch", "iteration"]


class PromptTemplate(SupervisedTemplate):
    """Trains the `PromptModel` that `build_model` makes from the frozen backbone.

    Keywords not listed here are Avalanche's.

    Args:
        train_epochs: By default `default_epochs`, and one pass on an online stream.
        backbone: A timm ViT, which is copied, or the name of a pretrained one.
        image_size: The side that images are resized to. By default the backbone's own.
        precision: The format of the frozen weights. "auto" is bf16 where the hardware has it.
            Prompts, head and optimizer are always fp32.
        scenario: "class" ranks all classes seen so far, and never reads a task label. "task"
            ranks the classes of each test image's task.
        recent_batches: On an online stream, the loss covers the classes of so many minibatches.
        augment: What is done to uint8 training batches, on the device. None turns it off.
        test_crop: The central fraction of each side that unaugmented uint8 images keep.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        max_grad_norm: The gradient's norm is clipped to this. None turns clipping off.
        device: "auto" is CUDA where there is one.
        evaluator: By default `make_evaluator()`. None computes the same metrics in silence.
    """

    model: PromptModel
    mb_output: Tensor
    default_epochs = 1

    def __init__(
        self,
        *,
        build_model: Callable[[FrozenViT], PromptModel],
        lr: float,
        train_mb_size: int,
        train_epochs: int | None = None,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        image_size: int | None = None,
        precision: Precision = "auto",
        scenario: Scenario = "class",
        recent_batches: int = 1,
        augment: Augment | None = _PAPERS_AUGMENT,
        test_crop: float = 1.0,
        optimizer: Callable[..., Optimizer] = torch.optim.Adam,
        max_grad_norm: float | None = 1.0,
        eval_mb_size: int | None = 128,
        device: str | torch.device = "auto",
        plugins: Sequence[Any] | None = None,
        evaluator: Any = make_evaluator,
        eval_every: int = -1,
        peval_mode: Literal["experience", "epoch", "iteration"] = "epoch",
    ) -> None:
        check_counts(
            train_mb_size=train_mb_size, train_epochs=train_epochs, eval_mb_size=eval_mb_size
        )
        check_positive(lr=lr, max_grad_norm=max_grad_norm)
        if not callable(optimizer):
            raise TypeError(
                "optimizer must build an optimizer, as torch.optim.AdamW or "
                "functools.partial(torch.optim.SGD, momentum=0.9) do"
            )
        device = resolve_device(device)
        dtype = resolve_dtype(precision, device)
        frozen = FrozenViT(backbone, image_size=image_size, dtype=dtype, test_crop=test_crop)
        model = build_model(frozen).to(device)
        self.classes = SeenClasses(model.head.out_features, scenario, recent_batches, device)
        self.online = False  # Whether the latest call of `train` was given an online stream.
        self.augment = augment
        self.max_grad_norm = max_grad_norm
        self._guard = FiniteGuard(device)
        self._labels: list[Labels] = []
        self._method_loss: Tensor | float = 0.0
        self._eval_loss: Tensor | None = None
        super().__init__(
            model=model,
            optimizer=optimizer(model.parameters(), lr=lr),
            criterion=self.classes.training_loss,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=plugins,
            evaluator=silent_evaluator if evaluator is None else evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
        )
        periodic = StreamPeriodicEval(eval_every, peval_mode)
        self.plugins[:] = [periodic if type(p) is PeriodicEval else p for p in self.plugins]

    @property
    def train_epochs(self) -> int:
        if self._train_epochs is None:
            return 1 if self.online else self.default_epochs
        return self._train_epochs

    @train_epochs.setter
    def train_epochs(self, epochs: int | None) -> None:
        self._train_epochs = epochs

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Check the experiences, then train on each. Returns the metrics of this call.

        An online stream is read once, and each sub-experience is checked when its turn comes.
        """
        check_keywords(kwargs, self.plugins)
        self.online, experiences = of_one_kind(_as_iterable(experiences))
        if self.online:
            check_online(self, eval_streams)
            eval_streams = eval_streams or []  # Avalanche's default would read the stream ahead.
        else:
            experiences = list(experiences)
            self.check_experiences(experiences)
            self._labels = self.classes.check_training(experiences)
        with new_metrics(self.evaluator) as metrics:
            super().train(experiences, eval_streams, **kwargs)
        return metrics

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate on an experience or a stream. Returns the metrics of this call."""
        check_keywords(kwargs, self.plugins)
        experiences = list(_as_iterable(exp_list))
        self.check_experiences(experiences)
        self.classes.check_evaluation(experiences)
        with new_metrics(self.evaluator) as metrics:
            super().eval(experiences, **kwargs)
        return metrics

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        """A method's own checks, before the tasks are trained on or evaluated."""

    def make_train_dataloader(
        self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any
    ) -> None:
        # Avalanche's own reads task labels to rebalance the batches, or ignores `collate_fn`.
        self.dataloader = DataLoader(
            self.adapted_dataset,
            self.train_mb_size,
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=self.adapted_dataset.collate_fn,
            **self._loader_options(**kwargs),
        )
        if len(self.dataloader) == 0:
            raise ValueError("With drop_last=True, this experience does not fill one minibatch")

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        options = self._loader_options(**kwargs)
        self.dataloader = ordered_loader(self.adapted_dataset, self.eval_mb_size, **options)

    def check_model_and_optimizer(
        self, reset_optimizer_state: bool | None = None, **kwargs: Any
    ) -> None:
        if reset_optimizer_state is None:
            reset_optimizer_state = not self.online
        if not self.online:
            labels = self._labels.pop(0)
            self.classes.add(labels)
            self.model.begin_experience({label for label, _ in labels})
        add_parameters(self.optimizer, self.model.parameters())
        if reset_optimizer_state:
            self.optimizer.state.clear()

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        return self.model if model is None else model

    def forward(self) -> Tensor:
        """Plain logits in training, where LwF reads them. In evaluation, non-rivals are -inf."""
        if self.is_training:
            features, self._method_loss = self.model.training_features(self.mb_x)
            return self.model.training_logits(features)
        tasks = self.mb_task_id if self.classes.scenario == "task" else None
        experience = None if tasks is None else self.classes.experience_of(tasks)
        logits = self.model.head(self.model.features(self.mb_x, experience))
        mask = self.classes.evaluation_mask(tasks).expand_as(logits)
        # An image's own class joins in its loss, which so stays finite for tasks yet to come.
        own = mask.scatter(1, self.mb_y[:, None], True)
        self._eval_loss = masked_cross_entropy(logits, self.mb_y, own)
        self._guard.record(self._eval_loss)
        return logits.masked_fill(~mask, -torch.inf)

    def criterion(self) -> Tensor:
        if self.is_training:
            loss, self._method_loss = super().criterion() + self._method_loss, 0.0
            return loss
        assert self._eval_loss is not None
        return self._eval_loss

    def optimizer_step(self) -> None:
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._guard.clip_and_record(self.loss, parameters, self.max_grad_norm)
        with resting_rows(self.optimizer, self.model.head.parameters() if self.online else ()):
            super().optimizer_step()

    def training_epoch(self, **kwargs: Any) -> None:
        try:
            super().training_epoch(**kwargs)
        finally:
            self.model.backbone.hold(None)
        self._guard.check(self.model)

    def eval_epoch(self, **kwargs: Any) -> None:
        super().eval_epoch(**kwargs)
        self._guard.check(self.model)

    def _before_forward(self, **kwargs: Any) -> None:
        super()._before_forward(**kwargs)
        self.model.backbone.hold(self.mb_x)  # A plugin's own pass then repeats no query.

    def _unpack_minibatch(self) -> None:
        streaming = self.online and self.is_training
        if streaming:
            self.classes.check_batch(self.mb_y)
        super()._unpack_minibatch()
        augment = self.augment if self.is_training else None
        self.mbatch[0] = self.model.backbone.preprocess(self.mbatch[0], augment)
        self.mbatch[1] = self.mbatch[1].long()
        if streaming:
            self.classes.add_batch(self.mb_y)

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


def _as_iterable(experiences: Any) -> Iterable[Any]:
    return experiences if isinstance(experiences, Iterable) else [experiences]
