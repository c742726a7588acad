"""The options that every strategy has, and those that every prompt method has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive
from avl_prompts.config.options import Options, option

DEFAULT_BACKBONE = "vit_base_patch16_224.augreg_in21k"
DEFAULT_CLIP = "ViT-B-16-quickgelu/openai"
Schedule = Literal["constant", "cosine", "epoch-cosine", "epochs", "steps"]
OptimizerKind = Literal["adam", "adamw", "sgd"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Interpolation = Literal["bilinear", "bicubic"]
Presets = Mapping[str, Mapping[str, Any]]
IMAGENET_R = {"epochs": 50, "contrast.weight": 1.0, "contrast.previous_weight": 1.0}
"""The flags that the two source papers change for ImageNet-R."""
SHORT_RUN = {"batch_size": 24, "prompts.schedule": "cosine"}
"""For the preset "small", where two epochs in the authors' batches would be only a few steps."""
AS_PUBLISHED = {
    "backbone": DEFAULT_BACKBONE,
    "pixel_mean": (0,),
    "pixel_std": (1,),
    "test_crop": 1.0,
}
"""How most authors read CIFAR-100: pixels in [0, 1], and whole test images."""
CROPPED = {"test_crop": 0.875}
_OF_STEPS = {"lr", "train_epochs", "train_mb_size", "keep_patches", "min_crop_area", "flip"}
_OF_STEPS |= {"cuda_graph", "optimizer", "momentum", "weight_decay", "schedule", "milestones"}
_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """The options that the prompt methods and the baselines share.

    A method's options derive from this class, and repeat the fields whose defaults they change.
    """

    BACKBONE: ClassVar[str] = DEFAULT_BACKBONE
    PLUGINS: ClassVar[Mapping[str, str]] = {}
    """The plugins that the strategy adds by itself, each with the option that switches it."""
    PRESETS: ClassVar[Presets] = {}
    """The flags that each preset or named dataset sets for this method, by its name. "authors"
    and "authors DATASET" say how the method's authors read images, for the paper presets."""
    NEEDS_BOUNDARIES: ClassVar[str | None] = None
    TAKES_CLASS_NAMES: ClassVar[bool] = False
    """Whether the strategy is built from `class_names`, in place of `num_classes`."""
    USES_CLIP: ClassVar[bool] = False
    """Whether the backbone is an open_clip model, in place of a timm ViT."""
    TAKES_STEPS: ClassVar[bool] = True
    TRAINS_FIRST_TASK_ONLY: ClassVar[bool] = False
    USELESS_PLUGINS: ClassVar[tuple[str, ...]] = ()
    """The plugins that would have nothing to act on, and are refused."""
    TAKES_WHOLE_STREAM: ClassVar[bool] = False

    lr: float = option(0.0028125, kind="training", flag="lr", check=check_positive)
    """The learning rate."""
    train_mb_size: int = option(24, kind="training", flag="batch_size", check=check_counts)
    """The size of a training minibatch. Under torchrun, the processes divide it among them."""
    train_epochs: int = option(5, kind="training", flag="epochs", check=check_counts)
    """The number of epochs per task. Unless it is given, an online stream gets one pass."""
    optimizer: OptimizerKind = "adam"
    """The kind of optimizer. In Python it may also be a function that builds one."""
    momentum: float = option(_MOMENTUM, kind="training", check=check_non_negative)
    """The momentum of "sgd"."""
    weight_decay: float | None = option(None, kind="training", check=check_non_negative)
    """The weight decay. None leaves the optimizer's own, which is 0, or 0.01 for "adamw"."""
    schedule: Schedule = "constant"
    """How the rate falls within each task. "cosine" falls at every step, "epoch-cosine" once per
    epoch, "epochs" as CODA-Prompt's does, and "steps" tenfold at each milestone."""
    milestones: tuple[float, ...] = (0.9,)
    """The shares of a task's steps after which the schedule "steps" lowers the rate."""
    image_size: int | None = option(None, flag="image_size", check=check_counts)
    """The side in pixels that images are resized to. The default is the backbone's own size."""
    precision: Precision = option("auto", kind="training", flag="precision")
    """The number format of the backbone. "auto" is bf16 where the hardware has it, and otherwise
    fp32. "fp16" is for GPUs without bf16, and scales the loss."""
    scenario: Literal["class", "task"] = option("class", flag=None)
    """Which classes compete in evaluation: all those seen so far ("class"), or those of the image's
    task ("task")."""
    min_crop_area: float = option(
        0.05, kind="indirect", flag="min_crop_area", check=check_fractions
    )
    """The smallest share of an image that a training crop covers. An `augment` overrides it."""
    flip: bool = option(True, kind="indirect", flag="flip")
    """Flip training images at random. An `augment` overrides it."""
    test_crop: float = option(1.0, kind="training", flag="test_crop", check=check_fractions)
    """The central fraction of each side that unaugmented images keep."""
    interpolation: Interpolation = option("bilinear", kind="training", flag="interpolation")
    """How unaugmented images are resized."""
    pixel_mean: tuple[float, ...] | None = option(None, flag="pixel_mean")
    """What is subtracted from pixels in [0, 1], in all channels or in each. None means the
    backbone's own mean."""
    pixel_std: tuple[float, ...] | None = option(None, flag="pixel_std")
    """What they are then divided by. None means the backbone's own deviation."""
    keep_patches: float = option(
        1.0, kind="training", flag="keep_patches", check=check_fractions, notable=True
    )
    """The random share of each image's patches that a training step reads. Evaluation reads all."""
    max_grad_norm: float | None = option(1.0, kind="training", flag=None, check=check_positive)
    """The gradient's norm is clipped to this. None turns clipping off."""
    float_images: Any = option("auto", kind="incidental", flag=None)
    """How to read a dataset's float images: as "pixels", as "prepared" for the backbone, or by
    undoing the `Normalize` that is given here. "auto" detects this."""
    check_class_names: bool = option(True, kind="incidental", flag=None)
    """Refuse a dataset that gives a known label to a class of another name."""
    eval_mb_size: int | None = option(128, kind="incidental", flag=None, check=check_counts)
    """The size of an evaluation minibatch."""
    device: Any = option("auto", kind="incidental", flag="device")
    """The device: cpu, cuda, cuda:N or mps. "auto" is CUDA if there is one, or else the CPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for share in self.milestones:
            check_fractions(milestones=share)
        if self.momentum >= 1 or (self.momentum != _MOMENTUM and self.optimizer != "sgd"):
            raise ValueError('momentum must be below 1, and needs optimizer="sgd"')
        for name, least in (("pixel_mean", -math.inf), ("pixel_std", 0)):
            if (given := getattr(self, name)) is not None:
                values = tuple(given) if isinstance(given, Sequence) else (given,)
                if not values or not all(least < value <= 1 for value in values):
                    raise ValueError(f"{name} must be numbers for pixels in [0, 1], got {given!r}")
                self._set(**{name: tuple(map(float, values))})

    @classmethod
    def flags(cls) -> dict[str, str]:
        """The field that each flag sets, without the flags that could have no effect."""
        idle = set() if cls.TAKES_STEPS else {*_OF_STEPS}
        if cls.TRAINS_FIRST_TASK_ONLY or not cls.TAKES_STEPS:
            idle |= {"drift_limit", "later_lr_scale"}
        return {flag: name for flag, name in super().flags().items() if name not in idle}

    def rate_factors(self, task: int) -> tuple[float, float]:
        """The factors on the head's rate and on all other rates, in the task of this index."""
        return 1.0, 1.0

    @property
    def needs_boundaries(self) -> str | None:
        """What keeps the method from learning on online streams, named as a user would know it."""
        return self.NEEDS_BOUNDARIES


