"""The arguments of each command, parsed without loading torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from avl_prompts.cli.help import with_method_flags
from avl_prompts.config.registry import find_method
from avl_prompts.data.catalogue import check_source
from avl_prompts.experiments.comparison import runs_of
from avl_prompts.experiments.flags import settings_for
from avl_prompts.experiments.parsing import split_dotted
from avl_prompts.experiments.settings import RunSettings, Settings


@dataclass(frozen=True, kw_only=True)
class Run(Settings):
    """Train one method through a stream of tasks, and evaluate it after each."""

    method: Positional[str]
    """A method's name, or your own strategy as FILE.py:CLASS or MODULE:CLASS."""
    seed: int = 0
    """Seeds prompts, streams, batches and crops, and the split of a folder without test images."""


@dataclass(frozen=True, kw_only=True)
class Compare(Settings):
    """Run several methods and seeds on one stream, each into OUT/METHOD/seedN.

    Runs that have finished with the same settings are kept, even with --overwrite. An option goes
    to the methods that take it.
    """

    methods: Positional[tuple[str, ...]]
    """As for run. Quote one with options of its own, as in "ewc --lr 3e-5"."""
    seeds: tuple[int, ...] = (0,)
    """One run of each method for each."""
    class_order_seeds: tuple[int, ...] = ()
    """Repeat every run in each of these class orders, in OUT/METHOD/seedN-orderM. A report's row
    is then the mean over them."""


@dataclass(frozen=True)
class Report:
    """Tabulate and plot finished runs, in the terminal and as Markdown, CSV and LaTeX."""

    folders: Positional[tuple[Path, ...]]
    """Folders of run or compare. They are searched for results.json."""
    out: Path | None = None
    """Where the files go. Unset: report/ in the first folder."""
    overwrite: bool = False
    """Replace an earlier report's files."""
    mean_over_orders: bool = False
    """Let any runs that differ in their class order share a row, as those of --class-order-seeds
    always do."""

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError("report needs at least one folder")


@dataclass(frozen=True)
class Predict:
    """Label images with a trained model, and print them as CSV."""

    folder: Positional[Path]
    """The folder of a run, or of strategy.save."""
    images: Positional[tuple[Path, ...]]
    """Image files, or folders to search for them."""
    method: str | None = None
    """Your own strategy as FILE.py:CLASS or MODULE:CLASS, if the model is that method's."""
    backbone: str | None = None
    """The backbone's name, if it has moved. Unset: the one that the checkpoint names."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto is CUDA where there is one."""

    def __post_init__(self) -> None:
        if not self.images:
            raise ValueError("predict needs at least one image or folder of images")


def parse(words: Sequence[str]) -> RunSettings | list[RunSettings] | Report | Predict:
    """A list holds the runs of `compare`."""
    commands: dict[str, Any] = {
        "run": Run,
        "compare": Compare,
        "report": Report,
        "predict": Predict,
    }
    dotted: dict[str, Any] = {}
    if words and words[0] in ("run", "compare"):
        words, dotted = split_dotted(words)
        if {"-h", "--help"} & {*words}:
            commands[words[0]] = with_method_flags(commands[words[0]], words)
    description = "Prompt methods for continual learning."
    parsed = tyro.extras.subcommand_cli_from_dict(
        commands, prog="avl-prompts", description=description, args=words
    )
    if not isinstance(parsed, Run | Compare):
        return parsed
    flags = parsed.flags() | dotted
    runs: RunSettings | list[RunSettings]
    if isinstance(parsed, Compare):
        runs = runs_of(parsed.methods, parsed.seeds, flags, parsed.class_order_seeds)
    else:
        runs = settings_for(find_method(parsed.method), flags | {"seed": parsed.seed})
    check_source(parsed.data, parsed.test_list)
    return runs
