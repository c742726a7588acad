"""The settings of a run. Light to import, so that the command line answers at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from avl_prompts.checks import check_choice, check_counts, check_fractions, check_positive
from avl_prompts.config.registry import PLUGINS, Method
from avl_prompts.config.training import Precision
from avl_prompts.data.catalogue import CACHE_MB
from avl_prompts.data.order import ClassOrder, order_seed
from avl_prompts.experiments.scenarios import SCENARIOS, ClassIncremental

DEFAULTS_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that belong to no one method or plugin. None leaves one to the method or preset."""

    data: str
    """digits, cifar100, imagenet-r, tiny-imagenet, cub200, or a folder of class folders."""
    out: Path
    """The folder for the results, the checkpoint and the TensorBoard events."""
    preset: Literal["paper", "paper-dino", "paper-sam", "small"] | None = None
    """Fills unset options. paper: the papers' backbone, test crop and form of projection, also
    with their DINO or SAM backbone. small: a subset and a ViT-Tiny, for a CPU."""
    scenario: Literal["class", "task", "domain", "online", "task-free"] = "class"
    """class: class-incremental. task: test images come with their task. domain: each task is a
    domain of the same classes, from a folder of DOMAIN/CLASS/ or DOMAIN/SPLIT/CLASS/. online: one
    pass over the tasks, with no boundaries given. task-free: classes fade in and out on a Gaussian
    schedule."""
    tasks: int | None = None
    """The number of tasks. Unset: 10, for cub200 5, or fewer, so that every task has at least two
    classes. A large first task counts as one, and by default has up to 10 more after it. In a
    task-free run, the number of evaluations, and of groups of classes in each."""
    first_task_classes: int | None = None
    """The number of classes in the first task. The other tasks share the rest."""
    shots: int | None = None
    """In the tasks after the first, use only the first so many training images of each class."""
    domains: tuple[str, ...] | None = None
    """The domains to learn, in this order. Unset: all, sorted by name."""
    class_order: ClassOrder | None = None
    """numpy: shuffle the classes as most papers do, with NumPy's legacy generator and the seed
    1993, unless --class-order-seed gives another. Unset: Python's generator, if there is a seed."""
    class_order_seed: int | None = None
    """Shuffle the classes, or the domains, with this seed. Unset: label order."""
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
    keep_patches: float | None = None
    """Train on this random share of each image's patches, which is faster. Unset: all."""
    consolidate_every: int | None = None
    """Online and task-free: the updates between a plugin's consolidations. Unset: the plugin's."""
    recent_batches: int | None = None
    """Online and task-free: the loss covers so many minibatches' classes. Unset: the strategy's."""
    final_only: bool = False
    """Evaluate only at the end. That saves time, and leaves forgetting and drift unknown."""
    analyses: bool = False
    """Write figures of the feature space and of prompt selection to TensorBoard."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto is CUDA where there is one."""
    precision: Precision = "auto"
    """The format of the frozen weights. auto is bf16 where the hardware has it, and otherwise fp32.
    fp16 is for GPUs without bf16."""
    compile: bool = False
    """Compile the frozen backbone, and on CUDA run it as CUDA graphs."""
    workers: int = 0
    """Processes that load images. Worth raising for a folder of large images on a GPU."""
    cache_mb: int = CACHE_MB
    """The disk space for a folder's decoded images, in a temporary file. 0 turns this off."""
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
            first_task_classes=self.first_task_classes,
            shots=self.shots,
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
        check_fractions(keep_patches=self.keep_patches)
        if self.workers < 0:
            raise ValueError("workers must be at least 0")
        check_choice("preset", self.preset, (None, "paper", "paper-dino", "paper-sam", "small"))
        check_choice("scenario", self.scenario, SCENARIOS)
        order_seed(self.class_order_seed, self.class_order)

    @property
    def stream(self) -> ClassIncremental:
        """The scenario, as an object."""
        return SCENARIOS[self.scenario]

    def flags(self) -> dict[str, Any]:
        """Those that have been set."""
        values = {own: getattr(self, own.name) for own in fields(Settings)}
        return {own.name: value for own, value in values.items() if value != own.default}


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    method: Method
    options: Mapping[str, Any] = field(default_factory=dict)
    """The flags of the method and of plugins that have been set, by their dotted names."""
    seed: int = 0
    defaults_version: int = DEFAULTS_VERSION
    """Which release's defaults fill the unset options. A resumed run keeps its own."""
    repeats_orders: bool = False
    """Whether it is one of several that differ in their class order, and share a report's row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.seed < 2**63:
            raise ValueError("seed must be at least 0 and below 2**63")
        if self.stream.has_tasks and (self.epochs or 0) % 1:
            raise ValueError(f"epochs must be a whole number of at least 1, got {self.epochs}")
        if self.stream.single_pass and self.epochs not in (None, 1):
            raise ValueError(f"--scenario {self.scenario} is a single pass: leave out --epochs")
        if self.validation and self.train_per_class is None and self.preset != "small":
            raise ValueError("--validation needs --train-per-class, to leave images out")

    @property
    def plugins(self) -> list[str]:
        return self.method.plugins_with(self.options)

    def flags(self) -> dict[str, Any]:
        return super().flags() | dict(self.options)

    def keywords(self, plugin: str | None = None) -> dict[str, Any]:
        """What has been set for the strategy, or for one of the plugins, as its keywords."""
        options, flags = PLUGINS[plugin][0] if plugin else self.method.options, self.flags()
        keywords = {name: flags[flag] for flag, name in options.flags().items() if flag in flags}
        if plugin:
            return keywords
        epochs, own = keywords.pop("train_epochs", None), self.method.options
        if epochs and (self.stream.has_boundaries or own.TAKES_WHOLE_STREAM):
            keywords["train_epochs"] = max(round(epochs), 1)
        if self.stream.has_task_labels:
            keywords["scenario"] = "task"
        return keywords | {own.PLUGINS[name]: False for name in own.PLUGINS.keys() - self.plugins}
