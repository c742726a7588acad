"""The settings of a run. Imports no torch, so that the command line answers at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from avl_prompts.checks import check_choice, check_counts, check_fractions, check_positive
from avl_prompts.config.registry import PLUGINS, Method
from avl_prompts.config.training import Interpolation, Precision
from avl_prompts.data.catalogue import CACHE_MB
from avl_prompts.data.order import ClassOrder, order_seed
from avl_prompts.experiments.scenarios import SCENARIOS, ClassIncremental

DEFAULTS_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The general flags. Where one is None, the method or the preset chooses its value."""

    data: str
    """digits, cifar100, imagenet-r, tiny-imagenet, cub200, or a folder of class folders."""
    out: Path
    """The folder for the results."""
    preset: Literal["paper", "paper-dino", "paper-sam", "small"] | None = None
    """Fills unset options. paper: the setup of the method's authors, or that with a DINO or SAM
    backbone. small: few images and a small backbone, for a CPU."""
    scenario: Literal["class", "task", "domain", "online", "task-free"] = "class"
    """class: class-incremental. task: test images come with their task label. domain: each task is
    a domain. online: one pass, with no task boundaries. task-free: classes fade in and out."""
    tasks: int | None = None
    """The number of tasks, or of evaluations in a task-free run. Unset: 10 (5 for cub200), or
    fewer, so that every task has at least two classes."""
    first_task_classes: int | None = None
    """The number of classes in the first task."""
    shots: int | None = None
    """Training images per class after the first task."""
    domains: tuple[str, ...] | None = None
    """The domains to learn, in order. Unset: all."""
    class_order: ClassOrder | None = None
    """Shuffle the classes as iCaRL does (seed 1993)."""
    class_order_seed: int | None = None
    """Shuffle the classes or domains with this seed."""
    first_classes: int | None = None
    """Use only this many classes, from the first."""
    train_per_class: int | None = None
    """Use only this many training images of each class."""
    test_per_class: int | None = None
    """Use only this many test images of each class."""
    validation: bool = False
    """Evaluate on held-out training images: a fifth, or those that --train-per-class leaves out."""
    split: Literal["stable", "exact"] | None = None
    """How a folder without test images is split. stable: an image keeps its split when files are
    added. exact: exactly a fifth of each class is held out. Unset: stable."""
    split_seed: int | None = None
    """The seed of that split. Unset: 0."""
    bit_depth: Literal[8, 10, 12, 14, 16] | None = None
    """The bits that a folder's 16-bit files really use."""
    test_list: Path | None = None
    """A file that lists imagenet-r's test images."""
    backbone: str | None = None
    """The name of a timm ViT, or for CLIP open_clip's ARCHITECTURE/WEIGHTS. For local weights, use
    NAME@FILE or local-dir:PATH."""
    image_size: int | None = None
    """Resize images to this side, in pixels. Unset: the backbone's own."""
    epochs: float | None = None
    """Epochs per task, or of a whole task-free stream."""
    batch_size: int | None = None
    """Images per training step."""
    lr: float | None = None
    """The learning rate."""
    min_crop_area: float | None = None
    """The smallest share of an image's area that a random training crop covers."""
    flip: bool | None = None
    """Flip training images horizontally at random."""
    test_crop: float | None = None
    """The share of each side that test images keep."""
    interpolation: Interpolation | None = None
    """How test images are resized."""
    pixel_mean: tuple[float, ...] | None = None
    """Subtracted from pixels in [0, 1], in place of the backbone's mean."""
    pixel_std: tuple[float, ...] | None = None
    """The deviation that then divides them."""
    keep_patches: float | None = None
    """Train faster on this random share of each image's patches."""
    consolidate_every: int | None = None
    """In online and task-free runs, plugins do their end-of-task work every so many steps."""
    recent_batches: int | None = None
    """In online and task-free runs, the loss covers the classes of this many recent minibatches."""
    final_only: bool = False
    """Evaluate only at the end. Forgetting is then not measured."""
    analyses: bool = False
    """Plot analyses of the features in TensorBoard."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """The number format of the frozen backbone."""
    compile: bool = False
    """Run the frozen backbone through torch.compile."""
    workers: int = 0
    """Processes that load images."""
    cache_mb: int = CACHE_MB
    """MiB of disk for caching decoded images."""
    download_dir: Path | None = None
    """Where a named dataset is found or downloaded."""
    save_every: int = 500
    """Steps between checkpoints in a task-free run."""
    resume: bool = False
    """Continue the interrupted work in --out, with the settings that are stored there."""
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
    in_sweep: bool = field(default=False, compare=False)
    """Whether it competes with other runs. One with an earlier release's fault cannot."""
    repeats: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The recorded settings of the stored run that it is made from."""
    label: str = field(default="", compare=False)
    """What sets it apart from the other runs of a comparison."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("seed", "split_seed"):
            if not 0 <= (getattr(self, name) or 0) < 2**63:
                raise ValueError(f"{name} must be at least 0 and below 2**63")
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
