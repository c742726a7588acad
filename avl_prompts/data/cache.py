"""Cache decoded images in a temporary file, which the loader's workers share."""

import mmap
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from avl_prompts.data.decoding import ImageFacts, inspect_file, read_file

# File times are coarse, up to two seconds on FAT, so a younger file could change again unseen.
_SETTLED_NS = 2_100_000_000
_MIN_FREE_BYTES = 2**30  # Nothing is written to a disk with fewer free bytes.


class _FileVersion(NamedTuple):
    """A file's identity. Any write changes `changed_ns`, which programs cannot set back."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class PixelCache:
    """Reads the files in `paths` as squares of `side` pixels, and decodes each only once.

    A file is decoded at every use if it has changed since the cache was made, or if there is no
    room for it within `limit_mb`.
    """

    def __init__(self, paths: Sequence[Path], side: int, limit_mb: float) -> None:
        self.shape = (side, side)
        self.bit_depth: int | None = None
        """The real depth of 16-bit files. Set it before reading. `inspect` does not need it."""
        self._row_of = {path: row for row, path in enumerate(paths)}
        self._pixels = ScratchRows.create((3, side, side), len(paths), int(limit_mb * 2**20))
        self._versions = [_file_version(path) for path in paths[: self._pixels.capacity]]

    def __call__(self, path: Path) -> Tensor:
        if self._holds(path):
            channels = self._pixels.read(self._row_of[path])
            # Channels go last in memory, as after decoding. It affects how transforms round.
            return torch.from_numpy(np.stack(tuple(channels), axis=-1)).permute(2, 0, 1)
        started_ns = time.time_ns()
        pixels = read_file(path, self.shape, self.bit_depth)
        self._store(path, pixels, started_ns)
        return pixels

    def inspect(self, path: Path) -> ImageFacts:
        """Like `inspect_file`, but stores the decoded pixels in place of returning them."""
        started_ns = time.time_ns()
        facts = inspect_file(path, self.shape[0] if self._has_room_for(path) else None)
        if facts.square is not None:
            self._store(path, facts.square, started_ns)
        return facts._replace(square=None)

    def gather(self, paths: Sequence[Path], threads: int = 0) -> Tensor:
        """Read the files into one tensor. `threads` threads decode those that are not cached."""
        if all(map(self._holds, paths)):
            return torch.from_numpy(self._pixels.read([self._row_of[path] for path in paths]))
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            return torch.stack(list(pool.map(self, paths) if threads else map(self, paths)))

    def count_missing(self, paths: Sequence[Path]) -> int:
        """Count the files that are not cached, without checking whether any has changed."""
        return len(paths) - int(self._pixels.holds([self._row_of[path] for path in paths]).sum())

    def _has_room_for(self, path: Path) -> bool:
        return self._row_of[path] < self._pixels.capacity

    def _store(self, path: Path, pixels: Tensor, started_ns: int) -> None:
        """Store the pixels of a file whose decoding began at `started_ns`."""
        version = self._unchanged_version(path)
        if version and started_ns - version.changed_ns > _SETTLED_NS:
            self._pixels.write(self._row_of[path], pixels.numpy())

    def _holds(self, path: Path) -> bool:
        return bool(self._unchanged_version(path) and self._pixels.holds(self._row_of[path]))

    def _unchanged_version(self, path: Path) -> _FileVersion | None:
        version = self._versions[self._row_of[path]] if self._has_room_for(path) else None
        return version if version and version == _file_version(path) else None


def _file_version(path: Path) -> _FileVersion | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return _FileVersion(
        found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    )


class ScratchRows:
    """Numbered uint8 arrays of one shape, in a temporary file that has no name.

    Rows start empty. Read a row only if `holds` says that it has been written.

    The system frees the file when the last process that uses it ends, however it ends. Rows are
    read through a memory map but written by system calls: on a full disk those raise an error,
    where a write to the map would kill the process. There are no locks, so all writers of a row
    must write the same bytes.
    """

    def __init__(self, shape: tuple[int, ...], capacity: int = 0, descriptor: Any = None) -> None:
        """Without a file `descriptor`, no row can be stored. `create` opens a file."""
        self.shape, self.capacity = shape, capacity
        self._is_written = np.zeros(1, bool)  # The last flag stands for all rows that do not fit.
        if capacity:
            self._descriptor = descriptor if isinstance(descriptor, int) else descriptor.detach()
            weakref.finalize(self, os.close, self._descriptor)
            content = np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), "u1")
            self._is_written = content[: capacity + 1].view(bool)
            self._rows = content[capacity + 1 :].reshape(capacity, *shape)

    @classmethod
    def create(cls, shape: tuple[int, ...], count: int, limit: int) -> Self:
        """Make room for as many of `count` rows as fit in `limit` bytes and half the free space."""
        with suppress(OSError):
            folder = _temporary_folder()
            room = min(limit, shutil.disk_usage(folder).free // 2)
            capacity = min(count, (room - 1) // (prod(shape) + 1))
            if capacity > 0 and hasattr(os, "pwrite"):
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.write(bytes(capacity + 1))  # On tmpfs, reading a hole would need space.
                    file.truncate(capacity + 1 + capacity * prod(shape))
                    return cls(shape, capacity, os.dup(file.fileno()))
        return cls(shape)

    def holds(self, rows: Any) -> np.ndarray:
        return self._is_written.take(rows, mode="clip")

    def read(self, rows: Any) -> np.ndarray:
        """Return a copy of one row, or of a list of rows."""
        return self._rows.take(rows, axis=0)

    def write(self, row: int, values: np.ndarray) -> None:
        """Store a row, or leave it empty if there is no room."""
        if row >= self.capacity:
            return
        with suppress(OSError):
            disk = os.fstatvfs(self._descriptor)
            if disk.f_bavail * disk.f_frsize >= _MIN_FREE_BYTES:
                start = self.capacity + 1 + row * values.size
                if os.pwrite(self._descriptor, values.tobytes(), start) == values.size:
                    os.pwrite(self._descriptor, b"\1", row)

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the file with a process that is being spawned. Any other pickle is empty."""
        if self.capacity and context.get_spawning_popen() is not None:
            return type(self), (self.shape, self.capacity, reduction.DupFd(self._descriptor))
        return type(self), (self.shape,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _temporary_folder() -> str:
    """Prefer /var/tmp, because many systems keep /tmp in memory."""
    prefers_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if prefers_disk else tempfile.gettempdir()
