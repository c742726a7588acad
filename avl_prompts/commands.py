"""What each command does and prints. Each loads only the libraries that it needs."""

import csv
import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from avl_prompts.experiments.settings import RunSettings
from avl_prompts.reports import formats
from avl_prompts.reports.grouping import find_runs, group_runs


def run(settings: RunSettings) -> None:
    console = _console()
    from avl_prompts.experiments import display, runner

    console.print(display.result_table(runner.run(settings, console)))
    console.print(f"Results and TensorBoard events are in {settings.out}", soft_wrap=True)


def compare(runs: Sequence[RunSettings], out: Path) -> None:
    console = _console()
    from avl_prompts.experiments.compare import compare

    finished, failed = compare(runs, console)
    for protocol in group_runs(finished):
        console.print(formats.terminal(protocol))
    folder = shlex.quote(str(out))
    console.print(f"Curves: tensorboard --logdir {folder}", soft_wrap=True)
    console.print(f"Tables and plots: avl-prompts report {folder}", soft_wrap=True)
    if failed:
        lines = "".join(f"\n  {path}: {error}" for path, error in failed.items())
        sys.exit(f"avl-prompts: error: {len(failed)} of {len(runs)} runs failed{lines}")


def report(folders: Sequence[Path], out: Path | None, overwrite: bool) -> None:
    console, (runs, others) = _console(), find_runs(folders)
    for path in others:
        console.print(f"Skipped {path}, which is not a run's", soft_wrap=True)
    protocols = group_runs(runs)
    for protocol in protocols:
        console.print(formats.terminal(protocol))
    from avl_prompts.reports.writing import write_report

    out = (out or folders[0] / "report").expanduser()
    names = write_report(protocols, out, overwrite)
    console.print(f"Wrote {', '.join(names)} in {out}", soft_wrap=True)


def predict(folder: Path, images: Sequence[Path], backbone: str | None, device: str) -> None:
    from avl_prompts import inference, prediction
    from avl_prompts.data.files import FileFinder

    finder = FileFinder()
    files = prediction.find_images(images, finder)
    if finder.skipped:
        example = formats.printable(str(min(finder.skipped)))
        print(f"Skipped {len(finder.skipped)} other file(s), such as {example}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name keeps its bytes, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    model = inference.load_model(folder, backbone=backbone, device=device)
    writer, unreadable = csv.writer(sys.stdout, lineterminator="\n"), []
    writer.writerow(["image", "class"])
    for path, answer in prediction.predict(model, files):
        if isinstance(answer, str):
            writer.writerow([formats.as_csv_path(path), formats.as_csv_text(answer)])
        else:
            unreadable.append(str(answer))
    if unreadable:
        raise ValueError("\n".join(unreadable))


def _console() -> Console:
    # Avalanche warns of a solver that only its GEM needs.
    warnings.filterwarnings("ignore", "no QP solver found")
    return Console(
        markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0"
    )
