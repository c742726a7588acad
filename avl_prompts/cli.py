"""The `avl-prompts` command: its arguments, its errors and its exit."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from avl_prompts.data.catalogue import check_source
from avl_prompts.experiments.comparison import CompareSettings, runs_of
from avl_prompts.experiments.settings import Options, RunSettings


@dataclass(frozen=True)
class ReportSettings:
    """Tabulate and plot finished runs, in the terminal and as Markdown, CSV and LaTeX."""

    folders: Positional[tuple[Path, ...]]
    """Folders of run or compare. They are searched for results.json."""
    out: Path | None = None
    """Where the files go. Unset: report/ in the first folder."""
    overwrite: bool = False
    """Replace an earlier report's files."""


@dataclass(frozen=True)
class PredictSettings:
    """Label images with a trained model, and print them as CSV."""

    folder: Positional[Path]
    """The folder of a run, or of strategy.save."""
    images: Positional[tuple[Path, ...]]
    """Image files, or folders to search for them."""
    backbone: str | None = None
    """The backbone's name, if it has moved. Unset: the one that the checkpoint names."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto is CUDA where there is one."""


class _Terminated(KeyboardInterrupt):
    pass


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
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
    settings = tyro.extras.subcommand_cli_from_dict(
        {
            "run": RunSettings,
            "compare": CompareSettings,
            "report": ReportSettings,
            "predict": PredictSettings,
        },
        prog="avl-prompts",
        description="Prompt methods for continual learning.",
        args=args,
    )
    runs = runs_of(settings) if isinstance(settings, CompareSettings) else []
    if isinstance(settings, Options):
        check_source(settings.data, settings.test_list)
    if isinstance(settings, ReportSettings) and not settings.folders:
        raise ValueError("report needs at least one folder")
    if isinstance(settings, PredictSettings) and not settings.images:
        raise ValueError("predict needs at least one image or folder of images")
    from avl_prompts import commands  # Slow to load, so the arguments are known to be good first.

    match settings:
        case RunSettings():
            commands.run(settings)
        case CompareSettings():
            commands.compare(runs, settings.out)
        case ReportSettings():
            commands.report(settings.folders, settings.out, settings.overwrite)
        case PredictSettings():
            commands.predict(settings.folder, settings.images, settings.backbone, settings.device)


def _how_to_resume(args: list[str]) -> str:
    if args[:1] not in (["run"], ["compare"]):
        return ""
    program = ["avl-prompts"]
    if processes := os.environ.get("LOCAL_WORLD_SIZE"):
        program = ["torchrun", "--nproc-per-node", processes, "-m", "avl_prompts"]
    command = shlex.join([*program, *args, *(() if "--resume" in args else ["--resume"])])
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
