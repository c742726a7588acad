"""Tell this library's files from a user's files of the same names."""

import re
from pathlib import Path

EVENTS_SUFFIX = ".avl-prompts"
LOCK = ".avl-prompts.lease"
REPLACEMENT = ".replacement"
"""Within a run's folder, that of a run which will replace it."""
# How every release has begun each file. A file of ours that is cut short still begins so.
_BEGINNINGS = {
    "checkpoint.json": rb'\{"format_version": \d+, "tensors": \{"file": "tensors-',
    "run.json": rb'\{\s+"data": ".*",\s+"out": ',
    "results.json": rb'\{\s+"average_accuracy": \S+,\s+"forgetting": \S+,\s+"feature_drift": ',
}


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(_BEGINNINGS[path.name], file.read(2**15)) is not None


def check_not_the_users(path: Path) -> None:
    if path.exists() and not is_ours(path):
        raise FileExistsError(
            f"{path} was not written by avl-prompts, and would be replaced. Choose another folder, "
            "or move it."
        )


def holds_our_output(folder: Path) -> bool:
    """Whether it is the folder of a run, of a checkpoint or of a report, or is about to be."""
    if (folder / LOCK).exists():
        return True
    if folder.name == "tensorboard" and is_ours(folder.with_name("run.json")):
        return True
    report = all((folder / f"report.{kind}").is_file() for kind in ("md", "csv", "tex"))
    return report or any(is_ours(folder / name) for name in _BEGINNINGS)
