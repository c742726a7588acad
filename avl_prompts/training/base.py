"""What the prompt methods and the baselines share, so that their results are comparable."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from avalanche.training.plugins import BiCPlugin
from avalanche.training.templates.base import _group_experiences_by_stream
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.optim import Optimizer

from avl_prompts import distributed
from avl_prompts.avalanche_support.support import adapt_parts, check_parts, needs_attributes
from avl_prompts.backbones.hardware import resolve_device, resolve_dtype, to_device, using_device
from avl_prompts.backbones.preprocess import Augment
from avl_prompts.backbones.tokens import draw_rows
from avl_prompts.config.training import OptimizerKind, TrainingOptions
from avl_prompts.data.experiences import is_online, with_attributes
from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import ImageReader
from avl_prompts.data.transforms import CropAndFlip
from avl_prompts.evaluation.evaluator import collect_metrics, make_evaluator, silent_evaluator
from avl_prompts.models.prompt_model import PromptModel, build_prompt_model, learning
from avl_prompts.optimizers import (
    OptimizerState,
    add_groups,
    add_parameters,
    build_optimizer,
    gradients,
    optimized,
)
from avl_prompts.plugins.base import StatefulPlugin, as_if_ended
from avl_prompts.plugins.finishing import add_model_finish
from avl_prompts.storage.upgrades import by_class_name
from avl_prompts.training.intake import ClassNames, each_experience, for_evaluation, for_training
from avl_prompts.training.keywords import (
    LOADER_KEYWORDS,
    adopt_keywords,
    avalanche_keywords,
    check_call_keywords,
)
from avl_prompts.training.online import (
    StreamPeriodicEval,
    check_online,
    of_one_kind,
    skipping_absent_classes,
)
from avl_prompts.training.rates import rate_factors, scaled_rates
from avl_prompts.training.saving import Rollback, load, loses_state, named_parameters, save
from avl_prompts.training.seen_classes import Labels, SeenClasses, masked_cross_entropy

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as _Template
else:
    _Template = object  # Each strategy names its own Avalanche template among its bases.

Task = tuple[Any, Labels | None]
"""An experience and its labels. Those of an online sub-experience are not known in advance."""

_DEFAULT: Any = object()
_FIRST_LOSS_SCALE = 2.0**10  # torch's 2**16 would skip the first steps, and a task may have few.


class Strategy(_Template):
    """The shared base of all strategies. It comes before an Avalanche template in a class's bases.

    Its keywords are those that `PromptTemplate` describes, the fields of `Options`, and those of
    the Avalanche template.
    """

    Model: ClassVar[type[PromptModel]]
    """The class of the method's model."""
    Options: ClassVar[type[TrainingOptions]] = TrainingOptions
    given: Mapping[str, Any] = {}
    """The options that the user has set."""
    options: TrainingOptions
    network: PromptModel
    """What is trained. It is `model`, except that iCaRL wraps it in a model of its own."""
    optimizer: Optimizer
    experience: Any
    mbatch: Any
    clock: Any
    unmasked_output: Tensor
    """An evaluation minibatch's logits, including those of the classes that do not compete."""
    online = False
    """Whether the latest call of `train` was given an online stream."""
    mid_training = False
    """Whether a call of `train` is under way."""
    rate_factors: Sequence[Any] = (1.0, 1.0)
    """The current step's factors on the head's rate, and on all others."""
    _default_augment: Augment | None = None
    _STEP_VALUES: ClassVar[tuple[str, ...]] = ("mbatch", "mb_output", "loss")

    # Construction

    def __init_subclass__(cls) -> None:
        own = vars(cls).get("__init__")
        super().__init_subclass__()
        # Avalanche has wrapped it in a check that would refuse the options as unknown keywords.
        if own is not None:
            adopt_keywords(cls, own)
        elif "__init__" in vars(cls):
            del cls.__init__

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = None,
        augment: Augment | None = _DEFAULT,
        optimizer: OptimizerKind | Callable[..., Optimizer] | None = None,
        plugins: Sequence[Any] | None = None,
        evaluator: Any = make_evaluator,
        **keywords: Any,
    ) -> None:
        needed = "class_names" if self.Options.TAKES_CLASS_NAMES else "num_classes"
        if needed not in keywords:
            raise TypeError(f"{type(self).__name__} needs the keyword {needed}")
        classes = keywords.pop(needed)
        if isinstance(optimizer, str):
            keywords["optimizer"], optimizer = optimizer, None
        elif optimizer is not None and (not callable(optimizer) or "momentum" in keywords):
            raise TypeError(
                "optimizer must name an optimizer, or else must build an optimizer with its own "
                "momentum, as functools.partial(torch.optim.SGD, momentum=0.9) does"
            )
        for_template = (
            avalanche_keywords(type(self)) & keywords.keys() - self.Options.specs().keys()
        )
        template_keywords = {name: keywords.pop(name) for name in for_template}
        if (epochs := keywords.pop("train_epochs", None)) is not None:
            keywords["train_epochs"] = epochs
        self.given, self.given_plugins = {**self.given, **keywords}, list(plugins or ())
        self.options = options = self.Options.of(self.given)
        self.device = device = resolve_device(options.device)
        backbone = options.BACKBONE if backbone is None else backbone
        self.network = self.build_model(backbone, classes, resolve_dtype(options.precision, device))
        options = self.options  # The backbone may have changed its defaults.
        self.classes = SeenClasses(self.network.head.out_features, options, device)
        super().__init__(
            **self.template_keywords() | template_keywords,
            optimizer=build_optimizer(options, self.network)
            if optimizer is None
            else optimizer(self.network.parameters(), lr=options.lr),
            train_mb_size=options.train_mb_size,
            train_epochs=epochs,
            eval_mb_size=options.eval_mb_size,
            device=device,
            plugins=self._with_option_plugins(self.with_own_plugins(list(plugins or ()))),
            evaluator=silent_evaluator if evaluator is None else evaluator,
        )
        self.lr, self.max_grad_norm = options.lr, options.max_grad_norm
        self.optimizer_state = OptimizerState()
        groups = dict(self.network.parameter_groups())
        if len(set(options.rate_factors(1))) > 1:
            groups.setdefault("head", 1.0)
        add_groups(self.optimizer, self.network, {k: self.lr * v for k, v in groups.items()})
        self._own_groups = len(self.optimizer.param_groups)
        self._decay = self.optimizer.defaults.get("weight_decay", 0)
        self.set_weight_decay(self.decay_in_use)
        self.preprocess = self.network.backbone.preprocess
        self.reader = ImageReader(self.preprocess, options.float_images)
        self.names = ClassNames(options.check_class_names)
        if options.TAKES_CLASS_NAMES:
            self.class_names = classes
            self.classes.limit = f"class_names has {len(classes)} names, which"
        self.augment = augment
        if augment is _DEFAULT:
            self.augment = CropAndFlip(options.min_crop_area, options.flip)
            self._default_augment = (
                None if {"min_crop_area", "flip"} & {*keywords} else self.augment
            )
        in_fp16 = self.network.backbone.dtype == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE, enabled=in_fp16)
        self._health = torch.zeros((), device=device)  # 0, and NaN once a step has failed.
        for index, plugin in enumerate(self.plugins):
            if type(plugin) is PeriodicEval:
                self.plugins[index] = StreamPeriodicEval(plugin.eval_every, plugin.peval_mode)
            if isinstance(plugin, StatefulPlugin):
                plugin.join(self)
        adapt_parts(self)

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        """The `Model`, on `self.device`."""
        if not hasattr(self, "Model"):
            raise ValueError(f"{type(self).__name__} needs a Model, the class of a PromptModel")
        return build_prompt_model(self.Model, backbone, classes, self.options, dtype).to(
            self.device
        )

    def template_keywords(self) -> dict[str, Any]:
        """What the Avalanche template takes for the model, the loss and the method's options."""
        raise NotImplementedError

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        """The user's plugins, with those that are part of the method."""
        return self._with_option_plugins(plugins)

    def _with_option_plugins(self, plugins: list[Any]) -> list[Any]:
        """Add whichever of the plugins that the options switch on are missing."""
        return plugins

    @property
    def decay_in_use(self) -> float:
        """The decay in use. An optimizer that the user builds keeps its own, unless one is set."""
        decay = self.options.weight_decay
        is_set = (
            "weight_decay" in self.given or decay != self.Options.specs()["weight_decay"].default
        )
        return (
            decay
            if is_set and decay is not None
            else self.optimizer.defaults.get("weight_decay", 0)
        )

    def set_weight_decay(self, decay: Any) -> None:
        """Change it in the model's parameter groups. Those that plugins add keep their own."""
        if decay != self._decay:
            self._decay = decay
            for group in self.optimizer.param_groups[: self._own_groups]:
                group["weight_decay"] = decay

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
            return 1 if self.online else self.options.train_epochs
        return self._train_epochs

    @train_epochs.setter
    def train_epochs(self, epochs: int | None) -> None:
        self._train_epochs = epochs

    @property
    def needs_boundaries(self) -> str | None:
        """What keeps the strategy from learning on online streams, as a user would name it."""
        return self.options.needs_boundaries

    # Training and evaluation

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Train on each of the experiences in turn.

        Tasks are all checked before the first step. An online stream is read only once, so each
        sub-experience is checked when its turn comes.

        Args:
            experiences: An experience, or a stream or list of them.
            eval_streams: The streams to evaluate on during training, as `eval_every` sets.
            **kwargs: The loader's `num_workers`, `pin_memory`, `persistent_workers`, `shuffle` and
                `drop_last`, and any keyword that a plugin's callback names.
                `reset_optimizer_state=False` keeps the optimizer's state between tasks.

        Returns:
            The metrics of this call alone, by name.
        """
        check_call_keywords(kwargs, self.plugins)
        adapt_parts(self)
        add_model_finish(self.network, self.plugins)
        with using_device(self.device), collect_metrics(self.evaluator) as metrics:
            try:
                with Rollback(self) as each, learning(self.network.identity):
                    tasks = self._prepare_training(experiences, eval_streams)
                    self._before_training(**kwargs)
                    for self.experience, labels in each(tasks):
                        self.begin_task(labels, **kwargs)
                        self._train_exp(self.experience, self._eval_streams, **kwargs)
                        self.end_task(**kwargs)
                    self._after_training(**kwargs)
            finally:
                self.mid_training = False
                self._train_cleanup()
        return metrics

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate the model.

        In the middle of a task, it scores the model that would result if the task ended now.

        Args:
            exp_list: An experience, or a stream or list of them.
            **kwargs: The loader's `num_workers`, `pin_memory` and `persistent_workers`.

        Returns:
            The metrics of this call alone, by name. Accuracies are fractions.
        """
        check_call_keywords(kwargs, self.plugins)
        adapt_parts(self)
        experiences = list(each_experience(exp_list))
        self.check_experiences(experiences)
        experiences = list(for_evaluation(self, experiences))
        self.classes.check_evaluation(experiences)
        with (
            using_device(self.device),
            as_if_ended(self, kwargs.get("num_workers", 0)),
            learning(None),
            collect_metrics(self.evaluator) as metrics,
        ):
            super().eval(experiences, **kwargs)
        return metrics

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        """A method's own checks, before the tasks are trained on or evaluated."""

    def begin_task(self, labels: Labels | None, **kwargs: Any) -> None:
        """Record the experience's classes, then build its loader and call the plugins."""
        self._stop_training = False  # Avalanche would carry a stop in the last epoch over.
        if labels is not None:
            self.classes.add(labels, self.experience)
        self._complete_experience()
        self._before_training_exp(**kwargs)
        if self.options.schedule in ("cosine", "steps"):
            self.task_steps = self.train_epochs * len(self.dataloader)

    def end_task(self, **kwargs: Any) -> None:
        """Call the plugins, after the experience's last epoch."""
        self._after_training_exp(**kwargs)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        if self.model_adaptation() is not self.model:
            raise ValueError("model_adaptation must change the model in place, and return it")
        self.make_optimizer(**kwargs)
        parts = [group.get("part") for group in self.optimizer.param_groups]
        if len(set(self.options.rate_factors(1))) > 1 and "head" not in parts:
            raise ValueError('later_lr_scale needs the head in a group with "part": "head"')

    def make_optimizer(self, reset_optimizer_state: bool = False, **kwargs: Any) -> None:
        """Called before each experience. It adds the model's new parameters to the optimizer."""
        add_parameters(self.optimizer, self.network.named_parameters())
        if reset_optimizer_state:
            self.optimizer_state.reset(self.optimizer)

    def _prepare_training(self, experiences: Any, eval_streams: Any) -> Iterable[Task]:
        """Check and convert what `train` was given, and put the strategy in training mode."""
        first, experiences = of_one_kind(each_experience(experiences))
        self.online = is_online(first)
        tasks: Iterable[Task]
        if self.online:
            check_online(self, eval_streams)
            # The first is read now, so that it is refused before any callback.
            _, experiences = of_one_kind(for_training(self, experiences))
            tasks, labels = ((experience, None) for experience in experiences), []
            eval_streams = eval_streams or []
        else:
            experiences = list(experiences)
            self.check_experiences(experiences)
            experiences = list(for_training(self, experiences))
            labels = self.classes.check_training(experiences)
            tasks = zip(experiences, labels, strict=True)
        check_parts(self, first, labels, eval_streams)
        self._eval_streams = _group_experiences_by_stream(
            [experiences] if eval_streams is None else eval_streams
        )
        self.mid_training = self.is_training = True
        self.model.train().to(self.device)
        return tasks

    def _before_eval_exp(self, **kwargs: Any) -> None:
        self._complete_experience()
        super()._before_eval_exp(**kwargs)

    def _complete_experience(self) -> None:
        if needs_attributes(self):
            self.experience = with_attributes(self.experience)

    def _save_train_state(self) -> dict[str, Any]:
        """Avalanche's evaluation drops the training step's values, which later plugins read."""
        step = {name: getattr(self, name) for name in self._STEP_VALUES}
        return super()._save_train_state() | {"step": step}

    def _load_train_state(self, state: dict[str, Any]) -> None:
        super()._load_train_state(state)
        for name, value in state["step"].items():
            setattr(self, name, value)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        return self.model if model is None else model

    # Minibatches

    def make_train_dataloader(
        self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any
    ) -> None:
        # Avalanche's own reads task labels to rebalance the batches, or ignores `collate_fn`.
        own = {"batch_size": self.train_mb_size, "shuffle": shuffle, "drop_last": drop_last}
        options = self._loader_options(own, kwargs)
        self.dataloader = BatchLoader(self.adapted_dataset, training=True, **options)
        if len(self.dataloader) == 0:
            raise ValueError(
                "With drop_last=True, this experience does not fill one minibatch. Lower "
                "train_mb_size, or pass drop_last=False."
            )

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        options = self._loader_options({"batch_size": self.eval_mb_size}, kwargs)
        self.dataloader = BatchLoader(self.adapted_dataset, **options)

    def _loader_options(self, own: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {name: kwargs[name] for name in LOADER_KEYWORDS & kwargs.keys()}
        return self._obtain_common_dataloader_parameters(**own, **given)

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

    # The parts of a step

    def _before_training_iteration(self, **kwargs: Any) -> None:
        super()._before_training_iteration(**kwargs)
        self.rate_factors = rate_factors(self)

    def _before_forward(self, **kwargs: Any) -> None:
        if not self.model.training:  # RWalk and BiC leave it in evaluation mode.
            self.model.train()
        super()._before_forward(**kwargs)
        self._claim_optimizer_state()

    def _holding_minibatch(self) -> AbstractContextManager[None]:
        """Within it, all passes over the minibatch share their patches, tokens and queries."""
        backbone, x, share = self.network.backbone, self.mb_x, self.options.keep_patches
        with distributed.own_random_state(self.device, -1 - self.clock.train_iterations):
            rows = draw_rows(backbone.vit, x, share) if share < 1 else None
        return backbone.store.holding(x, backbone.store.held(x), rows)

    def criterion(self) -> Tensor:
        if self.is_training:
            return super().criterion()
        # The loss also covers an image's own class, so that it is finite for tasks yet to come.
        mask = self._evaluation_mask().scatter(1, self.mb_y[:, None], True)
        loss = masked_cross_entropy(self.unmasked_output, self.mb_y, mask)
        self._watch(loss)
        return loss

    def backward(self) -> None:
        """In fp16 the loss is scaled, and the gradients are unscaled before plugins see them."""
        scaler = self._scaler
        if scaler.is_enabled():
            for parameter in optimized(self.optimizer):
                if parameter.grad is not None:  # A plugin has run a backward pass of its own.
                    parameter.grad = scaler.scale(parameter.grad)
        scaler.scale(self.loss).backward(retain_graph=self.retain_graph)
        self._share_gradients()
        scaler.unscale_(self.optimizer)

    def optimizer_step(self) -> None:
        """Update the weights at this step's rates."""
        self._claim_optimizer_state()
        rows = self.network.head.parameters() if self._skips_absent_classes else ()
        with (
            scaled_rates(self.optimizer, self.rate_factors),
            skipping_absent_classes(self.optimizer, rows),
        ):
            self._update()

    @property
    def _skips_absent_classes(self) -> bool:
        return bool(self.options.weight_decay)

    def _update(self) -> None:
        """Clip the gradients and update the weights, without waiting for the device.

        From the first non-finite step on, no gradient reaches the weights or the optimizer's
        state, and `_check_finite` raises at the end of the epoch. In fp16 a gradient that
        overflows is no fault: its step is skipped, and the loss's scale is halved.
        """
        optimizer = self.optimizer
        norm = nn.utils.clip_grad_norm_(optimized(optimizer), self.max_grad_norm or math.inf)
        if self._scaler.is_enabled():
            self._watch(self.loss)
            self._scaler.step(optimizer)
            self._scaler.update()
            return
        self._watch(self.loss.detach() + norm)
        failed = self._health.isnan()
        if getattr(optimizer, "_step_supports_amp_scaling", False):  # A fused one can skip a step.
            optimizer.found_inf = failed.float()  # type: ignore[attr-defined]
        else:
            for gradient in gradients(optimizer):
                gradient.masked_fill_(failed, 0)
        optimizer.step()
        vars(optimizer).pop("found_inf", None)

    def _share_gradients(self) -> None:
        """Average the gradients over the processes, in a strategy that can have several."""

    def _known_tasks(self) -> Tensor | None:
        return self.mb_task_id if self.classes.scenario == "task" else None

    def _masked_logits(self, logits: Tensor) -> Tensor:
        """An evaluation minibatch's logits, with -inf for the classes that do not compete."""
        for plugin in self.plugins:
            if isinstance(plugin, BiCPlugin):
                logits = plugin.bias_forward(logits)
        self.unmasked_output = logits
        logits = logits.masked_fill(~self._evaluation_mask(), -torch.inf)
        self._watch(logits.amax(dim=1))  # A subclass may replace `criterion`.
        return logits

    def _evaluation_mask(self) -> Tensor:
        return self.classes.evaluation_mask(self._known_tasks()).expand_as(self.unmasked_output)

    def _watch(self, value: Tensor) -> None:
        """Note on the device whether `value` is finite."""
        self._health += 0 * (value.detach().sum() if value.ndim else value.detach())

    def _check_finite(self) -> None:
        finite = torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()])
        if self._health.isnan() | ~finite.all() or self._scaler.get_scale() < 1:
            self._health.zero_()
            in_fp16 = " fp16 overflows more easily than bf16 and fp32." * self._scaler.is_enabled()
            raise FloatingPointError(
                "Stopped on a non-finite loss, gradient or weight. Look for NaN or infinite "
                f"values in the images, and try a lower learning rate or plugin weight.{in_fp16}"
            )

    # Checkpoints

    def save(self, folder: str | Path, extra: Any = None) -> None:
        """Write a checkpoint with all that training needs to continue, except frozen weights.

        Call it between calls of `train`. Under torchrun, call it on every rank, and rank 0 writes.

        Args:
            folder: Where to write. An earlier checkpoint there is replaced atomically.
            extra: Your own tensors, numbers and strings, in lists and dictionaries.
        """
        save(self, Path(folder).expanduser(), extra)

    def load(self, folder: str | Path, allow: Collection[str] = ()) -> Any:
        """Restore the strategy and torch's random state from a checkpoint, to continue training.

        The strategy must have been built as the saved one was, except that it may have more classes
        and a larger pool. If the checkpoint is refused, the strategy is unchanged.

        Args:
            folder: A checkpoint's folder, or a run's.
            allow: The names of training options that differ from the checkpoint's on purpose, such
                as "lr".

        Returns:
            The `extra` that was passed to `save`.
        """
        return load(self, folder, [allow] if isinstance(allow, str) else allow)

    def own_state(self) -> dict[str, Any]:
        """The checkpoint's entries for what the strategy keeps outside its model and plugins."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """Restore those entries. The model has been loaded."""

    def unsaved_parts(self) -> list[str]:
        """The names of the parts whose state a checkpoint lacks."""
        return [type(plugin).__name__ for plugin in self.plugins if loses_state(plugin)]

    @property
    def saved_plugins(self) -> dict[str, Any]:
        """The plugins that a checkpoint holds, by their names there."""
        saved = [plugin for plugin in self.plugins if hasattr(plugin, "state_dict")]
        return by_class_name((type(plugin).__name__, plugin) for plugin in saved)

    def _claim_optimizer_state(self) -> None:
        """Give loaded state to the parameters that a plugin has only now added."""
        if self.optimizer_state.waiting:
            self.optimizer_state.claim(self.optimizer, named_parameters(self))
