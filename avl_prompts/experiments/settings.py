"""The settings of one run. Light to import, so that the command line answers at once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from avl_prompts.checks import check_counts, check_fractions, check_non_negative, check_positive

Method = Literal[
    "l2p",
    "l2p-pgp",
    "dualprompt",
    "dualprompt-pgp",
    "single",
    "contrastive",
    "clip",
    "clip-pgp",
    "zero-shot",
]
Loss = Literal["simsiam", "infonce", "barlow", "vicreg", "podnet", "vid", "afc"]


@dataclass(frozen=True)
class ProjectionSettings:
    """Gradient projection, for the methods that end in -pgp."""

    threshold: float | None = None
    """The share of activation energy to protect for prompts and prefixes. Unset: 0.5, CLIP 0.9."""
    pool_key_threshold: float = 0.97
    """The same for L2P's keys."""
    space: Literal["stacked", "summed"] = "stacked"
    """How patch tokens and prompts are joined. The paper sums them."""
    protect_values: bool = True
    """Protect value prefixes as well as keys. The paper does not."""
    project_step: bool = True
    """Project the optimizer's step as well as the gradient. The paper does not."""

    def __post_init__(self) -> None:
        check_fractions(threshold=self.threshold, pool_key_threshold=self.pool_key_threshold)


@dataclass(frozen=True)
class ContrastSettings:
    """The prompt contrast, for the method contrastive."""

    weight: float | None = None
    """The weight of the loss through the current projector. Unset: 0.5, task-free 1."""
    previous_weight: float | None = None
    """The weight of the loss through the previous projector. Unset: 0.5, task-free 1."""
    loss: Loss = "simsiam"
    """The paper's loss, or one of its ablations."""

    def __post_init__(self) -> None:
        check_non_negative(weight=self.weight or 0, previous_weight=self.previous_weight or 0)


@dataclass(frozen=True)
class CLIPSettings:
    """The prompts of the methods clip and clip-pgp. zero-shot takes the context alone."""

    preset: Literal["default", "paper"] = "default"
    """What unset settings stand for. paper is random prompts, and the paper's rates and crops."""
    context: int | str | None = None
    """The phrase before each class name, or a number of random tokens. Unset: a photo of a."""
    context_per: Literal["class", "task"] | None = None
    """Whether each class or each task has a context of its own. Unset: class."""
    image_prompt_length: int | None = None
    """The tokens of the image prompt. Unset: 5."""


