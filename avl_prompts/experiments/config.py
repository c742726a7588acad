"""One run's configuration, from its flags. Imports no torch, so that mistakes show at once.

A flag is the dotted name of an option, such as "lr" or "prompts.top_k". The command line, a TOML
file, a stored run and Python's keywords all come here as a dictionary of flags.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from avl_prompts.checks import check_counts, check_non_negative, check_positive
from avl_prompts.config.method import PLUGINS, Method
from avl_prompts.config.options import Options, Spec, as_typed, nearest, option
from avl_prompts.config.registry import METHODS
from avl_prompts.config.training import PromptOptions
from avl_prompts.config.values import checked
from avl_prompts.data.catalogue import CACHE_MB, order_seed
from avl_prompts.experiments.presets import Preset, preset_flags
from avl_prompts.experiments.scenarios import SCENARIOS, ClassIncremental

_protocol = partial(option, shapes="protocol")
_incidental = partial(option, kind="incidental")


def _check_seed(**seeds: int) -> None:
    for name, seed in seeds.items():
        if not 0 <= seed < 2**63:
            raise ValueError(f"{name} must be at least 0 and below 2**63")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The options of a run that belong to neither its method nor a plugin."""

    data: str = _protocol("", kind="indirect")
    """digits, cifar100, imagenet-r, tiny-imagenet, cub200, or a folder of class folders."""
    out: Path = _incidental(Path())
    """The folder for the results."""
    seed: int = option(0, check=_check_seed)
    """Seeds the run, but not its test images."""
    preset: Preset | None = _protocol(None, kind="indirect")
    """Fills unset options. paper: the setup of the method's authors, or that with a DINO or SAM
    backbone. small: few images and a small backbone, for a CPU."""
    scenario: Literal["class", "task", "domain", "online", "task-free", "si-blurry"] = _protocol(
        "class"
    )
    """class: class-incremental. task: test images come with their task label. domain: each task is
    a domain. online: one pass, with no task boundaries. task-free: classes fade in and out.
    si-blurry: one pass over five hidden tasks of random sizes, which share some classes."""
    tasks: int | None = _protocol(None, check=check_counts)
    """The number of tasks, or of evaluations in a task-free run. Unset: 10 (5 for cub200), or
    fewer, so that every task has at least two classes."""
    first_task_classes: int | None = _protocol(None, check=check_counts)
    """The number of classes in the first task."""
    shots: int | None = _protocol(None, check=check_counts)
    """Training images per class after the first task."""
    domains: tuple[str, ...] | None = _protocol(None)
    """The domains to learn, in order. Unset: all."""
    class_order: Literal["numpy"] | tuple[int, ...] | None = _protocol(None)
    """iCaRL's order (seed 1993), or all labels in order."""
    class_order_seed: int | None = _protocol(None)
    """Shuffle the classes or domains with this seed."""
    first_classes: int | None = _protocol(None, check=check_counts)
    """Use only this many classes, from the first."""
    train_per_class: int | None = _protocol(None, check=check_counts)
    """Use only this many training images of each class."""
    test_per_class: int | None = _protocol(None, check=check_counts)
    """Use only this many test images of each class."""
    validation: bool = _protocol(False)
    """Evaluate on held-out training images: a fifth, or those that --train-per-class leaves out."""
    split: Literal["stable", "exact"] | None = _protocol(None)
    """How a folder without test images is split. stable: an image keeps its split when files are
    added. exact: exactly a fifth of each class is held out. Unset: stable."""
    split_seed: int | None = _protocol(None, kind="indirect", check=_check_seed)
    """The seed of that split. Unset: 0."""
    bit_depth: Literal[8, 10, 12, 14, 16] | None = None
    """The bits that a folder's 16-bit files really use."""
    train_list: tuple[Path, ...] | Path | None = _protocol(None, kind="incidental")
    """Text, CSV or YAML lists of the training images."""
    test_list: tuple[Path, ...] | Path | None = _protocol(None, kind="incidental")
    """The same for the test images."""
    label: str | None = _incidental(None)
    """The row's name in tables and legends."""
    backbone: str | None = None
    """The name of a timm ViT, or for CLIP open_clip's ARCHITECTURE/WEIGHTS. For local weights, use
    NAME@FILE or local-dir:PATH."""
    epochs: float | None = option(None, check=check_positive)
    """Epochs per task, or of a whole task-free stream."""
    consolidate_every: int | None = option(None, kind="indirect", check=check_counts)
    """In online and task-free runs, plugins do their end-of-task work every so many steps."""
    final_only: bool = False
    """Evaluate only at the end, so without forgetting."""
    analyses: bool = option(False, shapes="nothing")
    """Plot analyses of the features in TensorBoard."""
    workers: int = _incidental(0, check=check_non_negative)
    """Processes that load images."""
    cache_mb: int = _incidental(CACHE_MB)
    """MiB of disk for decoded images."""
    download_dir: Path | None = _incidental(None)
    """Where a named dataset is found or downloaded."""
    save_every: int = option(500, shapes="nothing", check=check_counts)
    """Steps between a stream's saves."""
    resume: bool = _incidental(False)
    """Continue the interrupted work in --out, with the settings that are stored there."""
    overwrite: bool = _incidental(False)
    """Replace an earlier run once this one has finished."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(class_order_seed=order_seed(self.class_order_seed, self.class_order))
        scenario = SCENARIOS[self.scenario]
        if scenario.has_tasks and (self.epochs or 0) % 1:
            raise ValueError(f"epochs must be a whole number of at least 1, got {self.epochs}")
        if scenario.single_pass and self.epochs not in (None, 1):
            raise ValueError(f"--scenario {self.scenario} is a single pass: leave out --epochs")


GENERAL: dict[str, Spec] = RunOptions.specs() | {
    flag: replace(spec, type=spec.type | None)  # None leaves it to the method.
    for spec in PromptOptions.specs().values()
    if (flag := spec.flag) and "." not in flag and flag not in RunOptions.specs()
}
"""The flags that have no group: the run's own, and those that the methods share."""
SWITCHES = [flag for flag, spec in GENERAL.items() if spec.default is False]
"""The flags that are typed without a value, as --final-only and --no-final-only."""
WHERE_TO_RUN = ("jobs", "slurm", "wait")
OF_ONE_COMMAND = ("out", "resume", "overwrite", *WHERE_TO_RUN)
"""The flags that are never taken from a stored file."""


