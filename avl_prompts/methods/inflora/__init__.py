"""The options and the names of InfLoRA."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_fractions
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import AS_PUBLISHED, CROPPED, SHORT_RUN, Presets
from avl_prompts.methods.coda import PlannedOptions


@dataclass(frozen=True, kw_only=True)
class InfLoRAOptions(PlannedOptions):
    NEEDS_BOUNDARIES = "InfLoRA"
    USELESS_PLUGINS = ("projection",)
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"epochs": 50, "prompts.threshold": 0.98},
        "small": SHORT_RUN | {"lr": 0.0015},
        "authors": AS_PUBLISHED | {"min_crop_area": 0.08},
        "authors imagenet-r": CROPPED,
        "authors cub200": CROPPED | {"min_crop_area": 0.05, "interpolation": "bicubic"},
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


METHODS = built_in("inflora", InfLoRAOptions, "InfLoRA", "InfLoRAModel")