def _check_limit(drift_limit: Any) -> None:
    check_positive(drift_limit=None if drift_limit == "off" else drift_limit)


@dataclass(frozen=True, kw_only=True)
class PromptOptions(TrainingOptions):
    """The options that all prompt methods share, and the base class for a new method's options.

    A new field becomes a keyword of the strategy, the flag `--prompts.NAME`, and an entry of
    checkpoints and of `results.json`. The string below the field is its `--help` text.
    """

    GROUP = "prompts"

    drift_limit: float | Literal["off"] | None = option(
        None, kind="indirect", flag="prompts.drift_limit", check=_check_limit, notable=True
    )
    """The largest mean squared change of the features in each task after the first, as a share of
    their variance. Training beyond it is taken back. "off" sets no limit."""
    later_lr_scale: float = option(
        1.0, flag="prompts.later_lr_scale", check=check_non_negative, notable=True
    )
    """After the first task, the rates of everything but the head are multiplied by this."""
    recent_batches: int = option(1, kind="training", flag="recent_batches", check=check_counts)
    """On an online stream, the loss covers the classes of this many recent minibatches."""
    compile: bool = option(False, kind="incidental", flag="compile")
    """Run full minibatches through `torch.compile`, and on CUDA as CUDA graphs."""
    cuda_graph: bool = option(False, kind="incidental", flag="cuda_graph")
    """Record the training step as a CUDA graph, and replay it. It has not yet run on a GPU."""
    query_cache_mb: float = option(256, kind="incidental", flag=None, check=check_non_negative)
    """The MiB of memory for caching the queries of test images. 0 turns the cache off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drift_limit == "off":
            self._set(drift_limit=None)

    def rate_factors(self, task: int) -> tuple[float, float]:
        return 1.0, self.later_lr_scale if task else 1.0

    @property
    def needs_boundaries(self) -> str | None:
        return super().needs_boundaries or ("later_lr_scale" if self.later_lr_scale != 1 else None)
