"""Arrays of bytes in a temporary file that has no name, shared with the loader's workers."""

import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from math import prod
from multiprocessing import context, reduction
from typing import Any, Self

import numpy as np

_LEAST_FREE = 2**30  # Nothing is written to a disk with fewer free bytes.


class ScratchRows:
    """Numbered uint8 rows of one shape, which start empty. Only rows that it `holds` may be read.

    The system frees the file when the last process that uses it ends, however it ends. Rows are
    read through a memory map but written by system calls: on a full disk those raise an error,
    where a write to the map would kill the process. There are no locks, so all who write a row
    must write the same bytes.
    """

    def __init__(self, shape: tuple[int, ...], capacity: int = 0, descriptor: Any = None) -> None:
        """Without a file's `descriptor` it holds nothing. Use `create` to get one."""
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
        """For as many of `count` rows as fit in `limit` bytes and in half of the free space."""
        with suppress(OSError):
            folder = _folder()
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
        """A copy of one row, or of a list of rows."""
        return self._rows.take(rows, axis=0)

    def write(self, row: int, values: np.ndarray) -> None:
        """Where there is no room, the row stays empty."""
        if row >= self.capacity:
            return
        with suppress(OSError):
            disk = os.fstatvfs(self._descriptor)
            if disk.f_bavail * disk.f_frsize >= _LEAST_FREE:
                start = self.capacity + 1 + row * values.size
                if os.pwrite(self._descriptor, values.tobytes(), start) == values.size:
                    os.pwrite(self._descriptor, b"\1", row)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares the file. Any other pickle holds no rows."""
        if self.capacity and context.get_spawning_popen() is not None:
            return type(self), (self.shape, self.capacity, reduction.DupFd(self._descriptor))
        return type(self), (self.shape,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _folder() -> str:
    """Many systems keep /tmp in memory, and /var/tmp on a disk."""
    prefers_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if prefers_disk else tempfile.gettempdir()
