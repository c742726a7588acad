"""The options of the methods that prompt methods are compared with, at their authors' settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive
from avl_prompts.config.methods import Schedule
from avl_prompts.config.options import option
from avl_prompts.config.training import DEFAULT_BACKBONE, Presets, PromptOptions

# Two epochs in batches of 128 would be a few steps.
# The authors' rates are too low for so short a schedule, so these were chosen on validation images.
_SHORT = {"batch_size": 24, "prompts.schedule": "cosine"}
# How the authors read CIFAR-100: their weights, pixels in [0, 1], and whole test images.
_AUTHORS = {"backbone": DEFAULT_BACKBONE, "pixel_mean": (0,), "pixel_std": (1,), "test_crop": 1.0}
_CROPPED = {"test_crop": 0.875}
_RANPACS_AUTHORS: Presets = {
    "authors": _AUTHORS | {"interpolation": "bicubic"},
    "authors imagenet-r": _CROPPED,
    "authors cub200": _CROPPED,
}


@dataclass(frozen=True, kw_only=True)
class SimpleCILOptions(PromptOptions):
    NEEDS_BOUNDARIES = "SimpleCIL"
    TAKES_STEPS = False
    USELESS_PLUGINS = ("projection", "contrast")
    PRESETS: ClassVar[Presets] = _RANPACS_AUTHORS  # Its published figure is theirs.

    train_epochs: int = 1


@dataclass(frozen=True, kw_only=True)
class RanPACOptions(PromptOptions):
    NEEDS_BOUNDARIES = "RanPAC"
    TRAINS_FIRST_TASK_ONLY = True
    USELESS_PLUGINS = ("projection", "contrast")
    PLUGINS: ClassVar[Mapping[str, str]] = {"statistics": "class_statistics"}
    PRESETS: ClassVar[Presets] = {
        "always": {"statistics.size": 10_000},
        "small": _SHORT | {"statistics.size": 2000, "lr": 0.3},
        **_RANPACS_AUTHORS,
    }

    adapter_width: int = option(64, check=check_counts)
    """The width of each adapter's bottleneck."""
    adapter_scale: float = option(0.1, check=check_positive)
    """The factor on each adapter's output."""
    dropout: float = option(0.1, check=check_non_negative)
    """The dropout rate in each adapter's bottleneck."""
    schedule: Schedule = option("epoch-cosine", first_default="cosine")
    """The learning rate's schedule within the first task. "cosine" falls at every step, and the
    authors' "epoch-cosine" once per epoch."""
    class_statistics: bool = option(True, kind="indirect", flag=None)
    """It cannot be turned off, because later tasks are learned by the class statistics alone."""
    lr: float = 0.01
    train_mb_size: int = 48
    train_epochs: int = 20
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.class_statistics:
            raise ValueError("RanPAC needs class statistics, which alone learn its later tasks")
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")


@dataclass(frozen=True, kw_only=True)
class _PlannedOptions(PromptOptions):
    """CODA-Prompt and InfLoRA plan for a number of tasks, and train alike."""

    num_tasks: int = option(10, flag="tasks", check=check_counts)
    """The number of tasks to plan for. Any further task is learned as the last planned one is."""
    schedule: Literal["epochs", Schedule] = "epochs"
    """The learning rate's schedule within each task. "epochs" is the authors' quarter of a cosine,
    which changes once per epoch from the third on."""
    train_mb_size: int = 128
    train_epochs: int = 20
    max_grad_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class CODAOptions(_PlannedOptions):
    NEEDS_BOUNDARIES = "CODA-Prompt"
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"epochs": 50},
        "small": _SHORT | {"lr": 0.003},
        "authors": _AUTHORS | {"backbone": f"{DEFAULT_BACKBONE}_ft_in1k", "min_crop_area": 0.08},
        "authors imagenet-r": _CROPPED,
    }

    pool_size: int = option(100, check=check_counts)
    """The number of components in each layer, which the tasks share equally."""
    layers: tuple[int, ...] = (0, 1, 2, 3, 4)
    """The layers that get a prefix."""
    length: int = option(4, check=check_counts)
    """The number of keys in a component's prefix, which has as many values."""
    lr: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool_size < self.num_tasks:
            raise ValueError(f"pool_size must be at least the number of tasks, {self.num_tasks}")
        if not self.layers or len(set(self.layers)) < len(self.layers):
            raise ValueError(f"layers must be distinct and not empty, got {self.layers}")


@dataclass(frozen=True, kw_only=True)
class InfLoRAOptions(_PlannedOptions):
    NEEDS_BOUNDARIES = "InfLoRA"
    USELESS_PLUGINS = ("projection",)
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"epochs": 50, "prompts.threshold": 0.98},
        "small": _SHORT | {"lr": 0.0015},
        "authors": _AUTHORS | {"min_crop_area": 0.08},
        "authors imagenet-r": _CROPPED,
        "authors cub200": _CROPPED | {"min_crop_area": 0.05, "interpolation": "bicubic"},
    }

    rank: int = option(10, check=check_counts)
    """The rank of each task's change to the keys and to the values of every layer."""
    threshold: float = option(0.95, check=check_fractions)
    """The share of the energy of the first task's inputs to protect. It rises towards 1 over the
    tasks."""
    num_samples: int | None = option(None, check=check_counts)
    """The number of a task's images from which its input directions are measured. By default
    all."""
    lr: float = 5e-4