def flags_that_shape(what: str) -> list[str]:
    return [flag for flag, spec in GENERAL.items() if spec.shapes == what]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that one run is asked to do, with its presets filled in.

    `options` and `plugins` hold only what has been set. The strategy fills in the rest, because its
    defaults may depend on the backbone, or on a user's constructor.
    """

    method: Method
    run: RunOptions
    options: Mapping[str, Any]
    """The keywords of the strategy."""
    plugins: Mapping[str, Mapping[str, Any]]
    """The keywords of each plugin that is on."""
    given: Mapping[str, Any] = field(compare=False)
    """The flags that the user has set."""
    flags: Mapping[str, Any] = field(compare=False, repr=False)
    """The user's flags together with the presets'."""
    former_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that have changed since the stored run that this one resumes or repeats."""
    repeats_orders: bool = False
    """Whether it is one of several that differ in their class order, and share a report's row."""
    in_sweep: bool = field(default=False, compare=False)
    repeats: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The record of the stored run that it repeats."""
    label: str = field(default="", compare=False)
    """Its name among the runs of a comparison."""
    parts: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """A Python program's own "plugins", "metrics" and "loggers", or functions that build them."""

    def own(self, kind: str) -> list[Any]:
        parts = self.parts.get(kind) or ()
        return list(parts(self.run.out) if callable(parts) else parts)

    @property
    def scenario(self) -> ClassIncremental:
        return SCENARIOS[self.run.scenario]

    def with_flags(self, **flags: Any) -> "RunConfig":
        """A copy in which these flags are changed, and no preset is looked at again."""
        flags = {name: value for name, value in flags.items() if value is not None}
        return replace(self, **_nested(self.method, {**self.flags, **flags}))

    def with_former_defaults(self, former: Mapping[str, Any]) -> "RunConfig":
        return replace(self, former_defaults=former, **_resolved(self.method, self.given, former))


def configure(method: Method, flags: Mapping[str, Any], **others: Any) -> RunConfig:
    """Check the flags, and fill in the presets. `others` are further fields of `RunConfig`."""
    flags = without_defaults(flags)
    for reason in filter(None, (why_refused(method, flag) for flag in flags)):
        raise ValueError(reason)
    for flag in ("data", "out"):
        if flag not in flags:
            raise ValueError(f"{as_typed(flag)} is required")
    config = unchecked_config(method, flags, **others)
    _check(config)
    return config


def unchecked_config(method: Method, flags: Mapping[str, Any], **others: Any) -> RunConfig:
    given = without_defaults({flag: parsed(method, flag, value) for flag, value in flags.items()})
    nested = _resolved(method, given, others.get("former_defaults", {}))
    return RunConfig(method=method, given=given, **nested, **others)


def parsed(method: Method, flag: str, value: Any) -> Any:
    """The value in the type that the method gives the flag."""
    spec = spec_of(method, flag)
    value = checked(flag, value, spec.type)
    if flag in GENERAL and spec.check and value is not None:  # An error then names the flag.
        spec.check(**{flag: value})
    return value


