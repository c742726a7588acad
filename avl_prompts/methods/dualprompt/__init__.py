"""The options and the names of DualPrompt."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from avl_prompts.checks import check_counts, check_non_negative
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import IMAGENET_R, Presets, PromptOptions


@dataclass(frozen=True, kw_only=True)
class DualPromptOptions(PromptOptions):
    NEEDS_BOUNDARIES = "DualPrompt"
    PRESETS: ClassVar[Presets] = {
        "paper": {"prompts.keys": "learned"},
        "cub200": {"epochs": 10},
        "imagenet-r": IMAGENET_R | {"lr": 0.00046875, "prompts.expert_length": 20},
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
    keys: Literal["solved", "learned"] | None = option(None, inherits=True)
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


METHODS = built_in(
    "dualprompt",
    DualPromptOptions,
    "DualPrompt",
    "DualPromptModel",
    {"dualprompt-pgp": "projection"},
)
