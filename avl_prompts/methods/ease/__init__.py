"""The options and the names of EASE."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import (
    AS_PUBLISHED,
    CROPPED,
    SHORT_RUN,
    OptimizerKind,
    Presets,
    PromptOptions,
    Schedule,
)


@dataclass(frozen=True, kw_only=True)
class EASEOptions(PromptOptions):
    NEEDS_BOUNDARIES = "EASE"
    USELESS_PLUGINS = ("projection", "contrast", "statistics", "alignment")
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"lr": 0.05, "prompts.weight_decay": 5e-3, "batch_size": 16},
        "small": SHORT_RUN | {"lr": 0.4},
        "authors": AS_PUBLISHED | CROPPED | {"interpolation": "bicubic"},
    }

    adapter_width: int = option(64, check=check_counts)
    """The width of each adapter's bottleneck."""
    adapter_scale: float = option(0.1, check=check_positive)
    """The factor on each adapter's output."""
    dropout: float = option(0.1, check=check_non_negative)
    """The dropout rate in each adapter's bottleneck."""
    others_weight: float = option(0.1, check=check_non_negative)
    """The weight that the other tasks' adapters together have in a class's score."""
    lr: float = 0.025
    optimizer: OptimizerKind = "sgd"
    weight_decay: float | None = 5e-4
    schedule: Schedule = "epoch-cosine"
    train_mb_size: int = 48
    train_epochs: int = 20
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")
        if self.drift_limit is not None:
            raise ValueError("EASE never changes earlier features, so it takes no drift_limit")


METHODS = built_in("ease", EASEOptions, "EASE", "EASEModel")
