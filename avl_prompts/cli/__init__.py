"""The entry point of `avl-prompts`, which turns errors and signals into exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import tyro

from avl_prompts import __version__
from avl_prompts.cli.commands import COMMANDS
from avl_prompts.cli.help import TRAINING_COMMANDS, help_of, without_none_defaults
from avl_prompts.experiments.comparison import Plan
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.plan import plan_comparison, plan_run
from avl_prompts.experiments.request import read_words
from avl_prompts.text import as_command

_DESCRIPTION = """Prompt methods for continual learning.

To begin: avl-prompts run best --data digits --preset small --out runs/first

avl-prompts COMMAND --help shows a command's options, and avl-prompts --version the version."""
_TRAINING = {"run": plan_run, "compare": plan_comparison}


class _Terminated(KeyboardInterrupt):
    pass


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name keeps its bytes, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with _sigterm_interrupts():
            _dispatch(args)
            sys.stdout.flush()
    except (ValueError, OSError, FloatingPointError) as error:
        if isinstance(error, BrokenPipeError) and args[0] not in _TRAINING:  # As after `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the last flush.
            sys.exit(1)
        sys.exit(f"avl-prompts: error: {error}")
    except KeyboardInterrupt as stop:
        if os.environ.get("RANK", "0") == "0":
            print(f"avl-prompts: interrupted{_how_to_resume(args)}", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))


def parse(words: Sequence[str]) -> Any:
    """A `RunConfig` for `run`, a `Plan` for `compare`, and otherwise the command's arguments."""
    name, wants_help = "".join(words[:1]), bool({"-h", "--help"} & {*words})
    if name == "--version" or (name in _TRAINING and wants_help):
        print(help_of(name, words[1:]) if name in _TRAINING else f"avl-prompts {__version__}")
        raise SystemExit(0)
    if name in _TRAINING:
        return _TRAINING[name](*read_words(words[1:]))
    commands: dict[str, Any] = TRAINING_COMMANDS | COMMANDS
    if wants_help and name in commands:
        commands[name] = without_none_defaults(commands[name])
    return tyro.extras.subcommand_cli_from_dict(
        commands, prog="avl-prompts", description=_DESCRIPTION, args=words
    )


def _dispatch(args: list[str]) -> None:
    match arguments := parse(args):  # Each command then loads only the libraries that it needs.
        case Plan():
            import_module("avl_prompts.api").show_comparison(arguments)
        case RunConfig():
            import_module("avl_prompts.api").show_run(arguments)
        case _:
            arguments.execute()


def _how_to_resume(args: list[str]) -> str:
    if args[:1] not in (["run"], ["compare"]):
        return ""
    program = ["avl-prompts"]
    if processes := os.environ.get("LOCAL_WORLD_SIZE"):
        program = ["torchrun", "--nproc-per-node", processes, "-m", "avl_prompts"]
    command = as_command([*program, *args, *(() if "--resume" in args else ["--resume"])])
    one_machine = processes is None or processes == os.environ["WORLD_SIZE"]
    note = "" if one_machine else ", with torchrun's options for the machines as before"
    return f". To resume{note}:\n{command}"


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Schedulers pre-empt a job with SIGTERM, which then ends a run as Ctrl-C does."""

    def interrupt(*_: Any) -> None:
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
