"""The options and the names of L2P."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from avl_prompts.checks import check_counts, check_non_negative
from avl_prompts.config.method import built_in
from avl_prompts.config.options import option
from avl_prompts.config.training import IMAGENET_R, Presets, PromptOptions


@dataclass(frozen=True, kw_only=True)
class L2POptions(PromptOptions):
    PRESETS: ClassVar[Presets] = {
        "imagenet-r": IMAGENET_R
        | {"lr": 0.0003125, "prompts.top_k": 1, "prompts.prompt_length": 30}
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
        return "L2P with diversify=True" if self.diversify else super().needs_boundaries


METHODS = built_in("l2p", L2POptions, "L2P", "L2PModel", {"l2p-pgp": "projection"})