@dataclass(frozen=True)
class RunSettings:
    """Train one method through a stream of tasks, and evaluate it after each."""

    method: Positional[Method]
    """The method. -pgp adds Prompt Gradient Projection."""
    data: str
    """digits, cifar100, or a folder of class folders."""
    out: Path
    """The folder for results.json and the TensorBoard events."""
    scenario: Literal["class", "task", "online", "task-free"] = "class"
    """class: class-incremental. task: test images come with their task. online: one pass over the
    tasks, with no boundaries given. task-free: classes fade in and out on a Gaussian schedule."""
    tasks: int | None = None
    """The number of tasks. Unset: 10, or as many as leaves two classes in each. In a task-free
    run, the number of evaluations, and of groups of classes that each reports."""
    class_order_seed: int | None = None
    """Shuffle the classes with this seed. Unset: label order."""
    train_per_class: int | None = None
    """Use only the first so many training images of each class."""
    test_per_class: int | None = None
    """Use only the first so many test images of each class."""
    backbone: str | None = None
    """A pretrained timm ViT, or open_clip's ARCHITECTURE/WEIGHTS for the CLIP methods.
    Unset: ViT-B/16, with ImageNet-21k or OpenAI's weights."""
    image_size: int | None = None
    """The side that images are resized to. Unset: the backbone's own."""
    epochs: float | None = None
    """Epochs per task, or a task-free stream's length in training sets. Unset: the paper's."""
    batch_size: int | None = None
    """Images per training step. Unset: the paper's."""
    lr: float | None = None
    """The learning rate. Unset: the strategy's."""
    min_crop_area: float | None = None
    """The smallest share of an image that a training crop covers. Unset: 0.05, for CLIP 0.5,
    and for digits 0.8."""
    flip: bool | None = None
    """Flip training images at random. Unset: True, digits False."""
    test_crop: float = 1.0
    """The central fraction of each side that test images keep. The papers use 0.875."""
    projection: ProjectionSettings = field(default_factory=ProjectionSettings)
    contrast: ContrastSettings = field(default_factory=ContrastSettings)
    clip: CLIPSettings = field(default_factory=CLIPSettings)
    consolidate_every: int | None = None
    """Online and task-free: the updates between a plugin's consolidations. Unset: the plugin's."""
    recent_batches: int | None = None
    """Online and task-free: the loss covers so many minibatches' classes. Unset: the strategy's."""
    analyses: bool = False
    """Write figures of the feature space and of prompt selection to TensorBoard."""
    seed: int = 0
    """Seeds prompts, streams, batches and crops, and the split of a folder without test images."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto is CUDA where there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The format of the frozen weights. auto is bf16 where the hardware has it."""
    workers: int = 0
    """Processes that load images. Worth raising for a folder of large images on a GPU."""
    download_dir: Path | None = None
    """Where cifar100 is kept. Unset: with Avalanche's datasets."""
    overwrite: bool = False
    """Replace an earlier run in the output folder once this one has finished."""

    def __post_init__(self) -> None:
        check_counts(
            tasks=self.tasks,
            train_per_class=self.train_per_class,
            test_per_class=self.test_per_class,
            image_size=self.image_size,
            batch_size=self.batch_size,
            consolidate_every=self.consolidate_every,
            recent_batches=self.recent_batches,
        )
        check_positive(lr=self.lr, epochs=self.epochs)
        check_fractions(min_crop_area=self.min_crop_area, test_crop=self.test_crop)
        if self.workers < 0 or not 0 <= self.seed < 2**63:
            raise ValueError("workers and seed must be at least 0, and seed below 2**63")
        if not self.projects and self.projection != ProjectionSettings():
            raise ValueError(f"The method {self.method} has no projection to set")
        if not self.contrasts and self.contrast != ContrastSettings():
            raise ValueError(f"The method {self.method} has no contrast to set")
        self._check_clip()
        self._check_scenario()

    def _check_clip(self) -> None:
        phrase = self.clip.context if isinstance(self.clip.context, str) else None
        if not self.uses_clip and self.clip != CLIPSettings():
            raise ValueError(f"The method {self.method} has no CLIP prompts to set")
        if self.method == "zero-shot" and self.clip != CLIPSettings(context=phrase):
            raise ValueError("Of the CLIP settings, zero-shot takes only a phrase as its context")
        if self.projects and self.clip.image_prompt_length == 0:
            raise ValueError("clip-pgp projects the image prompt, so that cannot be empty")

    def _check_scenario(self) -> None:
        if not self.streams and (self.consolidate_every or self.recent_batches):
            raise ValueError(
                "--consolidate-every and --recent-batches are for online and task-free runs"
            )
        if self.consolidate_every and not (self.projects or self.contrasts):
            raise ValueError(f"The method {self.method} has nothing to consolidate")
        if self.streams and (self.uses_clip or self.method.startswith("dualprompt")):
            name = "CLIP" if self.uses_clip else "DualPrompt"
            raise ValueError(
                f"{name} needs task boundaries, which --scenario {self.scenario} does not "
                "give. For a single pass, use --scenario class --epochs 1."
            )
        if self.scenario != "task-free" and (self.epochs or 0) % 1:
            raise ValueError(f"epochs must be a whole number of at least 1, got {self.epochs}")
        if self.scenario == "online" and self.epochs not in (None, 1):
            raise ValueError("--scenario online is a single pass: leave out --epochs")

    @property
    def streams(self) -> bool:
        """Whether the strategy gets no task boundaries."""
        return self.scenario in ("online", "task-free")

    @property
    def uses_clip(self) -> bool:
        return self.method in ("clip", "clip-pgp", "zero-shot")

    @property
    def contrasts(self) -> bool:
        return self.method == "contrastive"

    @property
    def projects(self) -> bool:
        return self.method.endswith("-pgp")
