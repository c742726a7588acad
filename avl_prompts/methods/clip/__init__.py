"""The options and the names of CLIP with and without prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import (
    DEFAULT_CLIP,
    OptimizerKind,
    Presets,
    PromptOptions,
    Schedule,
)

_DECAY: dict[str, Any] = {"kind": "training", "check": check_non_negative, "inherits": True}


@dataclass(frozen=True, kw_only=True)
class CLIPOptions(PromptOptions):
    GROUP = "clip"
    BACKBONE = DEFAULT_CLIP
    NEEDS_BOUNDARIES = "CLIPPrompt"
    TAKES_CLASS_NAMES = USES_CLIP = True
    PRESETS: ClassVar[Presets] = {
        "always": {"projection.threshold": 0.9},
        "paper": {"backbone": DEFAULT_CLIP, "clip.preset": "paper"},
        "authors": {"pixel_mean": (0.507, 0.487, 0.441), "pixel_std": (0.267, 0.256, 0.276)},
        "small": {"backbone": "ViT-B-32-quickgelu/openai"},
    }
    PAPER: ClassVar[Mapping[str, Any]] = MappingProxyType(
        {
            "context": 16,
            "image_prompt_start": "uniform",
            "schedule": "epoch-cosine",
            "lr": 0.01,
            "first_task_lr": 0.001,
            "image_lr_scale": 1.0,
            "min_crop_area": 0.05,
            "weight_decay": 2e-4,
            "first_task_weight_decay": 5e-4,
            "max_grad_norm": None,
        }
    )

    preset: Literal["default", "paper"] = option("default", kind="indirect")
    """The source of the defaults. "paper" selects those of the paper on Prompt Gradient Projection:
    random prompts, and its learning rates, schedule, weight decay and crops."""
    context: int | str = "a photo of a"
    """The phrase that the text context starts from, or a number of random tokens."""
    context_per: Literal["class", "task"] = "class"
    """Whether each class has its own context, or each task's classes share one."""
    image_prompt_length: int = 5
    """The number of tokens in the image prompt. 0 leaves the image tower unprompted."""
    image_prompt_start: Literal["blank", "uniform"] = "blank"
    """Start the image prompt from grey patches, which hardly change an image's features, or from
    random values within one over the square root of the width."""
    image_lr_scale: float = option(200.0, check=check_positive)
    """The image prompt's learning rate, as a multiple of the context's. Patch tokens are much
    larger than word tokens, so at the same rate the image prompt hardly moves."""
    first_task_lr: float | None = option(None, kind="training", check=check_positive)
    """The first task's learning rate, if it differs."""
    first_task_weight_decay: float | None = option(None, **_DECAY)
    """The first task's weight decay, if it differs."""
    optimizer: OptimizerKind = "sgd"
    weight_decay: float | None = option(None, **_DECAY)
    schedule: Schedule = option("cosine", inherits=True)
    lr: float = 0.005
    train_mb_size: int = 32
    min_crop_area: float = 0.5
    max_grad_norm: float | None = option(1.0, inherits=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(image_prompt_length=self.image_prompt_length or None)

    def rate_factors(self, task: int) -> tuple[float, float]:
        first = (self.first_task_lr or self.lr) / self.lr
        return super().rate_factors(task) if task else (first, first)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return super().of({**cls.PAPER, **given} if given.get("preset") == "paper" else given)

    @classmethod
    def inherited(cls, given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """A value from `PAPER` is a default too, even if it comes as a keyword."""
        own = {name: value for name, value in given.items() if cls.PAPER.get(name, ...) != value}
        return super().inherited(own, saved)


@dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(CLIPOptions):
    """The options of CLIP without training: a phrase as the context, and no image prompt."""

    TAKES_STEPS = False
    USELESS_PLUGINS = ("projection", "contrast", "alignment")

    image_prompt_length: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.context, str) or self.image_prompt_length:
            raise ValueError("zero-shot takes only a phrase as its context, and no image prompt")

    @classmethod
    def flags(cls) -> dict[str, str]:
        flags = super().flags().items()
        return {flag: name for flag, name in flags if "." not in flag or name == "context"}


METHODS = [
    *built_in("clip", CLIPOptions, "CLIPPrompt", "CLIPModel", {"clip-pgp": "projection"}),
    *built_in("zero-shot", ZeroShotOptions, "ZeroShotCLIP", "CLIPModel"),
]
