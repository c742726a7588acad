"""The options and the names of CODA-Prompt."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import (
    AS_PUBLISHED,
    CROPPED,
    DEFAULT_BACKBONE,
    SHORT_RUN,
    Presets,
    PromptOptions,
    Schedule,
)


@dataclass(frozen=True, kw_only=True)
class PlannedOptions(PromptOptions):
    """CODA-Prompt and InfLoRA plan for a number of tasks, and train alike."""

    num_tasks: int = option(10, flag="tasks", check=check_counts)
    """The number of tasks to plan for. Any further task is learned as the last planned one is."""
    schedule: Schedule = "epochs"
    train_mb_size: int = 128
    train_epochs: int = 20
    max_grad_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class CODAOptions(PlannedOptions):
    NEEDS_BOUNDARIES = "CODA-Prompt"
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": {"epochs": 50},
        "small": SHORT_RUN | {"lr": 0.003},
        "authors": AS_PUBLISHED
        | {"backbone": f"{DEFAULT_BACKBONE}_ft_in1k", "min_crop_area": 0.08},
        "authors imagenet-r": CROPPED,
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


METHODS = built_in("coda", CODAOptions, "CODAPrompt", "CODAModel")
