"""The settings of a run. Light to import, so that the command line answers at once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from tyro.conf import Positional, Suppress

from avl_prompts.checks import check_counts, check_fractions, check_positive
from avl_prompts.experiments import methods
from avl_prompts.experiments.groups import (
    BaselineSettings,
    CLIPSettings,
    ContrastSettings,
    ProjectionSettings,
    PromptSettings,
    StatisticsSettings,
)
from avl_prompts.experiments.methods import Method

DEFAULTS_VERSION = 2
_Settings = TypeVar("_Settings", bound="Options")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `run` and `compare` share."""

    data: str
    """digits, cifar100, imagenet-r, tiny-imagenet, cub200, or a folder of class folders."""
    out: Path
    """The folder for the results, the checkpoint and the TensorBoard events."""
    preset: Literal["paper", "paper-dino", "paper-sam", "small"] | None = None
    """Fills unset options. paper: the papers' backbone, test crop and form of projection, also
    with their DINO or SAM backbone. small: a subset and a ViT-Tiny, for a CPU."""
    scenario: Literal["class", "task", "online", "task-free"] = "class"
    """class: class-incremental. task: test images come with their task. online: one pass over the
    tasks, with no boundaries given. task-free: classes fade in and out on a Gaussian schedule."""
    tasks: int | None = None
    """The number of tasks. Unset: 10, for cub200 5, or as many as leaves two classes in each.
    In a task-free run, the number of evaluations, and of groups of classes that each reports."""
    class_order_seed: int | None = None
    """Shuffle the classes with this seed. Unset: label order."""
    first_classes: int | None = None
    """Use only the first so many classes."""
    train_per_class: int | None = None
    """Use only the first so many training images of each class."""
    test_per_class: int | None = None
    """Use only the first so many test images of each class."""
    validation: bool = False
    """For tuning: test on the training images that --train-per-class leaves out."""
    split: Literal["stable", "exact"] | None = None
    """For a folder without test images. Unset: stable, which keeps each image on its side when
    other files come or go. exact tests exactly a fifth of each class."""
    bit_depth: Literal[8, 10, 12, 14, 16] | None = None
    """The real depth of a folder's 16-bit files. Unset: the least that holds their values."""
    test_list: Path | None = None
    """imagenet-r: a file that lists the test images, one CLASS/FILE on each line."""
    backbone: str | None = None
    """A pretrained timm ViT, or open_clip's ARCHITECTURE/WEIGHTS for the CLIP methods.
    Add @FILE to take the weights from a file, or name a folder as local-dir:PATH.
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
    """Flip training images at random. Unset: True, but False for best and for digits."""
    test_crop: float | None = None
    """The central fraction of each side that test images keep. Unset: 1. The papers use 0.875."""
    prompts: PromptSettings = field(default_factory=PromptSettings)
    projection: ProjectionSettings = field(default_factory=ProjectionSettings)
    contrast: ContrastSettings = field(default_factory=ContrastSettings)
    statistics: StatisticsSettings = field(default_factory=StatisticsSettings)
    clip: CLIPSettings = field(default_factory=CLIPSettings)
    baseline: BaselineSettings = field(default_factory=BaselineSettings)
    consolidate_every: int | None = None
    """Online and task-free: the updates between a plugin's consolidations. Unset: the plugin's."""
    recent_batches: int | None = None
    """Online and task-free: the loss covers so many minibatches' classes. Unset: the strategy's."""
    final_only: bool = False
    """Evaluate only at the end. That saves time, and leaves forgetting and drift unknown."""
    analyses: bool = False
    """Write figures of the feature space and of prompt selection to TensorBoard."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto is CUDA where there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The format of the frozen weights. auto is bf16 where the hardware has it."""
    compile: bool = False
    """Compile the frozen backbone, and on CUDA run it as CUDA graphs."""
    workers: int = 0
    """Processes that load images. Worth raising for a folder of large images on a GPU."""
    download_dir: Path | None = None
    """Where a named dataset is kept, or found. Unset: with Avalanche's datasets."""
    save_every: int = 500
    """Task-free: the updates between checkpoints. Other runs save after each task."""
    resume: bool = False
    """Go on from the last checkpoint of a run with the same settings, if there is one."""
    overwrite: bool = False
    """Replace an earlier run in the output folder once this one has finished."""

    def __post_init__(self) -> None:
        check_counts(
            tasks=self.tasks,
            first_classes=self.first_classes,
            save_every=self.save_every,
            train_per_class=self.train_per_class,
            test_per_class=self.test_per_class,
            image_size=self.image_size,
            batch_size=self.batch_size,
            consolidate_every=self.consolidate_every,
            recent_batches=self.recent_batches,
        )
        check_positive(lr=self.lr, epochs=self.epochs)
        check_fractions(min_crop_area=self.min_crop_area, test_crop=self.test_crop)
        if self.workers < 0:
            raise ValueError("workers must be at least 0")
        if not self.streams and (self.consolidate_every or self.recent_batches):
            raise ValueError(
                "--consolidate-every and --recent-batches are for online and task-free runs"
            )
        if self.streams and self.prompts.drift_limit not in (None, "off"):
            raise ValueError(f"--scenario {self.scenario} has no tasks for --prompts.drift-limit")
        if self.scenario != "task-free" and (self.epochs or 0) % 1:
            raise ValueError(f"epochs must be a whole number of at least 1, got {self.epochs}")
        if self.scenario == "online" and self.epochs not in (None, 1):
            raise ValueError("--scenario online is a single pass: leave out --epochs")
        if self.validation and self.train_per_class is None and self.preset != "small":
            raise ValueError("--validation needs --train-per-class, to leave images out")

    @property
    def streams(self) -> bool:
        """Whether the strategy gets no task boundaries."""
        return self.scenario in ("online", "task-free")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Options):
    """Train one method through a stream of tasks, and evaluate it after each."""

    method: Positional[Method]
    """The method. -pgp adds Prompt Gradient Projection."""
    seed: int = 0
    """Seeds prompts, streams, batches and crops, and the split of a folder without test images."""
    defaults_version: Suppress[int] = DEFAULTS_VERSION
    """Which release's defaults fill the unset options. A resumed run keeps its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.seed < 2**63:
            raise ValueError("seed must be at least 0 and below 2**63")
        for option in chosen(self):
            if objection := methods.objection(self.method, option):
                raise ValueError(objection)
        if self.consolidate_every and not (self.projects or self.contrasts):
            raise ValueError(f"The method {self.method} has nothing to consolidate")
        if self.method == "zero-shot" and isinstance(self.clip.context, int):
            raise ValueError("zero-shot takes only a phrase as its context")
        if self.projects and self.clip.image_prompt_length == 0:
            raise ValueError("clip-pgp projects the image prompt, so that cannot be empty")
        if self.streams and self.method not in methods.STREAMING:
            dual = self.method in methods.DUALPROMPT
            name = "CLIP" if self.uses_clip else "DualPrompt" if dual else self.method
            raise ValueError(
                f"{name} needs task boundaries, which --scenario {self.scenario} does not "
                "give. For a single pass, use --scenario class --epochs 1."
            )

    @property
    def is_baseline(self) -> bool:
        return self.method in methods.BASELINES

    @property
    def uses_clip(self) -> bool:
        return self.method in methods.CLIP

    @property
    def contrasts(self) -> bool:
        return self.method in methods.CONTRASTING or bool(chosen(self.contrast))

    @property
    def projects(self) -> bool:
        return self.method in methods.PROJECTING or bool(chosen(self.projection))

    @property
    def solves_head(self) -> bool:
        wanted = self.method == "best" or bool(chosen(self.statistics))
        return wanted and self.statistics.enabled is not False


def chosen(settings: Any) -> dict[str, Any]:
    """The options that differ from their defaults, by dotted name."""
    return {name: value for name, value, default in _options(settings) if value != default}


def updated(settings: _Settings, values: Mapping[str, Any]) -> _Settings:
    """With `values`, which are by dotted name."""
    changes: dict[str, Any] = {}
    for option, value in values.items():
        group, _, name = option.rpartition(".")
        if group:
            changes[group] = replace(changes.get(group, getattr(settings, group)), **{name: value})
        else:
            changes[name] = value
    return replace(settings, **changes)


def filled(settings: RunSettings, defaults: Mapping[str, Any]) -> RunSettings:
    """With those of `defaults` that are unset, and that the method takes."""
    on = {"projection": settings.projects, "contrast": settings.contrasts}
    on |= {"statistics": settings.solves_head, "consolidate_every": any(on.values())}
    unset = {
        name
        for name, value, _ in _options(settings)
        if value is None and on.get(name.split(".")[0], True)
    }
    wanted = [name for name in defaults if not methods.objection(settings.method, name)]
    return updated(settings, {name: defaults[name] for name in wanted if name in unset})


def _options(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for option in fields(settings):
        value = getattr(settings, option.name)
        if is_dataclass(value):
            yield from _options(value, f"{option.name}.")
        else:
            yield prefix + option.name, value, option.default
