"""The base of every prompt method's model: a frozen backbone, what prompts it, and a head."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

import torch
from torch import Tensor, nn

from avl_prompts.backbones.edits import Edit
from avl_prompts.backbones.frozen import Frozen, identify
from avl_prompts.backbones.tuned import TunedViT
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_counts
from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.config.training import PromptOptions
from avl_prompts.heads.base import Head, as_head
from avl_prompts.heads.solved import SolvedHead, training_logits
from avl_prompts.heads.statistics import ClassStatistics, check_memory
from avl_prompts.models.blocks import LayerTokens, LowRankChanges, Prefixes, PromptTokens
from avl_prompts.models.protocol import Prompt
from avl_prompts.models.versions import grown

if TYPE_CHECKING:
    from avl_prompts.passes import ImageSet

_learner: ContextVar[str | None] = ContextVar("learner", default=None)


@contextmanager
def learning(identity: str | None) -> Iterator[None]:
    """Within it, the model with this `identity` and its copies give the logits that the loss reads.

    EWC, LwF and users' plugins call `model(x)` for those, in either module mode and on deep copies.
    A flag on the model would stay set in a copy that outlives the training.
    """
    token = _learner.set(identity)
    try:
        yield
    finally:
        _learner.reset(token)


class PromptModel(nn.Module):
    """The base class of a prompt method's model: a frozen backbone, prompts and a head.

    A subclass builds its learned parts, and overrides `edits` or `tokens`.

    `forward` and `features` compute inference whether or not the module is in training mode, and
    must treat each image independently of its batch. Put whatever differs in training into
    `training_features`. The reason is that Avalanche leaves a model in training mode, and LwF calls
    its copy that way.

    Args:
        backbone: The frozen backbone.
        head: The number of classes for a linear head, or a module with `out_features`.
        options: The strategy's options.
    """

    backbone: FrozenViT
    head: Any
    uses_query = False
    """Whether inference reads the unprompted backbone's feature, which evaluation then caches."""
    finishing_changes_predictions = True
    """Set it to False if `finish_experience` only prepares the next task. An evaluation in mid-task
    then need not call it."""
    counters: tuple[str, ...] = ()
    """The names of the buffers that `training_features` adds to. Under torchrun, the additions of
    all ranks are summed."""
    growing: tuple[str, ...] = (
        *("head.weight", "head.bias", "head.trained.weight", "head.trained.bias"),
        "head.statistics.",
    )
    """The prefixes of the state dict's entries that may have more rows than a checkpoint's."""

    def __init__(self, backbone: FrozenViT, head: int | nn.Module, options: PromptOptions) -> None:
        super().__init__()
        self.identity = uuid4().hex
        self.backbone = backbone
        self.options = options
        self.head = head if isinstance(head, nn.Module) else _linear_head(backbone.width, head)

    @classmethod
    def build(
        cls, backbone: str | nn.Module, classes: Any, options: Any, dtype: torch.dtype
    ) -> Self:
        """Build the model, for training or `load_model`. `classes` is a number or a list of
        names."""
        size, crop = options.image_size, options.test_crop
        return cls(
            FrozenViT(backbone, image_size=size, dtype=dtype, test_crop=crop), classes, options
        )

    @property
    def trains_on_fixed_queries(self) -> bool:
        """Whether a step's queries are those of the unaugmented images, computed once per task."""
        return False

    @property
    def trained_head(self) -> Any:
        """The head that gradients train, whether or not a solved one predicts."""
        return self.head.trained if isinstance(self.head, SolvedHead) else self.head

    def forward(self, x: Tensor) -> Tensor:
        """Logits of all classes, unmasked. Plugins that call it in training get the loss's."""
        if _learner.get() == self.identity:
            return self.training_logits(self.features(x))
        return self.head(self.head_input(x))

    def edits(self, x: Tensor) -> Mapping[int, Edit]:
        """The changes to the backbone's layers for the images `x`."""
        return {}

    def tokens(self, x: Tensor) -> Tensor | None:
        """The prompt tokens for the images `x`, as (length, width) or (batch, length, width)."""
        return None

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        """The pooled features.

        Args:
            x: A batch of images.
            experience: In task-incremental evaluation, the index of the experience that taught each
                image's task, or -1 if none did.
            layers: The layers whose inner features follow, as further columns. A solved head reads
                these, unless an override leaves this argument out.
        """
        return self.backbone(self.backbone.embed(x), self.edits(x), self.tokens(x), layers)

    def head_input(self, x: Tensor, *experience: Any) -> Tensor:
        """`features`, followed by those of any inner layers that the head reads."""
        layers = self.head.layers if isinstance(self.head, Head) else ()
        inner: Any = {"layers": layers} if layers else {}
        return self.features(x, *experience, **inner)

    def training_logits(self, features: Tensor) -> Tensor:
        """The head's output in a training step."""
        return training_logits(self.head, features)

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The features for a training step, and the method's own term of the loss."""
        return self.features(x), 0.0

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        """Called once before the first step of each experience, and never on online streams."""

    def read_experience(self, images: "ImageSet") -> None:
        """Called after `begin_experience`, for a method that reads a task's images before
        training."""

    def finish_experience(self, images: "ImageSet") -> None:
        """Called after each experience's training, and before any evaluation of its result.

        It may change predictions, as by setting prototypes. An evaluation in mid-task calls it too,
        and then undoes what it did to the model.
        """

    def parameter_groups(self) -> Mapping[str, float]:
        """Name the submodules or parameters with a rate of their own, as a multiple of `lr`."""
        return {}

    def prompt_parameters(self) -> Iterator[Prompt]:
        """The prompts that gradient projection protects.

        By default they are those of the model's building blocks, such as `Prefixes`.
        """
        for module in self.modules():
            if isinstance(module, Prefixes | LowRankChanges | PromptTokens | LayerTokens):
                yield from module.prompt_parameters()

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield (space, activations) for the spaces of `prompt_parameters`, for the images `x`."""
        embedded, tokens = self.backbone.embed(x), self.tokens(x)
        if tokens is not None:
            yield "tokens", self.backbone.patches(embedded)
            yield "tokens", tokens
        yield from self.backbone.activations(embedded, self.edits(x), tokens)

    def stored_options(self) -> dict[str, Any]:
        """The options as a checkpoint stores them. Equivalent options must give the same result."""
        return self.options.values()

    def learned_parameters(self) -> int:
        """The number of parameters that have been trained so far."""
        return sum(parameter.numel() for parameter in self.parameters())

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """Load a checkpoint's state dict, in place of all that the model has learned.

        Where the head or the pool is larger than the saved one, its other rows stay as they are.
        """
        as_head(self.head).clear_statistics()
        # A part that a later task added has the form of the first task's.
        own = {_as_first_task(name): value for name, value in self.state_dict().items()}
        try:
            self.load_state_dict(
                {
                    name: grown(saved, own.get(_as_first_task(name), saved))
                    if name.startswith(self.growing)
                    else saved
                    for name, saved in weights.items()
                }
            )
        except RuntimeError as error:
            raise ValueError(f"The checkpoint does not fit the model: {error}") from error


def _linear_head(width: int, num_classes: int) -> nn.Linear:
    check_counts(num_classes=num_classes)
    head = nn.Linear(width, num_classes)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head


def _as_first_task(name: str) -> str:
    return re.sub(r"\.tasks\.\d+\.", ".tasks.0.", name)


def build_prompt_model(
    model: type[PromptModel],
    backbone: str | nn.Module,
    classes: Any,
    options: Any,
    dtype: torch.dtype,
) -> PromptModel:
    """Call `model.build`, and set up the preprocessing that the options ask for.

    For fp16, the backbone's fingerprint is taken before the cast, since rounding would change it.
    """
    is_fp16 = dtype == torch.float16
    result = model.build(backbone, classes, options, torch.float32 if is_fp16 else dtype)
    result.backbone.preprocess.follow(options)
    if is_fp16:
        identify(result)
        for module in result.modules():
            if isinstance(module, Frozen | TunedViT):
                module.cast(dtype)
    return result


def solved_head(
    model: nn.Module,
    trained: nn.Module,
    shape: tuple[int, int],
    options: StatisticsOptions,
    device: torch.device | None,
) -> SolvedHead:
    """An empty solved head, to stand in the place of the model's head `trained`.

    `shape` is the width of the features and the number of classes. `device` is where the head will
    be solved, which must have the memory for that. With None, it only has to predict.
    """
    has_layers = (
        isinstance(model, PromptModel)
        and options.head == "head"
        and "layers" in inspect.signature(model.features).parameters
    )
    backbone: Any = model.backbone if has_layers else None
    layers, random_only = options.inner_layers, options.features == "random"
    if layers and not has_layers:
        raise ValueError(
            "inner_layers needs a PromptModel whose method `features` takes `layers`, and "
            f"{type(model).__name__} is none"
        )
    if layers is None and has_layers and not random_only:
        layers = (7 * backbone.depth // 12, 10 * backbone.depth // 12)
    layers = tuple(sorted(set(layers or ())))
    widths = [shape[0], *([backbone.width] * len(backbone.taps(layers)) if layers else ())]
    if device is not None:
        check_memory(options.size + (0 if random_only else sum(widths)), device)
    statistics = ClassStatistics(widths, shape[1], options.size, options.seed, random_only)
    return SolvedHead(trained, statistics.to(device), layers)
