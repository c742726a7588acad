"""Tell this library's files from a user's, replace them in one step, and admit one writer."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

_LEASE_SECONDS, _HEARTBEAT_SECONDS = 30, 1
EVENTS_SUFFIX = ".avl-prompts"
LOCK = ".avl-prompts.lease"
REPLACEMENT = ".replacement"
"""The subfolder in which a run works until it replaces an earlier one."""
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


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or on a full disk, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path, name: str = "", wait: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the folder, or only its entry `name`. A folder that this made goes if it stays empty.

    Many clusters' file systems lack `flock`, or apply it to one node only. So the holder keeps
    renewing a lease, which is taken over once its process has ended on this machine, or has been
    silent for a while on another. Yields a function that raises if that has happened to this one.
    """
    made, path = [p for p in (folder, *folder.parents) if not p.exists()], folder / (LOCK + name)
    folder.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(
        path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS
    )
    renewed = _renewed(path)

    def check() -> None:
        if lease.compromise is not None:
            raise BlockingIOError(f"{folder / name} was taken over by another command, or removed")

    try:
        lease.acquire(
            timeout=-1 if wait else 2 * _LEASE_SECONDS,
            cancel_check=lambda: not wait and _renewed(path) not in (renewed, None),
        )
    except Timeout:
        raise BlockingIOError(
            f"Another command is writing to {folder / name}. Wait for it to end, or choose another "
            "place."
        ) from None
    try:
        yield check
    finally:
        lease.release()
        with suppress(OSError):
            for empty in made:
                empty.rmdir()


def _renewed(lease: Path) -> int | None:
    with suppress(FileNotFoundError):
        return lease.stat().st_mtime_ns
    return None
