"""The entry point of `avl-prompts`, which turns errors and signals into exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from avl_prompts.cli.arguments import parse
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.text import as_command


class _Terminated(KeyboardInterrupt):
    pass


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name keeps its bytes, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with _sigterm_interrupts():
            _dispatch(args)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"avl-prompts: error: {error}")
    except KeyboardInterrupt as stop:
        if os.environ.get("RANK", "0") == "0":
            print(f"avl-prompts: interrupted{_how_to_resume(args)}", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))


def _dispatch(args: list[str]) -> None:
    match arguments := parse(args):  # Each command then loads only the libraries that it needs.
        case list():
            import_module("avl_prompts.api").show_comparison(arguments)
        case RunSettings():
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
