"""The options and the names of the single prompt and of our recipe, which shares its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from avl_prompts.checks import check_non_negative, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import IMAGENET_R, Presets, PromptOptions


@dataclass(frozen=True, kw_only=True)
class SinglePromptOptions(PromptOptions):
    PRESETS: ClassVar[Presets] = {
        "small": {"lr": 0.005},
        "cub200": {"epochs": 10},
        "imagenet-r": IMAGENET_R | {"lr": 0.00046875},
    }

    layers: tuple[int, ...] | None = (0, 1, 2, 3, 4)
    """The layers that get a prefix. None means all layers."""
    lengths: int | tuple[int, ...] = (5, 5, 20, 20, 20)
    """The prefix's length in each layer, or one length for all."""
    rank: int = option(0, check=check_non_negative, notable=True)
    """The rank of a LoRA change to the keys and values of every layer. 0 adds none."""
    rank_scale: float = option(0.1, check=check_positive)
    """The factor on the LoRA changes, which slows them relative to the prefix."""
    temperature: float = option(1.0, check=check_positive)
    """The training logits are divided by this."""
    first_task_only: bool = option(False, notable=True)
    """Freeze the prefix and the low-rank changes after the first task."""
    min_first_task: int = option(0, check=check_non_negative, absent=0)
    """If the first task has fewer images than this, or one class, the backbone stays unprompted
    for the whole run. 0 always prompts it."""
    train_epochs: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None:
            self.by_layer(0)

    @property
    def needs_boundaries(self) -> str | None:
        return "first_task_only=True" if self.first_task_only else super().needs_boundaries

    def by_layer(self, depth: int) -> dict[int, int]:
        """The length in each layer that gets a prefix, for a backbone of `depth` layers."""
        layers = range(depth) if self.layers is None else self.layers
        lengths: Any = self.lengths
        if not hasattr(lengths, "__len__"):
            lengths = [lengths] * len(layers)
        if not len(set(layers)) == len(layers) == len(lengths):
            raise ValueError(
                f"layers must be distinct and have one length each, got layers={layers} and "
                f"lengths={lengths}"
            )
        return dict(zip(layers, lengths, strict=True))


@dataclass(frozen=True, kw_only=True)
class BestPromptOptions(SinglePromptOptions):
    PLUGINS: ClassVar[Mapping[str, str]] = {"statistics": "class_statistics"}
    PRESETS: ClassVar[Presets] = {"small": {"min_crop_area": 0.6}}

    class_statistics: bool = option(True, kind="indirect", flag=None)
    """Add a default `ClassStatisticsPlugin`, unless `plugins` holds one."""
    drift_limit: float | Literal["off"] | None = 0.05
    layers: tuple[int, ...] | None = None
    lengths: int | tuple[int, ...] = 10
    rank: int = option(0, wide_default=16)
    rank_scale: float = 0.003
    temperature: float = 2.0
    min_first_task: int = option(64, inherits=True)
    lr: float = option(0.02, wide_default=0.005)
    train_epochs: int = 5
    min_crop_area: float = 0.6
    flip: bool = option(False, inherits=True)


METHODS = [
    *built_in("best", BestPromptOptions, "BestPrompt", "SinglePromptModel"),
    *built_in(
        "single",
        SinglePromptOptions,
        "SinglePrompt",
        "SinglePromptModel",
        {"single-pgp": "projection", "contrastive": "contrast"},
    ),
]
