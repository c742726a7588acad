"""The options and the names of EASE."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_non_negative
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import AS_PUBLISHED, CROPPED, SHORT_RUN, Presets, Schedule
from avl_prompts.methods.ranpac import AdapterOptions


@dataclass(frozen=True, kw_only=True)
class EASEOptions(AdapterOptions):
    NEEDS_BOUNDARIES = "EASE"
    USELESS_PLUGINS = ("projection", "contrast", "statistics", "alignment")
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"lr": 0.05, "prompts.weight_decay": 5e-3, "batch_size": 16},
        "small": SHORT_RUN | {"lr": 0.4},
        "authors": AS_PUBLISHED | CROPPED | {"interpolation": "bicubic"},
    }

    others_weight: float = option(0.1, check=check_non_negative)
    """The weight that the other tasks' adapters together have in a class's score."""
    lr: float = 0.025
    schedule: Schedule = "epoch-cosine"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drift_limit is not None:
            raise ValueError("EASE never changes earlier features, so it takes no drift_limit")


METHODS = built_in("ease", EASEOptions, "EASE", "EASEModel")
