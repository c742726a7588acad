"""The arguments of each command, parsed without loading torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tyro
from tyro.conf import Positional

from avl_prompts import __version__
from avl_prompts.cli.help import help_of, without_none_defaults
from avl_prompts.cli.model import COMMANDS
from avl_prompts.cli.report import Report
from avl_prompts.data.catalogue import check_source
from avl_prompts.experiments.comparison import Plan
from avl_prompts.experiments.parsing import TypedSettings, split_dotted, typed_flags
from avl_prompts.experiments.planning import plan_comparison, plan_run
from avl_prompts.experiments.settings import RunSettings

_DESCRIPTION = """Prompt methods for continual learning.

To begin: avl-prompts run best --data digits --preset small --out runs/first

avl-prompts COMMAND --help shows a command's options, and avl-prompts --version the version."""


@dataclass(frozen=True, kw_only=True)
class _Configured(TypedSettings):
    config: Path | None = None
    """A TOML file of options, or an earlier run.json to repeat. Flags override it."""


@dataclass(frozen=True, kw_only=True)
class Run(_Configured):
    """Train one method on a stream of tasks, and evaluate it after each."""

    method: Positional[str] = ""
    seed: int = 0
    """Seeds the run. The test images do not depend on it."""


@dataclass(frozen=True, kw_only=True)
class Compare(_Configured):
    """Run several methods and seeds on one stream, or tune their options over a grid.

    To give one method its own options, put them in quotes with its name, as in "ewc --lr 3e-5".
    Runs that have already finished in --out are not repeated.
    """

    methods: Positional[tuple[str, ...]] = ()
    seeds: tuple[int, ...] = (0,)
    """Run every method once with each of these seeds."""
    class_order_seeds: tuple[int, ...] = ()
    """Repeat every run with the classes shuffled by each of these seeds."""


class Command(Protocol):
    """The arguments of any command but `run` and `compare`."""

    def execute(self) -> None: ...


def parse(words: Sequence[str]) -> RunSettings | Plan | Command:
    """A `Plan` is the list of the runs of `compare`."""
    commands: dict[str, Any] = {"run": Run, "compare": Compare, "report": Report, **COMMANDS}
    name, wants_help = "".join(words[:1]), bool({"-h", "--help"} & {*words})
    trains = name in ("run", "compare")
    if name == "--version" or (trains and wants_help):
        print(help_of(commands[name], words[1:]) if trains else f"avl-prompts {__version__}")
        raise SystemExit(0)
    if wants_help and name in commands:
        commands[name] = without_none_defaults(commands[name])
    words, dotted = split_dotted(words) if trains else (words, {})
    parsed = tyro.extras.subcommand_cli_from_dict(
        commands, prog="avl-prompts", description=_DESCRIPTION, args=words
    )
    if not isinstance(parsed, Run | Compare):
        return parsed
    flags: dict[str, Any] = typed_flags(parsed, words) | dotted
    config = flags.pop("config", None)
    runs = (
        plan_comparison(parsed.methods, flags, config)
        if isinstance(parsed, Compare)
        else plan_run(parsed.method, flags, config)
    )
    for run in runs if isinstance(runs, Plan) else [runs]:
        check_source(run.data, run.test_list)
    return runs
