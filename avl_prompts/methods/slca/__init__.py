"""The options and the names of SLCA."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_positive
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
class SLCAOptions(PromptOptions):
    NEEDS_BOUNDARIES = "SLCA"
    PLUGINS: ClassVar[Mapping[str, str]] = {"alignment": "alignment"}
    USELESS_PLUGINS = ("projection",)
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"epochs": 50, "prompts.milestones": (0.8,)},
        "small": SHORT_RUN,
        "authors": AS_PUBLISHED
        | CROPPED
        | {"interpolation": "bicubic"}
        | {"pixel_mean": (0.5071, 0.4867, 0.4408), "pixel_std": (0.2675, 0.2565, 0.2761)},
        "authors imagenet-r": {
            "pixel_mean": (0.485, 0.456, 0.406),
            "pixel_std": (0.229, 0.224, 0.225),
        },
    }

    backbone_lr_scale: float = option(0.01, check=check_positive)
    """The backbone's learning rate, as a multiple of the head's."""
    alignment: bool = option(True, kind="indirect", flag=None)
    """Add a default `HeadAlignmentPlugin`, unless `plugins` holds one."""
    lr: float = 0.01
    optimizer: OptimizerKind = "sgd"
    weight_decay: float | None = 5e-4
    schedule: Schedule = "steps"
    train_mb_size: int = 128
    train_epochs: int = 20
    max_grad_norm: float | None = None


METHODS = built_in("slca", SLCAOptions, "SLCA", "SLCAModel")
