"""The options and the names of VPT-NSP²."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import (
    CROPPED,
    SHORT_RUN,
    Presets,
    PromptOptions,
    Schedule,
)


@dataclass(frozen=True, kw_only=True)
class NSP2Options(PromptOptions):
    NEEDS_BOUNDARIES = "VPT-NSP²"
    PLUGINS: ClassVar[Mapping[str, str]] = {"projection": "projection"}
    PRESETS: ClassVar[Presets] = {
        "always": {"projection.form": "null-space", "projection.protect_values": True},
        "imagenet-r": {"prompts.temperature": 30.0, "projection.strength": 0.94},
        "small": SHORT_RUN | {"lr": 0.1},
        "authors": {"backbone": PromptOptions.BACKBONE, "test_crop": 1.0},
        "authors imagenet-r": CROPPED,
        "paper": {
            "prompts.copy_first_head": True,
            "projection.space": "stacked",
            "projection.protect_values": True,
            "projection.project_step": True,
            "projection.num_samples": 1_000_000,
        },
    }

    length: int = option(4, check=check_counts)
    """The number of prompt tokens in each layer."""
    temperature: float = option(28.0, check=check_positive)
    """The training logits are divided by this."""
    shape_weight: float = option(1.0, check=check_non_negative)
    """The weight of the loss that holds each token's mean and deviation where the last task left
    them."""
    copy_first_head: bool = False
    """Start the second task's classes from the first task's, which is the authors' accident."""
    projection: bool = option(True, kind="indirect", flag=None)
    """Add a `GradientProjectionPlugin` of the form "null-space", unless `plugins` holds one."""
    lr: float = 0.01
    weight_decay: float | None = 5e-5
    schedule: Schedule = "steps"
    milestones: tuple[float, ...] = (0.4, 0.7)
    train_mb_size: int = 256
    train_epochs: int = 100
    max_grad_norm: float | None = None


METHODS = built_in("nsp2", NSP2Options, "NSP2", "NSP2Model")
