"""A prompt method's training step, as an Avalanche template."""

from typing import Any, ClassVar

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avl_prompts import distributed
from avl_prompts.backbones.loading import check_nothing_to_train, load_vit
from avl_prompts.config.method import PLUGINS, imported
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.training import PromptOptions
from avl_prompts.data.loader import BatchLoader
from avl_prompts.distributed import Shard
from avl_prompts.models.prompt_model import PromptModel, built
from avl_prompts.optimizers import add_parameters
from avl_prompts.passes import ImageSet, TaskMemo
from avl_prompts.plugins.drift_limit import DriftLimit
from avl_prompts.training.absent_classes import skipping_absent_classes
from avl_prompts.training.numerics import optimized
from avl_prompts.training.queries import QueryCache
from avl_prompts.training.rollback import RollsBack
from avl_prompts.training.saving import Saves
from avl_prompts.training.seen_classes import TaskLoss


class PromptTemplate(RollsBack, Saves, SupervisedTemplate):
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
        optimizer (Callable): Builds the optimizer, as `optimizer(parameters, lr=lr)`. The default
            is Adam, and SGD for CLIP and RanPAC.
        plugins (Sequence): Avalanche's plugins, or this library's.
        evaluator (EvaluationPlugin | None): The default is `make_evaluator()`. None computes the
            same metrics without printing them.
    """

    Model: ClassVar[type[PromptModel]]
    """The class of the method's model."""
    Options: ClassVar[type[PromptOptions]] = PromptOptions
    """The dataclass whose fields are the method's keywords."""
    options: PromptOptions
    """The values of the options in use."""
    model: PromptModel
    """The model that is being trained."""
    mb_output: Tensor
    loss: Tensor
    shard = Shard()
    """This process's rows of the current minibatch."""
    task_memo: TaskMemo | None = None
    _method_loss: Tensor | float = 0.0

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.queries = QueryCache(self.options.query_cache_mb)
        self.caches = [self.queries]
        if self.options.compile:  # Other sizes are rare, and each would be compiled on its own.
            place = distributed.rank(), distributed.world_size()
            full = self.train_mb_size, self.eval_mb_size
            self.model.backbone.compiled_sizes = {len(Shard(size, *place).rows) for size in full}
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
        if not hasattr(self, "Model"):
            raise ValueError(f"{type(self).__name__} needs a Model, the class of a PromptModel")
        check_nothing_to_train(backbone)
        if wide_defaults(self.Options.specs()):
            backbone = load_vit(backbone, self.options.image_size)
            self.options = self.Options.at_width(backbone.embed_dim, self.given)
        distributed.join(self.device)
        model = built(self.Model, backbone, classes, self.options, dtype).to(self.device)
        distributed.copy_from_main(model.parameters())
        return model

    def template_keywords(self) -> dict[str, Any]:
        return {"model": self.network, "criterion": TaskLoss(self.classes)}

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        for kind in (imported(PLUGINS[name][1]) for name in self.options.USELESS_PLUGINS):
            if any(isinstance(plugin, kind) for plugin in plugins):
                raise ValueError(f"{type(self).__name__} has nothing for {kind.__name__} to act on")
        limit = self.options.drift_limit
        return plugins if limit is None else [DriftLimit(limit), *plugins]

    def check_model_and_optimizer(
        self, reset_optimizer_state: bool | None = None, num_workers: int = 0, **kwargs: Any
    ) -> None:
        if not self.online:
            labels = self._labels.pop(0)
            self.classes.add(labels, self.experience)
            self.model.begin_experience({label for label, _ in labels})
            self.model.read_experience(ImageSet.of_task(self, num_workers))
        add_parameters(self.optimizer, self.model.parameters())
        if not self.online if reset_optimizer_state is None else reset_optimizer_state:
            self.optimizer_state.reset(self.optimizer)

    def forward(self) -> Tensor:
        """The minibatch's logits. In evaluation, those of classes that do not compete are -inf."""
        model = self.model
        if self.is_training:
            counted = model.counters if model.training else ()
            with self.shard.counting([model.get_buffer(name) for name in counted]):
                features, self._method_loss = model.training_features(self.mb_x)
            return model.training_logits(features)
        tasks = self._known_tasks()
        experience = None if tasks is None else self.classes.experience_of(tasks)
        return self._masked_logits(
            self._for_metrics(model.head(model.features(self.mb_x, experience)))
        )

    def criterion(self) -> Tensor:
        loss, self._method_loss = super().criterion() + self._method_loss, 0.0
        return loss

    def _share_gradients(self) -> None:
        if self.shard.ranks > 1:
            self.loss = self.loss.detach()
            gradients = [p.grad for p in optimized(self.optimizer) if p.grad is not None]
            self.shard.average([self.loss, *gradients])
            self.mb_output = self._for_metrics(self.mb_output.detach())

    def optimizer_step(self) -> None:
        rows = self.model.head.parameters() if self.online else ()
        self._claim_optimizer_state()
        with skipping_absent_classes(self.optimizer, rows):
            super().optimizer_step()

    def training_epoch(self, **kwargs: Any) -> None:
        try:
            is_later = self.options.TRAINS_FIRST_TASK_ONLY and self.clock.train_exp_counter
            if self.options.TAKES_STEPS and not is_later:
                super().training_epoch(**kwargs)
        finally:
            self.model.backbone.hold(None)

    def eval_epoch(self, **kwargs: Any) -> None:
        self.queries.follow(self.model.backbone)
        try:
            super().eval_epoch(**kwargs)
        finally:
            self.model.backbone.hold(None)

    def _check_distributed_training_compatibility(self) -> bool:
        """Avalanche's warning is of its own, unused, support. Here a plugin needs none."""
        return True

    def _before_training(self, **kwargs: Any) -> None:
        distributed.share_random_state()
        distributed.copy_from_main(self.model.parameters())
        super()._before_training(**kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        super().train_dataset_adaptation(**kwargs)
        self._task_images, self.task_memo = self.adapted_dataset, TaskMemo()

    def _finish_experience(self, num_workers: int = 0, **kwargs: Any) -> None:
        if not self.online:
            self.model.finish_experience(ImageSet.of_task(self, num_workers))
        self._task_images = self.task_memo = None

    def _before_forward(self, **kwargs: Any) -> None:
        super()._before_forward(**kwargs)
        self._claim_optimizer_state()
        # A plugin's own pass then repeats no query, and meets the same patches.
        queries = self.model.backbone.held_query(self.mb_x)
        with distributed.own_random_state(self.device, -1 - self.clock.train_iterations):
            self.model.backbone.hold(self.mb_x, queries, self.options.keep_patches)

    def _unpack_minibatch(self) -> None:
        if distributed.world_size() > 1:
            if not isinstance(self.dataloader, BatchLoader):
                raise ValueError(
                    "A plugin replaced the data loader, which works only with one process. Run "
                    "without torchrun, or remove the plugin."
                )
            self.shard = self.dataloader.shard
        backbone = self.model.backbone
        if backbone.compiled_sizes and self.device.type == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        images, reuses = self.mb_x, self.model.uses_query and not self.is_training
        key = self.queries.key(images) if reuses else None
        super()._unpack_minibatch()
        x = self.mb_x
        if key is not None:
            backbone.hold(x, self.queries.get(key, lambda: backbone.embed_and_query(x)[1]))
        elif self.is_training and self.model.trains_on_fixed_queries:
            backbone.hold(x, self._fixed_queries(images))

    def _fixed_queries(self, images: Tensor) -> Tensor:
        """Of the minibatch's unaugmented `images`. The first step computes the whole task's."""
        loader, embed_and_query = self.dataloader, self.model.backbone.embed_and_query
        is_the_tasks = isinstance(loader, BatchLoader) and loader.source is self._task_images
        if self.online or not is_the_tasks or self.task_memo is None:
            return embed_and_query(images)[1]
        if len(self.task_memo.known) < len(loader.source):
            for _ in ImageSet.of_task(self, loader.num_workers).map(
                lambda x: embed_and_query(x)[1:]
            ):
                pass
        queries = self.task_memo.queries(loader.indices)
        assert queries is not None
        return queries

    def _for_metrics(self, logits: Tensor) -> Tensor:
        """From here on, logits and labels are those of all processes, so any metric is right."""
        self.mbatch[1:] = map(self.shard.gather, self.mbatch[1:])
        return self.shard.gather(logits)
