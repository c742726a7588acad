"""How a prompt method trains: a task, an epoch and a step."""

from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar

import torch
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import trigger_plugins
from torch import Tensor, nn

from avl_prompts import distributed
from avl_prompts.backbones.loading import check_nothing_to_train, load_vit
from avl_prompts.backbones.memo import digest
from avl_prompts.config.method import PLUGINS, imported
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.training import PromptOptions
from avl_prompts.data.loader import BatchLoader
from avl_prompts.distributed import Shard
from avl_prompts.heads.base import as_head
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.models.tuned import TunedModel
from avl_prompts.optimizers import gradients
from avl_prompts.passes import ImageSet
from avl_prompts.plugins.drift_limit import DriftLimit
from avl_prompts.training.base import Strategy
from avl_prompts.training.foreign import acting, changed
from avl_prompts.training.replaying import StepReplay
from avl_prompts.training.seen_classes import TaskLoss


class PromptTemplate(Strategy, SupervisedTemplate):
    """The Avalanche `SupervisedTemplate` from which every prompt method derives.

    It trains a `PromptModel` on a frozen backbone. To define a method, derive from it and set
    `Model` and `Options`. All arguments are keywords. Besides the fields of `Options`, and
    Avalanche's `eval_every` and `peval_mode`, it takes those below.

    Keyword Args:
        num_classes (int): The number of classes. Labels run from 0 to `num_classes - 1`. The CLIP
            methods take `class_names` instead.
        backbone (str | nn.Module): The name of a pretrained timm ViT or open_clip model, or such a
            model, which is copied. The default ViT is "vit_base_patch16_224.augreg_in21k".
        augment (Callable | None): A function of (pixels, size) that augments training batches on
            the device, or None for no augmentation. The default is `CropAndFlip(min_crop_area,
            flip)`. Unless one of these three keywords is given, it is skipped for a dataset whose
            own transforms are random.
        optimizer (str | Callable): The option of that name, or a function that builds the
            optimizer, as `optimizer(parameters, lr=lr)`.
        plugins (Sequence): Avalanche's plugins, or this library's.
        evaluator (EvaluationPlugin | None): The default is `make_evaluator()`. None computes the
            same metrics without printing them.
    """

    Model: ClassVar[type[PromptModel]]
    """The class of the method's model."""
    Options: ClassVar[type[PromptOptions]] = PromptOptions
    """The dataclass whose fields are the method's keywords."""
    replayable: ClassVar[bool]
    """Set it to True in your class, to let `cuda_graph` replay its step and its model's."""
    options: PromptOptions
    """The values of the options in use."""
    model: PromptModel
    """The model that is being trained."""
    mb_output: Tensor
    mb_method_loss: Tensor | float = 0.0
    """The model's own term of the loss for the current minibatch, which `forward` computes."""
    loss: Tensor
    shard = Shard()
    """This process's rows of the current minibatch."""
    _STEP_VALUES = (*Strategy._STEP_VALUES, "mb_method_loss")

    # Construction

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.step_replay = StepReplay()
        if self.options.compile:  # Other sizes are rare, and each would be compiled on its own.
            place = distributed.rank(), distributed.world_size()
            full = self.train_mb_size, self.eval_mb_size
            self.model.backbone.compiled_sizes = {len(Shard(size, *place).rows) for size in full}
            self.model.backbone.compiles_graphs = not self.options.cuda_graph  # They cannot nest.
        if distributed.rank():
            self.evaluator.loggers = []

    @property
    def needs_boundaries(self) -> str | None:
        """The part of the method that needs task boundaries, or None.

        An online stream never calls a model's per-task hooks, so a user's model that overrides one
        needs boundaries. This library's own methods declare that in their options.
        """
        model = self.model
        hooks = model.begin_experience, model.read_experience, model.finish_experience
        own = [
            hook.__qualname__ for hook in hooks if not hook.__module__.startswith("avl_prompts.")
        ]
        return super().needs_boundaries or next(iter(own), None)

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        if not issubclass(getattr(self, "Model", PromptModel), TunedModel):
            check_nothing_to_train(backbone)
        elif self.options.compile:
            raise ValueError("compile is for a frozen backbone, and this method's backbone trains")
        if wide_defaults(self.Options.specs()):
            backbone = load_vit(backbone, self.options.image_size)
            self.options = self.Options.at_width(backbone.embed_dim, self.given)
        distributed.join(self.device)
        model = super().build_model(backbone, classes, dtype)
        distributed.copy_from_main(model.parameters())
        return model

    def template_keywords(self) -> dict[str, Any]:
        return {"model": self.network, "criterion": TaskLoss(self.classes)}

    def _with_option_plugins(self, plugins: list[Any]) -> list[Any]:
        options = self.options
        for name in (*options.USELESS_PLUGINS, *options.PLUGINS):
            kind = imported(PLUGINS[name][1])
            is_there = any(isinstance(plugin, kind) for plugin in plugins)
            if is_there and name in options.USELESS_PLUGINS:
                raise ValueError(f"{type(self).__name__} has nothing for {kind.__name__} to act on")
            if not is_there and name in options.PLUGINS and getattr(options, options.PLUGINS[name]):
                always, flags = options.PRESETS.get("always", {}), kind.Options.flags()
                plugins = [*plugins, kind(**{flags[k]: always[k] for k in flags if k in always})]
        if options.drift_limit is None or any(isinstance(p, DriftLimit) for p in plugins):
            return plugins
        return [DriftLimit(options.drift_limit), *plugins]

    def _check_distributed_training_compatibility(self) -> bool:
        """Plugins do not need Avalanche's own distributed support, which is not used."""
        return True

    # A task

    def _before_training(self, **kwargs: Any) -> None:
        distributed.share_random_state()
        distributed.copy_from_main(self.model.parameters())
        super()._before_training(**kwargs)

    def _before_training_exp(self, **kwargs: Any) -> None:
        """Avalanche's sequence, with the model's own start of a task before the optimizer's."""
        self._before_train_dataset_adaptation(**kwargs)
        self.train_dataset_adaptation(**kwargs)
        self._after_train_dataset_adaptation(**kwargs)
        self.make_train_dataloader(**kwargs)
        if not self.online:
            self.model.begin_experience({label for label, _ in self.classes.history[-1]})
            self.model.read_experience(ImageSet.of_task(self, kwargs.get("num_workers", 0)))
        self.check_model_and_optimizer(**kwargs)
        trigger_plugins(self, "before_training_exp", **kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        super().train_dataset_adaptation(**kwargs)
        self._task_images = self.adapted_dataset  # Before a plugin adds to them or replaces them.
        self.model.backbone.store.set_task(self.experience.dataset)

    def make_optimizer(self, reset_optimizer_state: bool | None = None, **kwargs: Any) -> None:
        """By default, each task starts with an empty state."""
        resets = not self.online if reset_optimizer_state is None else reset_optimizer_state
        super().make_optimizer(resets, **kwargs)

    def end_task(self, **kwargs: Any) -> None:
        super().end_task(**kwargs)
        self._forget_task()

    def _train_cleanup(self) -> None:
        super()._train_cleanup()
        self.step_replay.forget()
        self._forget_task()

    def _forget_task(self) -> None:
        self._task_images, self.mb_method_loss = None, 0.0
        self.model.backbone.store.set_task(None)

    # An epoch and a step

    def training_epoch(self, **kwargs: Any) -> None:
        is_later = self.options.TRAINS_FIRST_TASK_ONLY and self.clock.train_exp_counter
        if is_later or not self.options.TAKES_STEPS:
            return
        step = (
            partial(self.step_replay.step, self) if self.options.cuda_graph else self.training_step
        )
        for batch in self.dataloader:
            if self._stop_training:
                break
            self.mbatch, unaugmented = batch, batch[0]
            self._unpack_minibatch()
            with self.model.backbone.store.holding(self.mb_x, self._fixed_queries(unaugmented)):
                self._before_training_iteration(**kwargs)
                step(**kwargs)
                self._after_training_iteration(**kwargs)
        self._check_finite()

    def training_step(self, **kwargs: Any) -> None:
        """One update, from the prepared minibatch on the device.

        Loading, augmenting and counting steps stay outside. Unless a plugin or fp16 does, nothing
        here reads a value from the device.
        """
        self.optimizer.zero_grad()
        self.loss, self.mb_method_loss = self._make_empty_loss(), 0.0

        self._before_forward(**kwargs)
        with self._holding_minibatch():  # The images, as the plugins have left them.
            self.mb_output = self.forward()
            self._after_forward(**kwargs)
            self.loss += self.criterion()

            self._before_backward(**kwargs)
            self.backward()
            self._after_backward(**kwargs)

            self._before_update(**kwargs)
            self.optimizer_step()
            self._after_update(**kwargs)

    def forward(self) -> Tensor:
        """The minibatch's logits. In evaluation, those of classes that do not compete are -inf."""
        model = self.model
        if self.is_training:
            counted = model.counters if model.training else ()
            with self.shard.counting([model.get_buffer(name) for name in counted]):
                features, loss = model.training_features(self.mb_x)
            # A plugin's pass that stops at the head leaves the step's own term as it is.
            logits, self.mb_method_loss = model.training_logits(features), loss
            return logits
        kept = model.backbone.store.held(self.mb_x, "features")
        features = self._head_input(self.mb_x) if kept is None else kept
        return self._masked_logits(self._for_metrics(model.head(features)))

    def _head_input(self, x: Tensor) -> Tensor:
        tasks = self._known_tasks()
        return self.model.head_input(
            x, None if tasks is None else self.classes.experience_of(tasks)
        )

    def criterion(self) -> Tensor:
        loss = super().criterion()
        return loss + self.mb_method_loss if self.is_training else loss

    @property
    def _skips_absent_classes(self) -> bool:
        return self.online or super()._skips_absent_classes

    def eval_epoch(self, **kwargs: Any) -> None:
        backbone, store, fixed = self.model.backbone, self.model.backbone.store, self._fixed_state()
        store.begin_evaluation((backbone.setup(), fixed), self.options.query_cache_mb)
        # Later evaluations reuse the features if those are fixed, and otherwise the queries.
        name = "features" if fixed else "query"
        compute = self._head_input if fixed else lambda x: backbone.embed_and_query(x)[1]
        for batch in self.dataloader:
            self.mbatch = batch
            key = store.test_key(self.mb_x) if fixed or self.model.uses_query else None
            self._unpack_minibatch()
            with store.holding(None if key is None else self.mb_x):
                if key is not None:
                    store.get(name, self.mb_x, partial(store.test_results, key, compute))
                self._before_eval_iteration(**kwargs)
                self._before_eval_forward(**kwargs)
                self.mb_output = self.forward()
                self._after_eval_forward(**kwargs)
                self.loss = self.criterion()
                self._after_eval_iteration(**kwargs)
        self._check_finite()

    def _fixed_state(self) -> Hashable | None:
        """All that the features depend on, for a method whose later tasks will not change them."""
        options, model = self.options, self.model
        if options.TAKES_STEPS and not options.TRAINS_FIRST_TASK_ONLY:
            return None
        in_loop = ["before_eval_iteration", "before_eval_forward", "after_eval_iteration"]
        if changed(model.modules()) or acting(self.plugins, in_loop):
            return None
        state = model.state_dict().items()
        own = [digest(value) for name, value in state if not name.startswith("head.")]
        return as_head(model.head).layers, *own

    def _unpack_minibatch(self) -> None:
        if distributed.world_size() > 1:
            if not isinstance(self.dataloader, BatchLoader):
                raise ValueError(
                    "A plugin replaced the data loader, which works only with one process. Run "
                    "without torchrun, or remove the plugin."
                )
            self.shard = self.dataloader.shard
        if self.model.backbone.compiled_sizes and self.device.type == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        super()._unpack_minibatch()

    def _prepared(self, images: Tensor) -> Tensor:
        if self.options.cuda_graph and self.is_training:
            return self.step_replay.prepare(self, super()._prepared, images)
        return super()._prepared(images)

    def _fixed_queries(self, images: Tensor) -> Tensor | None:
        """The queries of the minibatch's unaugmented `images`, if the model trains on those."""
        if not self.model.trains_on_fixed_queries:
            return None
        loader, backbone = self.dataloader, self.model.backbone
        is_the_tasks = isinstance(loader, BatchLoader) and loader.source is self._task_images
        if self.online or not is_the_tasks or backbone.store.task is not self.experience.dataset:
            return backbone.embed_and_query(images)[1]
        if not backbone.store.has_all_task_queries:  # The first step fills the store.
            task = ImageSet.of_task(self, loader.num_workers)
            for _ in task.map(lambda x: backbone.embed_and_query(x)[1:]):
                pass
        return backbone.store.task_queries(loader.indices)

    def _share_gradients(self) -> None:
        if self.shard.ranks > 1:
            self.loss = self.loss.detach()
            self.shard.average([self.loss, *gradients(self.optimizer)])
            self.mb_output = self._for_metrics(self.mb_output.detach())

    def _for_metrics(self, logits: Tensor) -> Tensor:
        """Gather the logits and the labels of all processes, so that any metric is right."""
        self.mbatch[1:] = map(self.shard.gather, self.mbatch[1:])
        return self.shard.gather(logits)
