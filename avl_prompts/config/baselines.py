"""The options of Avalanche's baselines."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.options import option
from avl_prompts.config.training import Presets, TrainingOptions


@dataclass(frozen=True, kw_only=True)
class BaselineOptions(TrainingOptions):
    GROUP = "baseline"
    REPLAYS: ClassVar[bool] = False
    """Whether a minibatch holds images of earlier tasks, so that its loss must span them."""
    PRESETS: ClassVar[Presets] = {"imagenet-r": {"epochs": 50}}

    masked_loss: bool | None = option(None, notable=True)
    """Train against the current task's classes alone, as the prompt methods do. By default this is
    done only in the task scenario, where it gives each task a head of its own."""
    lr: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.masked_loss is None:
            self._set(masked_loss=self.scenario == "task" and not self.REPLAYS)
        if self.masked_loss and self.REPLAYS:
            raise ValueError("This baseline trains on all tasks, so it takes no masked_loss")

    @classmethod
    def flags(cls) -> dict[str, str]:
        flags = super().flags().items()
        return {flag: name for flag, name in flags if not (cls.REPLAYS and name == "masked_loss")}

    @property
    def needs_boundaries(self) -> str | None:
        return self.NEEDS_BOUNDARIES or ("masked_loss=True" if self.masked_loss else None)


@dataclass(frozen=True, kw_only=True)
class EWCOptions(BaselineOptions):
    NEEDS_BOUNDARIES = "EWC"

    ewc_lambda: float = option(100.0, check=check_non_negative)
    """The weight of the penalty on changes to important weights."""


@dataclass(frozen=True, kw_only=True)
class LwFOptions(BaselineOptions):
    NEEDS_BOUNDARIES = "LwF"

    alpha: float = option(1.0, check=check_non_negative)
    """The weight of the loss that distils the previous model's outputs."""
    temperature: float = option(2.0, check=check_positive)
    """The temperature of the distillation."""


class JointOptions(BaselineOptions):
    NEEDS_BOUNDARIES = "JointTraining"
    REPLAYS = TAKES_WHOLE_STREAM = True


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(BaselineOptions):
    REPLAYS = True

    mem_size: int = option(5000, check=check_counts)  # As in the PGP paper's tables.
    """The number of stored images, over all tasks."""


@dataclass(frozen=True, kw_only=True)
class DEROptions(ReplayOptions):
    alpha: float = option(0.1, check=check_non_negative)
    """The weight of the loss on the stored images' stored logits."""
    beta: float = option(0.5, check=check_non_negative)
    """The weight of the loss on the stored images' labels."""


class BiCOptions(ReplayOptions):
    NEEDS_BOUNDARIES = "BiC"


class ICaRLOptions(ReplayOptions):
    NEEDS_BOUNDARIES = "iCaRL"


class AGEMOptions(ReplayOptions):
    NEEDS_BOUNDARIES = "A-GEM"
