"""The options of the prompt methods. Published methods default to their settings for CIFAR-100."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.options import option
from avl_prompts.config.training import Presets, PromptOptions

DEFAULT_CLIP = "ViT-B-16-quickgelu/openai"
Schedule = Literal["cosine", "epoch-cosine", "constant"]
_IMAGENET_R = {"epochs": 50, "contrast.weight": 1.0, "contrast.previous_weight": 1.0}


@dataclass(frozen=True, kw_only=True)
class L2POptions(PromptOptions):
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": _IMAGENET_R
        | {"lr": 0.0003125, "prompts.top_k": 1, "prompts.prompt_length": 30},
    }

    pool_size: int = option(10, check=check_counts, grows=True)
    """The number of prompts in the pool."""
    top_k: int = option(5, check=check_counts)
    """The number of prompts that each image selects."""
    prompt_length: int = option(5, check=check_counts)
    """The number of tokens in each prompt."""
    key_loss_weight: float = option(0.1, check=check_non_negative)
    """The weight of the loss that pulls the selected keys towards the image's query."""
    diversify: bool = False
    """In training, penalise the prompts that earlier tasks selected most often."""
    query_per: Literal["step", "task"] = option("step", kind="training", notable=True)
    """Compute a training image's query at each step from the augmented image, as the L2P paper
    does, or once per task from the unaugmented one, which is faster and a little less accurate."""
    lr: float = 0.001875
    train_mb_size: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.pool_size:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed pool_size ({self.pool_size})")

    @property
    def needs_boundaries(self) -> str | None:
        return "L2P with diversify=True" if self.diversify else self.NEEDS_BOUNDARIES


@dataclass(frozen=True, kw_only=True)
class DualPromptOptions(PromptOptions):
    NEEDS_BOUNDARIES = "DualPrompt"
    PRESETS: ClassVar[Presets] = {
        "paper": {"prompts.keys": "learned"},
        "cub200": {"epochs": 10},
        "imagenet-r": _IMAGENET_R | {"lr": 0.00046875, "prompts.expert_length": 20},
    }

    general_layers: tuple[int, ...] = (0, 1)
    """The layers that get the general prefix, which all tasks share."""
    general_length: int = option(5, check=check_counts)
    """The number of keys in the general prefix, which has as many values."""
    expert_layers: tuple[int, ...] = (2, 3, 4)
    """The layers that get each task's expert prefix."""
    expert_length: int = option(5, check=check_counts)
    """The number of keys in each expert prefix, which has as many values."""
    num_experts: int = option(10, kind="indirect", check=check_counts)
    """The number of experts that are created at the start. More are added when they run out."""
    keys: Literal["solved", "learned"] | None = option(None, first_default="learned")
    """Set each expert's selection key to the mean of its task's unit queries, or train it as the
    DualPrompt paper does. Keys are solved unless one of the next two options is given."""
    key_loss_weight: float | None = option(None, check=check_non_negative)
    """The weight of the loss for learned keys, which is 1 unless it is given."""
    key_images: int | None = option(None, check=check_counts)
    """Train a learned key on only this many images of each minibatch, which is faster."""
    train_epochs: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if shared := sorted(set(self.general_layers) & set(self.expert_layers)):
            raise ValueError(f"Layers {shared} are in both general_layers and expert_layers")
        tunes_loss = self.key_loss_weight is not None or self.key_images is not None
        if self.keys == "solved" and tunes_loss:
            raise ValueError(
                "Solved keys have no loss. Leave out key_loss_weight and key_images, or pass "
                "keys='learned'."
            )
        self._set(keys=self.keys or ("learned" if tunes_loss else "solved"))
        if self.keys == "learned" and self.key_loss_weight is None:
            self._set(key_loss_weight=1.0)


@dataclass(frozen=True, kw_only=True)
class SinglePromptOptions(PromptOptions):
    PRESETS: ClassVar[Presets] = {
        "small": {"lr": 0.005},
        "cub200": {"epochs": 10},
        "imagenet-r": _IMAGENET_R | {"lr": 0.00046875},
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
    schedule: Schedule = option("constant")
    """The learning rate's schedule within each task. On an online stream the rate is constant."""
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
        return "first_task_only=True" if self.first_task_only else self.NEEDS_BOUNDARIES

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
    min_first_task: int = option(64, first_default=0)
    lr: float = option(0.02, wide_default=0.005)
    train_epochs: int = 5
    min_crop_area: float = 0.6
    flip: bool = option(False, first_default=True)


@dataclass(frozen=True, kw_only=True)
class CLIPOptions(PromptOptions):
    GROUP = "clip"
    BACKBONE = DEFAULT_CLIP
    NEEDS_BOUNDARIES = "CLIPPrompt"
    TAKES_CLASS_NAMES = True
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
    first_task_lr: float | None = option(None, kind="indirect", check=check_positive)
    """The first task's learning rate, if it differs."""
    schedule: Schedule = option("cosine")
    """The learning rate's schedule within each task. "cosine" falls at every step, and
    "epoch-cosine" once per epoch."""
    weight_decay: float | None = option(None, kind="training", check=check_non_negative)
    """The weight decay. If it is not given, the optimizer's own applies, which for SGD is 0."""
    first_task_weight_decay: float | None = option(None, kind="training", check=check_non_negative)
    """The first task's weight decay, if it differs."""
    lr: float = 0.005
    train_mb_size: int = 32
    min_crop_area: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(image_prompt_length=self.image_prompt_length or None)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return super().of({**cls.PAPER, **given} if given.get("preset") == "paper" else given)

    @classmethod
    def inherited(cls, given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """`PAPER` had a cosine by step, and in release 0.1.0 clipping and no weight decay."""
        now, decays = cls.of(given).values(), ("weight_decay", "first_task_weight_decay")
        kept = super().inherited(given, saved)
        if now["schedule"] == cls.PAPER["schedule"] and saved.get("schedule") == "cosine":
            kept["schedule"] = "cosine"
        if all(now[name] == cls.PAPER[name] and saved.get(name, 0) is None for name in decays):
            clipping = now["max_grad_norm"] or saved.get("max_grad_norm")
            kept |= dict.fromkeys(decays) | {"max_grad_norm": clipping}
        return kept


@dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(CLIPOptions):
    """The options of CLIP without training: a phrase as the context, and no image prompt."""

    TAKES_STEPS = False
    USELESS_PLUGINS = ("projection", "contrast")

    image_prompt_length: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.context, str) or self.image_prompt_length:
            raise ValueError("zero-shot takes only a phrase as its context, and no image prompt")

    @classmethod
    def flags(cls) -> dict[str, str]:
        flags = super().flags().items()
        return {flag: name for flag, name in flags if "." not in flag or name == "context"}