def spec_of(method: Method, flag: str) -> Spec:
    return GENERAL.get(flag) or method.specs()[flag]


def without_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A general flag that is unset or off asks nothing of a method, even of one that lacks it."""
    return {
        flag: value
        for flag, value in flags.items()
        if not (flag in GENERAL and value is None) and not (flag in SWITCHES and value is False)
    }


def why_refused(method: Method, flag: str) -> str | None:
    """Why the method does not take the flag, if it does not."""
    if _takes(method, flag):
        return None
    refusal = f"The method {method.name} does not take {as_typed(flag)}."
    if flag == "augment":
        return f"{refusal} To train on whole images, set min_crop_area to 1 and flip to False."
    if takers := [name for name, other in METHODS.items() if _takes(other, flag)]:
        return f"{refusal} It is for {', '.join(takers)}."
    return refusal + nearest(as_typed(flag), [*map(as_typed, [*GENERAL, *method.specs()])])


def _takes(method: Method, flag: str) -> bool:
    if flag in ("analyses", "consolidate_every"):
        return not method.is_baseline
    return flag in method.specs() or (flag in GENERAL and flag not in PromptOptions.flags())


def _resolved(
    method: Method, given: Mapping[str, Any], former: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = preset_flags(method, given) | dict(former)
    if every := given.get("consolidate_every", former.get("consolidate_every")):
        defaults |= {f"{plugin}.consolidate_every": every for plugin in PLUGINS}
    off = PLUGINS.keys() - method.plugins_with(given)
    usable = {
        flag: value
        for flag, value in without_defaults(defaults).items()
        if (_takes(method, flag) or flag in method.options.specs())
        and flag.partition(".")[0] not in off
    }
    return _nested(method, usable | dict(given))


def _nested(method: Method, flags: dict[str, Any]) -> dict[str, Any]:
    """Deal the flags out to the run, the strategy and the plugins."""

    def keywords(options: type[Options]) -> dict[str, Any]:
        named = options.flags().items()
        return {name: flags[flag] for flag, name in named if flag in flags}

    run, own = RunOptions(**keywords(RunOptions)), method.options
    plugins = {name: keywords(PLUGINS[name][0]) for name in method.plugins_with(flags)}
    options = keywords(own) | {own.PLUGINS[name]: False for name in own.PLUGINS.keys() - plugins}
    epochs, scenario = options.pop("train_epochs", None), SCENARIOS[run.scenario]
    if epochs and (scenario.has_boundaries or own.TAKES_WHOLE_STREAM):
        options["train_epochs"] = max(round(epochs), 1)
    if scenario.has_task_labels:
        options["scenario"] = "task"
    if "max_grad_norm" in flags:  # It has no flag, but is among some former defaults.
        options["max_grad_norm"] = flags["max_grad_norm"]
    return {"run": run, "options": options, "plugins": plugins, "flags": flags}


def _check(config: RunConfig) -> None:
    """All that can be refused before anything is loaded."""
    method, scenario = config.method, config.scenario
    scenario.check(config)
    plugins = {name: PLUGINS[name][0].of(keywords) for name, keywords in config.plugins.items()}
    if "alignment" in plugins and ("statistics" in plugins or not scenario.has_boundaries):
        raise ValueError(
            "The alignment needs task boundaries, and a trained head in place of class statistics"
        )
    if "consolidate_every" in config.given and not any(
        hasattr(plugin, "consolidate_every") for plugin in plugins.values()
    ):
        raise ValueError(
            f"The method {method.name} has nothing to consolidate: --consolidate-every is for the "
            "projection and contrast plugins. Leave it out, or add one of them."
        )
    for flag in config.given if scenario.has_boundaries else ():
        if flag.endswith(("consolidate_every", "recent_batches")):
            raise ValueError(
                f"{as_typed(flag)} is for online and task-free runs. Leave it out, or pass "
                "--scenario online or --scenario task-free."
            )
    if not method.is_ours:  # Its constructor may set more, so it is checked once it is built.
        return
    options = method.options.of(config.options)
    if getattr(options, "image_prompt_length", 1) == 0 and plugins.keys() & {
        "projection",
        "contrast",
    }:
        raise ValueError(
            "Gradient projection and the contrastive loss act on the image prompt, but its "
            "length is 0. Raise --clip.image-prompt-length, or leave those plugins out."
        )
    if options.needs_boundaries and not (scenario.has_boundaries or options.TAKES_WHOLE_STREAM):
        raise ValueError(
            f"{options.needs_boundaries} needs task boundaries, which --scenario "
            f"{config.run.scenario} does not give. For a single pass, use --scenario class "
            "--epochs 1."
        )
