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
    """The folder for the results."""
    preset: Literal["paper", "paper-dino", "paper-sam", "small"] | None = None
    """Fills unset options. paper: the papers' settings, also with their DINO or SAM backbone.
    small: a subset and a ViT-Tiny, for a CPU."""
    scenario: Literal["class", "task", "domain", "online", "task-free"] = "class"
    """task: test images come with their task. domain: each task is a domain. online: one pass, with
    no boundaries. task-free: classes fade in and out."""
    tasks: int | None = None
    """The number of tasks, or task-free of evaluations. Unset: 10, for cub200 5, or fewer so that
    each has two classes."""
    first_task_classes: int | None = None
    """The number of classes in the first task."""
    shots: int | None = None
    """Training images per class after the first task."""
    domains: tuple[str, ...] | None = None
    """The domains to learn, in order. Unset: all."""
    class_order: ClassOrder | None = None
    """Shuffle the classes as most papers do (seed 1993)."""
    class_order_seed: int | None = None
    """Shuffle the classes or domains with this seed."""
    first_classes: int | None = None
    """Use only the first so many classes."""
    train_per_class: int | None = None
    """Use only so many training images of each class."""
    test_per_class: int | None = None
    """Use only so many test images of each class."""
    validation: bool = False
    """Evaluate on a fifth of the training images, or on those after --train-per-class."""
    split: Literal["stable", "exact"] | None = None
    """How a folder without test images is divided."""
    bit_depth: Literal[8, 10, 12, 14, 16] | None = None
    """The real depth of a folder's 16-bit files."""
    test_list: Path | None = None
    """imagenet-r: a file that lists the test images."""
    backbone: str | None = None
    """A timm ViT, or for CLIP ARCHITECTURE/WEIGHTS. Also NAME@FILE or local-dir:PATH."""
    image_size: int | None = None
    """The side of the images. Unset: the backbone's own."""
    epochs: float | None = None
    """Epochs per task, or a task-free stream's length."""
    batch_size: int | None = None
    """Images per step."""
    lr: float | None = None
    """The learning rate."""
    min_crop_area: float | None = None
    """A training crop's least area."""
    flip: bool | None = None
    """Flip training images."""
    test_crop: float | None = None
    """The share of each side that test images keep."""
    keep_patches: float | None = None
    """The share of patches to train on."""
    consolidate_every: int | None = None
    """Online and task-free: updates per plugin stage."""
    recent_batches: int | None = None
    """Online and task-free: the minibatches whose classes are in the loss."""
    final_only: bool = False
    """Evaluate only at the end, without forgetting."""
    analyses: bool = False
    """Write figures of the features to TensorBoard."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """The format of the frozen weights."""
    compile: bool = False
    """Compile the frozen backbone."""
    workers: int = 0
    """Processes that load images."""
    cache_mb: int = CACHE_MB
    """Disk space for decoded images."""
    download_dir: Path | None = None
    """Where a named dataset is kept, or found."""
    save_every: int = 500
    """Task-free: updates per checkpoint."""
    resume: bool = False
    """Go on with what is in --out. It needs no other flag."""
    overwrite: bool = False
    """Replace an earlier run once this one has finished."""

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
    repeats: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The recorded settings of the stored run that it is made from."""
    label: str = field(default="", compare=False)
    """What sets it apart from the other runs of a comparison."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.seed < 2**63:
            raise ValueError("seed must be at least 0 and below 2**63")
        if self.stream.has_tasks and (self.epochs or 0) % 1:
            raise ValueError(f"epochs must be a whole number of at least 1, got {self.epochs}")
        if self.stream.single_pass and self.epochs not in (None, 1):
            raise ValueError(f"--scenario {self.scenario} is a single pass: leave out --epochs")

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
