"""The options that come in groups, such as `--projection.threshold`. None is unset."""

from dataclasses import dataclass
from typing import Literal

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive

Loss = Literal["simsiam", "infonce", "barlow", "vicreg", "podnet", "vid", "afc"]


@dataclass(frozen=True)
class PromptSettings:
    """The prompts of L2P, DualPrompt and the single prompt. Unset: the paper's for the data."""

    pool_size: int | None = None
    """L2P: the prompts in the pool."""
    top_k: int | None = None
    """L2P: how many of them an image picks."""
    prompt_length: int | None = None
    """L2P: the tokens of each."""
    diversify: bool | None = None
    """L2P: steer training away from the prompts that earlier tasks used most."""
    key_loss_weight: float | None = None
    """L2P and DualPrompt: the weight of the loss that pulls keys towards queries."""
    general_layers: tuple[int, ...] | None = None
    """DualPrompt: the layers of the general prefix."""
    general_length: int | None = None
    """DualPrompt: its length."""
    expert_layers: tuple[int, ...] | None = None
    """DualPrompt: the layers of the experts."""
    expert_length: int | None = None
    """DualPrompt: their length."""
    keys: Literal["solved", "learned"] | None = None
    """DualPrompt: set each key to the key loss's optimum, or train it as the paper does. Unset:
    solved, unless --prompts.key-loss-weight or --prompts.key-images is given."""
    key_images: int | None = None
    """DualPrompt: train the key on only so many images of each minibatch, which is faster."""
    layers: tuple[int, ...] | None = None
    """Single prompt: the layers of the prefix."""
    lengths: tuple[int, ...] | None = None
    """Single prompt: its length in each layer, or one length for all."""
    temperature: float | None = None
    """Single prompt: in training, the logits are divided by it."""
    schedule: Literal["cosine", "constant"] | None = None
    """Single prompt: the learning rate within each task."""
    first_task_only: bool | None = None
    """Single prompt: freeze it after the first task."""
    drift_limit: float | Literal["off"] | None = None
    """best: how far a task may move the features, as a share of their variance. Unset: 0.05."""

    def __post_init__(self) -> None:
        if self.drift_limit != "off":
            check_positive(drift_limit=self.drift_limit)
        if self.keys == "solved" and self.tunes_key_loss:
            raise ValueError(
                "Solved keys have no loss: leave out --prompts.key-loss-weight and "
                "--prompts.key-images"
            )

    @property
    def tunes_key_loss(self) -> bool:
        return self.key_loss_weight is not None or self.key_images is not None


@dataclass(frozen=True)
class StatisticsSettings:
    """A head solved from class statistics, for any of the prompt methods."""

    enabled: bool | None = None
    """Unset: for best, and if another of these options is given."""
    size: int | None = None
    """The number of random features. Unset: 2000."""
    correct_drift: bool | None = None
    """Undo the features' drift for the solved head. Unset: True."""

    def __post_init__(self) -> None:
        check_counts(size=self.size)


@dataclass(frozen=True)
class ProjectionSettings:
    """Gradient projection, for the methods that end in -pgp. Any of these adds it to best."""

    threshold: float | None = None
    """The share of activation energy to protect for prompts and prefixes. Unset: 0.5, CLIP 0.9."""
    pool_key_threshold: float | None = None
    """The same for L2P's keys. Unset: 0.97."""
    space: Literal["stacked", "summed", "random"] | None = None
    """How patch tokens and prompts are joined. Unset: stacked. The paper sums them. random is a
    control, with as many directions as stacked."""
    protect_values: bool | None = None
    """Protect value prefixes as well as keys. Unset: False, as in the paper."""
    project_step: bool | None = None
    """Project the optimizer's step as well as the gradient. Unset: True. The paper does not."""

    def __post_init__(self) -> None:
        check_fractions(threshold=self.threshold, pool_key_threshold=self.pool_key_threshold)


@dataclass(frozen=True)
class ContrastSettings:
    """The prompt contrast, for the method contrastive. Any of these adds it to best."""

    weight: float | None = None
    """The weight of the loss through the current projector. Unset: 0.5, and 1 for imagenet-r and
    task-free runs."""
    previous_weight: float | None = None
    """The weight of the loss through the previous projector. Unset: likewise."""
    loss: Loss | None = None
    """Unset: simsiam, the paper's. The others are its ablations."""

    def __post_init__(self) -> None:
        check_non_negative(weight=self.weight or 0, previous_weight=self.previous_weight or 0)


@dataclass(frozen=True)
class CLIPSettings:
    """The prompts of the methods clip and clip-pgp. zero-shot takes the context alone."""

    preset: Literal["default", "paper"] | None = None
    """What unset settings stand for. paper is random prompts, and its rates, decay and crops."""
    context: int | str | None = None
    """The phrase before each class name, or a number of random tokens. Unset: a photo of a."""
    context_per: Literal["class", "task"] | None = None
    """Whether each class or each task has a context of its own. Unset: class."""
    image_prompt_length: int | None = None
    """The tokens of the image prompt. Unset: 5."""


@dataclass(frozen=True)
class BaselineSettings:
    """Avalanche's baselines."""

    mem_size: int | None = None
    """replay, derpp, bic, icarl and agem: the old images kept. Unset: 5000."""
    masked_loss: bool | None = None
    """naive, ewc and lwf: train against the current task's classes alone, as the prompt methods
    do. Unset: only in the task scenario."""
    ewc_lambda: float | None = None
    """ewc: the weight of the penalty."""
    alpha: float | None = None
    """lwf and derpp: the weight of the loss on old logits."""
    beta: float | None = None
    """derpp: the weight of the loss on old labels."""
    temperature: float | None = None
    """lwf: the temperature of its distillation."""

    def __post_init__(self) -> None:
        check_counts(mem_size=self.mem_size)
        check_positive(temperature=self.temperature)
