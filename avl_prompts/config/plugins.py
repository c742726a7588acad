"""The options of the plugins."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive
from avl_prompts.config.options import Options, is_wide, option

Loss = Literal["simsiam", "infonce", "barlow", "vicreg", "podnet", "vid", "afc"]
RANPAC_SIZE = 10_000


@dataclass(frozen=True, kw_only=True)
class StageOptions(Options):
    consolidate_every: int = option(300, check=check_counts)
    """On an online stream, the number of updates that the plugin treats as one task."""


@dataclass(frozen=True)
class ProjectionOptions(StageOptions):
    GROUP = "projection"

    threshold: float = option(0.5, check=check_fractions)
    """The share of the energy of a task's activations to protect."""
    _: KW_ONLY
    form: Literal["basis", "null-space"] = option("basis", notable=True)
    """The form "basis" is Prompt Gradient Projection, which protects the share `threshold`.
    "null-space" is VPT-NSP², which cuts the spectrum at its sharpest bend, and shrinks steps."""
    strength: float = option(0.97, check=check_fractions)
    """The share of each step that the form "null-space" acts on. The rest stays free."""
    pool_key_threshold: float = option(0.97, check=check_fractions)
    """The share to protect for the keys of a prompt pool, such as L2P's."""
    space: Literal["stacked", "summed", "random"] = "stacked"
    """How patch tokens and prompts are combined. "stacked" protects both. "summed" protects only
    their sum, as the PGP paper does. "random" is a control, with as many directions as
    "stacked"."""
    protect_values: bool = option(False, inherits=True)
    """Also protect what attention reads from the prompts: value prefixes, and the rows of a layer's
    tokens. This lowers drift, and costs accuracy."""
    project_step: bool = True
    """Project the optimizer's step as well as the gradient. The PGP paper projects only the
    gradient, which Adam, momentum and weight decay partly undo."""
    num_samples: int = option(768, check=check_counts)
    """The number of images per task whose activations define the protected space."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "null-space" and not self.project_step:
            raise ValueError('form="null-space" acts on the step alone, so it needs project_step')


@dataclass(frozen=True)
class ContrastOptions(StageOptions):
    GROUP = "contrast"

    contrast_weight: float = option(0.5, flag="contrast.weight", check=check_non_negative)
    """The weight of the loss whose target passes through the current projector."""
    previous_weight: float = option(0.5, check=check_non_negative)
    """The weight of the loss whose target passes through the previous task's projector."""
    _: KW_ONLY
    loss: Loss = "simsiam"
    """The loss between the two views. "simsiam" is the method's own, and the rest are ablations."""
    head: str = option("head", flag=None)
    """The name of the model's submodule that reads the pooled features."""
    consolidate_every: int = 100


@dataclass(frozen=True)
class StatisticsOptions(Options):
    GROUP = "statistics"

    size: int = option(2000, check=check_counts, wide_default=4000)
    """The number of random features. With features="random", the default for ViT-B is 10,000."""
    _: KW_ONLY
    features: Literal["all", "random"] = option("all", absent="random", inherits=True)
    """What the head reads. "random" is RanPAC's head. "all" adds the last feature itself, those of
    the inner layers, and CLIP's texts."""
    inner_layers: tuple[int, ...] | None = None
    """The layers whose entering class token and mean patch token the head reads. None means 7
    and 10 of twelve layers, and the same shares of another depth."""
    correct_drift: bool = True
    """Measure how each task changed the features, and undo that change for the solved head."""
    drift_samples: int = option(512, check=check_counts)
    """The number of a task's images on which drift is measured. Each costs one more forward
    pass."""
    head: str = option("head", flag=None)
    """The name of the model's submodule that reads the pooled features."""
    seed: int = 0
    """The seed of the random projection."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inner_layers and self.features == "random":
            raise ValueError('inner_layers needs features="all"')

    @classmethod
    def at_width(cls, width: int, given: Mapping[str, Any]) -> Self:
        is_ranpacs = given.get("features") == "random" and is_wide(width)
        return super().at_width(width, {"size": RANPAC_SIZE, **given} if is_ranpacs else given)


@dataclass(frozen=True, kw_only=True)
class AlignmentOptions(Options):
    GROUP = "alignment"

    lr: float = option(0.01, check=check_positive)
    """The starting rate of the alignment's SGD, which falls along a cosine."""
    epochs: int = option(5, check=check_counts)
    """The number of times that features are drawn and trained on."""
    samples: int = option(256, check=check_counts)
    """The number of features that an epoch draws for each class, and the size of its batches."""
    temperature: float = option(0.1, check=check_positive)
    """The logits are divided by this times their norm."""
    head: str = option("head", flag=None)
    """The name of the model's submodule that reads the pooled features."""


@dataclass(frozen=True)
class DriftLimitOptions(Options):
    limit: float = option(0.05, check=check_positive)
    """The largest mean squared change of the features in one task, as a share of their variance."""
