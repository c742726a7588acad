"""What the prompt strategies and the baselines share, so that their figures can be compared."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import torch
from avalanche.training.plugins import BiCPlugin
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.optim import Optimizer

from avl_prompts import distributed
from avl_prompts.adapters.support import adapt_parts, check_parts, needs_attributes
from avl_prompts.backbones.hardware import Precision
from avl_prompts.backbones.preprocess import Augment, Preprocess
from avl_prompts.checks import check_counts, check_positive
from avl_prompts.data.augment import PAPERS_AUGMENT
from avl_prompts.data.experiences import is_online, with_attributes
from avl_prompts.data.floats import FloatImages
from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import ImageReader
from avl_prompts.evaluation.evaluator import new_metrics
from avl_prompts.learning import learning
from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin
from avl_prompts.plugins.preview import as_if_ended
from avl_prompts.strategies.classes import Labels, Scenario, SeenClasses, masked_cross_entropy
from avl_prompts.strategies.guards import FiniteGuard, check_keywords
from avl_prompts.strategies.intake import for_evaluation, for_training
from avl_prompts.strategies.names import ClassNames
from avl_prompts.strategies.online import check_online, of_one_kind
from avl_prompts.strategies.periodic import StreamPeriodicEval

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as _Template
else:
    _Template = object  # Each strategy names its own Avalanche template after this mixin.


class SharedOptions(TypedDict, total=False):
    """The keywords that every strategy takes. `PromptTemplate` describes them."""

    backbone: str | nn.Module
    image_size: int | None
    precision: Precision
    train_epochs: int | None
    scenario: Scenario
    augment: Augment | None
    test_crop: float
    float_images: FloatImages
    check_class_names: bool
    optimizer: Callable[..., Optimizer]
    max_grad_norm: float | None
    eval_mb_size: int | None
    device: str | torch.device
    plugins: Sequence[Any] | None
    evaluator: Any
    eval_every: int


PevalMode = Literal["experience", "epoch", "iteration"]


def check_options(
    optimizer: Any, lr: float, max_grad_norm: float | None, **counts: int | None
) -> None:
    check_counts(**counts)
    check_positive(lr=lr, max_grad_norm=max_grad_norm)
    if not callable(optimizer):
        raise TypeError(
            "optimizer must build an optimizer, as torch.optim.AdamW or "
            "functools.partial(torch.optim.SGD, momentum=0.9) do"
        )


class SharedRules(_Template):
    """Checks streams, loads and prepares minibatches, and decides which classes compete."""

    default_epochs = 1
    AUGMENT: Augment = PAPERS_AUGMENT
    takes_steps = True
    takes_class_names = False
    """Whether `class_names` is the user's wording. Otherwise it is read from the datasets."""
    needs_boundaries: str | None = None
    """What keeps the strategy from learning on online streams, named as a user would know it."""
    network: Any
    """The `FeatureModel` that is trained. Only iCaRL wraps it in a model of its own."""
    unmasked_output: Tensor
    """An evaluation minibatch's logits, those of the classes that do not compete included."""

    def set_rules(
        self,
        classes: SeenClasses,
        preprocess: Preprocess,
        augment: Augment | None,
        max_grad_norm: float | None,
        float_images: FloatImages,
        check_class_names: bool,
    ) -> None:
        """Called once the Avalanche template is built."""
        self.classes = classes
        self.preprocess = preprocess
        self.reader = ImageReader(preprocess, float_images)
        self.names = ClassNames(check_class_names)
        self.augment = augment
        self.max_grad_norm = max_grad_norm
        self.online = False  # Whether the latest call of `train` was given an online stream.
        self.mid_training = False  # Whether that call is under way.
        self._guard = FiniteGuard(self.device)
        self._labels: list[Labels] = []
        self._eval_loss: Tensor | None = None
        self.plugins[:] = [
            StreamPeriodicEval(p.eval_every, p.peval_mode) if type(p) is PeriodicEval else p
            for p in self.plugins
        ]
        for plugin in self.plugins:
            if isinstance(plugin, ClassStatisticsPlugin):
                plugin.attach(self.model)
        adapt_parts(self)

    @property
    def class_names(self) -> Any:
        """The name of each label, or None if no dataset has had any."""
        return self.names.as_list()

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.names.assign(names)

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
        adapt_parts(self)
        with new_metrics(self.evaluator) as metrics:
            try:
                with self._guarding(), learning(self.network.identity):
                    self._train(experiences, eval_streams, **kwargs)
            finally:
                self.mid_training = False
                self._train_cleanup()
        return metrics

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate on an experience or a stream. Returns the metrics of this call.

        In mid-task, it scores the model that the task would leave if it ended now.
        """
        check_keywords(kwargs, self.plugins)
        adapt_parts(self)
        experiences = list(_as_iterable(exp_list))
        self.check_experiences(experiences)
        experiences = list(for_evaluation(self, experiences))
        self.classes.check_evaluation(experiences)
        with (
            as_if_ended(self, kwargs.get("num_workers", 0)),
            learning(None),
            new_metrics(self.evaluator) as metrics,
        ):
            super().eval(experiences, **kwargs)
        return metrics

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        """A method's own checks, before the tasks are trained on or evaluated."""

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
            raise ValueError("With drop_last=True, this experience does not fill one minibatch")

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        options = self._loader_options(**kwargs)
        self.dataloader = BatchLoader(self.adapted_dataset, self.eval_mb_size, **options)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        return self.model if model is None else model

    def criterion(self) -> Tensor:
        if self.is_training:
            return super().criterion()
        assert self._eval_loss is not None
        return self._eval_loss

    def optimizer_step(self) -> None:
        self._guard.clip_and_record(self.loss, self._optimized(), self.max_grad_norm)
        super().optimizer_step()

    def training_epoch(self, **kwargs: Any) -> None:
        super().training_epoch(**kwargs)
        self._guard.check(self.model)

    def eval_epoch(self, **kwargs: Any) -> None:
        super().eval_epoch(**kwargs)
        self._guard.check(self.model)

    def _train(self, experiences: Any, eval_streams: Any, **kwargs: Any) -> None:
        first, experiences = of_one_kind(_as_iterable(experiences))
        self.online = is_online(first)
        if self.online:
            check_online(self, eval_streams)
            # The first is taken in now, so that it is refused before any callback.
            _, experiences = of_one_kind(for_training(self, experiences))
            eval_streams = eval_streams or []  # Avalanche's default would read the stream ahead.
        else:
            experiences = list(experiences)
            self.check_experiences(experiences)
            experiences = list(for_training(self, experiences))
            self._labels = self.classes.check_training(experiences)
        check_parts(self, first, [] if self.online else self._labels, eval_streams)
        self.mid_training = True
        super().train(experiences, eval_streams, **kwargs)

    def _guarding(self) -> AbstractContextManager[None]:
        """Around a call of `train`, to deal with what an exception leaves."""
        raise NotImplementedError

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._stop_training = False  # Avalanche would carry a stop in the last epoch over.
        self._complete_experience()
        super()._before_training_exp(**kwargs)

    def _before_eval_exp(self, **kwargs: Any) -> None:
        self._complete_experience()
        super()._before_eval_exp(**kwargs)

    def _complete_experience(self) -> None:
        if needs_attributes(self):
            self.experience: Any = with_attributes(self.experience)

    def _before_forward(self, **kwargs: Any) -> None:
        if not self.model.training:  # RWalk and BiC leave it in evaluation mode.
            self.model.train()
        super()._before_forward(**kwargs)

    def _save_train_state(self) -> dict[str, Any]:
        """Avalanche's evaluation drops the training step's values, which later plugins read."""
        step = {name: getattr(self, name) for name in ("mbatch", "mb_output", "loss")}
        return super()._save_train_state() | {"step": step}

    def _load_train_state(self, state: dict[str, Any]) -> None:
        super()._load_train_state(state)
        for name, value in state["step"].items():
            setattr(self, name, value)

    def _optimized(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _known_tasks(self) -> Tensor | None:
        return self.mb_task_id if self.classes.scenario == "task" else None

    def _among_rivals(self, logits: Tensor) -> Tensor:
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
        super()._unpack_minibatch()
        self.mbatch[0] = self._prepared(self.mbatch[0])
        self.mbatch[1] = self.mbatch[1].long()
        if streaming:
            self.classes.add_batch(distributed.shard_of(self).gather(self.mb_y))

    def _prepared(self, images: Tensor) -> Tensor:
        twice = self.experience.is_augmented and self.augment is self.AUGMENT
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


def _as_iterable(experiences: Any) -> Iterable[Any]:
    return experiences if isinstance(experiences, Iterable) else [experiences]
