"""The arguments of each command, parsed without loading torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tyro
from tyro.conf import Positional

from avl_prompts.cli.help import with_method_flags
from avl_prompts.cli.model import COMMANDS
from avl_prompts.cli.report import Report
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


class Command(Protocol):
    """The arguments of any command but `run` and `compare`."""

    def execute(self) -> None: ...


def parse(words: Sequence[str]) -> RunSettings | list[RunSettings] | Command:
    """A list holds the runs of `compare`."""
    commands: dict[str, Any] = {
        "run": Run,
        "compare": Compare,
        "report": Report,
        **COMMANDS,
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
