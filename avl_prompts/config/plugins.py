"""The options of the plugins."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive
from avl_prompts.config.options import Options, option

Loss = Literal["simsiam", "infonce", "barlow", "vicreg", "podnet", "vid", "afc"]


@dataclass(frozen=True, kw_only=True)
class StageOptions(Options):
    consolidate_every: int = option(300, check=check_counts)
    """The updates in a stage of an online stream. Elsewhere a stage is an experience."""


@dataclass(frozen=True)
class ProjectionOptions(StageOptions):
    GROUP = "projection"

    threshold: float = option(0.5, check=check_fractions)
    """The share of a task's activation energy to protect, for all but the keys of a pool."""
    _: KW_ONLY
    pool_key_threshold: float = option(0.97, check=check_fractions)
    """The same for the keys of a prompt pool."""
    space: Literal["stacked", "summed", "random"] = "stacked"
    """How patch tokens and prompts are joined. stacked protects each, and the paper's summed only
    their sum. random is a control, with as many directions as stacked."""
    protect_values: bool = option(False, first_default=True)
    """Protect value prefixes as well as keys. The paper does not."""
    project_step: bool = True
    """Project the optimizer's step as well as the gradient. The paper projects only the gradient,
    which Adam, momentum and weight decay undo in part."""
    num_samples: int = option(768, check=check_counts)
    """How many of a stage's images its activations are taken from."""


@dataclass(frozen=True)
class ContrastOptions(StageOptions):
    GROUP = "contrast"

    contrast_weight: float = option(0.5, flag="contrast.weight", check=check_non_negative)
    """The weight of the loss through the current projector."""
    previous_weight: float = option(0.5, check=check_non_negative)
    """The weight of the loss through the previous projector."""
    _: KW_ONLY
    loss: Loss = "simsiam"
    """simsiam is the paper's, and the others are its ablations."""
    head: str = option("head", flag=None)
    """The name of the model's submodule that reads the pooled features."""
    consolidate_every: int = 100


@dataclass(frozen=True)
class StatisticsOptions(Options):
    GROUP = "statistics"

    size: int = option(2000, check=check_counts)
    """The number of random features. The sums take 8 * size ** 2 bytes."""
    _: KW_ONLY
    correct_drift: bool = True
    """Measure how each task moved the features, and undo that for the solved head."""
    drift_samples: int = option(512, check=check_counts)
    """On how many of the task's images, at one more forward pass each."""
    head: str = option("head", flag=None)
    """The name of the model's submodule that reads the pooled features."""
    seed: int = 0
    """Fixes the random features."""


@dataclass(frozen=True)
class DriftLimitOptions(Options):
    limit: float = option(0.05, check=check_positive)
    """The features' largest mean squared move in one task, as a share of their variance."""


@dataclass(frozen=True)
class ScheduleOptions(Options):
    first_scale: float = 1.0
    """Multiplies the first task's rates."""
    cosine: bool = True
    """Each task's rates fall towards 0 over its steps."""
    by_epoch: bool = False
    """They fall once per epoch instead, along a quarter of a cosine, as in CODA-Prompt."""
