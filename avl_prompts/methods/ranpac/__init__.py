"""The options and the names of RanPAC."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.plugins import RANPAC_SIZE
from avl_prompts.config.training import (
    AS_PUBLISHED,
    CROPPED,
    SHORT_RUN,
    OptimizerKind,
    Presets,
    PromptOptions,
    Schedule,
)

AUTHORS: Presets = {
    "authors": AS_PUBLISHED | {"interpolation": "bicubic"},
    "authors imagenet-r": CROPPED,
    "authors cub200": CROPPED,
}


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(PromptOptions):
    """RanPAC and EASE have the same adapters, and train them alike."""

    adapter_width: int = option(64, check=check_counts)
    """The width of each adapter's bottleneck."""
    adapter_scale: float = option(0.1, check=check_positive)
    """The factor on each adapter's output."""
    dropout: float = option(0.1, check=check_non_negative)
    """The dropout rate in each adapter's bottleneck."""
    optimizer: OptimizerKind = "sgd"
    weight_decay: float | None = 5e-4
    train_mb_size: int = 48
    train_epochs: int = 20
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")


@dataclass(frozen=True, kw_only=True)
class RanPACOptions(AdapterOptions):
    NEEDS_BOUNDARIES = "RanPAC"
    TRAINS_FIRST_TASK_ONLY = True
    USELESS_PLUGINS = ("projection", "contrast", "alignment")
    PLUGINS: ClassVar[Mapping[str, str]] = {"statistics": "class_statistics"}
    PRESETS: ClassVar[Presets] = {
        "always": {"statistics.size": RANPAC_SIZE, "statistics.features": "random"},
        "small": SHORT_RUN | {"statistics.size": 2000, "lr": 0.3},
        **AUTHORS,
    }

    class_statistics: bool = option(True, kind="indirect", flag=None)
    """It cannot be turned off, because later tasks are learned by the class statistics alone."""
    schedule: Schedule = option("epoch-cosine", inherits=True)
    lr: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.class_statistics:
            raise ValueError("RanPAC needs class statistics, which alone learn its later tasks")


METHODS = built_in("ranpac", RanPACOptions, "RanPAC", "RanPACModel")
