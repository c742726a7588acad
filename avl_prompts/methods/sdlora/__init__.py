"""The options and the names of SD-LoRA."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import (
    AS_PUBLISHED,
    CROPPED,
    SHORT_RUN,
    OptimizerKind,
    Presets,
    PromptOptions,
)


@dataclass(frozen=True, kw_only=True)
class SDLoRAOptions(PromptOptions):
    NEEDS_BOUNDARIES = "SD-LoRA"
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"lr": 0.01},
        "small": SHORT_RUN,
        "authors": AS_PUBLISHED
        | CROPPED
        | {"interpolation": "bicubic"}
        | {"backbone": "vit_base_patch16_224.augreg2_in21k_ft_in1k"},
    }

    rank: int = option(10, check=check_counts)
    """The rank of each task's change to the queries and to the values of every layer."""
    magnitude: float = option(0.8, check=check_positive)
    """The value at which each task's magnitude starts."""
    restart: bool = option(True, notable=True)
    """Before each task, normalise the last task's factors and restart all magnitudes, as the
    authors' code does. Without it, a task starts from the model that the last one left."""
    lr: float = 0.008
    optimizer: OptimizerKind = "sgd"
    train_mb_size: int = 128
    train_epochs: int = 20
    max_grad_norm: float | None = None


METHODS = built_in("sd-lora", SDLoRAOptions, "SDLoRA", "SDLoRAModel")
