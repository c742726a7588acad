"""Replace a file in one step, and keep two writers out of one folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from avl_prompts.storage.ownership import LOCK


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
def sole_writer(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
        ) from None
    with lock:
        yield
