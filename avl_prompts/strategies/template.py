"""The Avalanche template that all prompt strategies share."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.optim import Optimizer

from avl_prompts import distributed
from avl_prompts.backbones.hardware import Precision, resolve_device, resolve_dtype
from avl_prompts.backbones.loading import check_nothing_to_train
from avl_prompts.backbones.preprocess import Augment
from avl_prompts.backbones.vit import DEFAULT_BACKBONE, FrozenViT
from avl_prompts.data.augment import PAPERS_AUGMENT
from avl_prompts.data.floats import FloatImages
from avl_prompts.data.loader import BatchLoader
from avl_prompts.distributed import Shard
from avl_prompts.evaluation.evaluator import make_evaluator, silent_evaluator
from avl_prompts.models.base import PromptModel
from avl_prompts.optimizers import OptimizerState, adam, add_parameters
from avl_prompts.storage.checkpoint import read_checkpoint, write_checkpoint
from avl_prompts.strategies.classes import Scenario, SeenClasses, TaskLoss
from avl_prompts.strategies.queries import QueryCache
from avl_prompts.strategies.resting import resting_rows
from avl_prompts.strategies.rollback import Rollback
from avl_prompts.strategies.rules import PevalMode, SharedOptions, SharedRules, check_options
from avl_prompts.strategies.saving import collect_state, named_parameters, restore_state


class TemplateOptions(SharedOptions, total=False):
    """The keywords of `PromptTemplate` whose default is the same for every method."""

    recent_batches: int
    peval_mode: PevalMode
    compile: bool
    query_cache_mb: float


class PromptTemplate(SharedRules, SupervisedTemplate):
    """Trains the `PromptModel` that `build_model` makes from the frozen backbone.

    Keywords not listed here are Avalanche's.

    Args:
        train_mb_size: Under torchrun, the size of the minibatch that the processes share.
        train_epochs: By default `default_epochs`, and one pass on an online stream.
        backbone: A timm ViT, which is copied, or the name of a pretrained one.
        image_size: The side that images are resized to. By default the backbone's own.
        precision: The format of the frozen weights. "auto" is bf16 where the hardware has it.
            Prompts, head and optimizer are always fp32.
        scenario: "class" ranks all classes seen so far, and never reads a task label. "task"
            ranks the classes of each test image's task.
        recent_batches: On an online stream, the loss covers the classes of so many minibatches.
        augment: What is done to training batches, on the device. None turns it off. The default
            is left out for a dataset whose own transforms are random.
        test_crop: The central fraction of each side that unaugmented images keep.
        float_images: What a dataset's floats are: "pixels" in [0, 1], "prepared" for the
            backbone, or the `Normalize` that they went through. "auto" finds out.
        check_class_names: Refuse a dataset that gives a known label to a class of another name.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        max_grad_norm: The gradient's norm is clipped to this. None turns clipping off.
        device: "auto" is CUDA where there is one.
        evaluator: By default `make_evaluator()`. None computes the same metrics in silence.
        compile: Run full minibatches through `torch.compile`, and on CUDA as CUDA graphs.
        query_cache_mb: The memory for test images' queries, which L2P and DualPrompt then do not
            compute again at each evaluation. 0 turns this off.
    """

    model: PromptModel
    mb_output: Tensor
    loss: Tensor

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
        eval_every: int = -1,
        peval_mode: PevalMode = "epoch",
        compile: bool = False,
        query_cache_mb: float = 256,
    ) -> None:
        sizes = {"train_mb_size": train_mb_size, "eval_mb_size": eval_mb_size}
        check_options(optimizer, lr, max_grad_norm, train_epochs=train_epochs, **sizes)
        check_nothing_to_train(backbone)
        device = resolve_device(device)
        distributed.join(device)
        dtype = resolve_dtype(precision, device)
        frozen = FrozenViT(backbone, image_size=image_size, dtype=dtype, test_crop=test_crop)
        model = build_model(frozen).to(device)
        distributed.copy_from_main(model.parameters())
        classes = SeenClasses(model.head.out_features, scenario, recent_batches, device)
        self.needs_boundaries = model.needs_boundaries
        self.network = model
        self.lr = lr
        self.optimizer_state = OptimizerState()
        self.shard = Shard()  # This process's rows of the current minibatch.
        self.queries = QueryCache(query_cache_mb)
        self._rollback = Rollback(self, self.queries)
        self._method_loss: Tensor | float = 0.0
        super().__init__(
            model=model,
            optimizer=optimizer(model.parameters(), lr=lr),
            criterion=TaskLoss(classes),
            train_epochs=train_epochs,
            device=device,
            plugins=plugins,
            evaluator=silent_evaluator if evaluator is None else evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
            **sizes,
        )
        self.set_rules(
            classes, frozen.preprocess, augment, max_grad_norm, float_images, check_class_names
        )
        if compile:  # Other sizes are rare, and each would be compiled on its own.
            place = distributed.rank(), distributed.world_size()
            full = self.train_mb_size, self.eval_mb_size
            frozen.compiled_sizes = {len(Shard(size, *place).rows) for size in full}
        if distributed.rank():
            self.evaluator.loggers = []

    def save(self, folder: str | Path, extra: Any = None) -> None:
        """Write everything that training needs to go on, without the backbone.

        An earlier checkpoint in `folder` is replaced in one step. `extra` may hold tensors,
        numbers and strings in lists and dictionaries, and is returned by `load`. Under torchrun,
        call this on every rank: rank 0 writes.
        """
        state = collect_state(self) | {"extra": extra}
        distributed.on_main(lambda: write_checkpoint(Path(folder).expanduser(), state))

    def load(self, folder: str | Path, allow: Collection[str] = ()) -> Any:
        """Go on from a checkpoint, or from a run's folder. A refused one changes nothing.

        The strategy must have been built as the saved one was, except that it may have more
        classes and a larger pool. `allow` names the training settings that differ on purpose,
        such as "lr". The global random state becomes the saved one.
        """
        state = distributed.on_main(lambda: read_checkpoint(folder))
        restore_state(self, state, allow)
        return state["extra"]

    @property
    def training_settings(self) -> dict[str, Any]:
        """The method's own settings that shape training and not the model, for checkpoints."""
        return {}

    def inherit_defaults(self, saved: dict[str, Any]) -> None:
        """Take a checkpoint's value for each unset keyword whose default has ever changed."""

    def check_model_and_optimizer(
        self, reset_optimizer_state: bool | None = None, **kwargs: Any
    ) -> None:
        if reset_optimizer_state is None:
            reset_optimizer_state = not self.online
        if not self.online:
            labels = self._labels.pop(0)
            self.classes.add(labels, self.experience)
            self.model.begin_experience({label for label, _ in labels})
        add_parameters(self.optimizer, self.model.parameters())
        if reset_optimizer_state:
            self.optimizer_state.reset(self.optimizer)

    def forward(self) -> Tensor:
        """Plain logits in training, where LwF reads them. In evaluation, non-rivals are -inf."""
        if self.is_training:
            features, self._method_loss = self.model.training_features(self.mb_x)
            return self.model.training_logits(features)
        tasks = self._known_tasks()
        experience = None if tasks is None else self.classes.experience_of(tasks)
        logits = self.model.head(self.model.features(self.mb_x, experience))
        return self._among_rivals(self._for_metrics(logits))

    def criterion(self) -> Tensor:
        loss, self._method_loss = super().criterion() + self._method_loss, 0.0
        return loss

    def backward(self) -> None:
        super().backward()
        if self.shard.ranks > 1:
            self.loss = self.loss.detach()
            gradients = [p.grad for p in self._optimized() if p.grad is not None]
            self.shard.average([self.loss, *gradients])
            self.mb_output = self._for_metrics(self.mb_output.detach())

    def optimizer_step(self) -> None:
        self._claim_optimizer_state()
        with resting_rows(self.optimizer, self.model.head.parameters() if self.online else ()):
            super().optimizer_step()

    def training_epoch(self, **kwargs: Any) -> None:
        try:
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

    def _guarding(self) -> AbstractContextManager[None]:
        return self._rollback.guarding()

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._rollback.begin_experience()
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        self._rollback.between_experiences = True

    def _after_training(self, **kwargs: Any) -> None:
        self._rollback.between_experiences = False
        super()._after_training(**kwargs)

    def _claim_optimizer_state(self) -> None:
        if self.optimizer_state.waiting:
            self.optimizer_state.claim(self.optimizer, named_parameters(self))

    def _before_forward(self, **kwargs: Any) -> None:
        super()._before_forward(**kwargs)
        self._claim_optimizer_state()
        self.model.backbone.hold(self.mb_x)  # A plugin's own pass then repeats no query.

    def _unpack_minibatch(self) -> None:
        if distributed.world_size() > 1:
            if not isinstance(self.dataloader, BatchLoader):
                raise ValueError("A plugin replaced the data loader, which takes one process")
            self.shard = self.dataloader.shard
        backbone = self.model.backbone
        if backbone.compiled_sizes and self.device.type == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        reuses = self.model.uses_query and not self.is_training
        key = self.queries.key(self.mb_x) if reuses else None
        super()._unpack_minibatch()
        if key is not None:
            x = self.mb_x
            backbone.hold(x, self.queries.get(key, lambda: backbone.embed_and_query(x)[1]))

    def _for_metrics(self, logits: Tensor) -> Tensor:
        """From here on, logits and labels are those of all processes, so any metric is right."""
        self.mbatch[1:] = map(self.shard.gather, self.mbatch[1:])
        return self.shard.gather(logits)
