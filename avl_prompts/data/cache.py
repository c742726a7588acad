"""Decode each image file once, and keep its pixels for as long as the file stays as it is."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from avl_prompts.data.decoding import Facts, inspect_file, read_file
from avl_prompts.data.scratch import ScratchRows

# File times are coarse, up to two seconds on FAT, so a younger file could change again unseen.
_SETTLED_NS = 2_100_000_000


class _Version(NamedTuple):
    """Writing to a file or replacing it changes `changed_ns`, which programs cannot set back."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class PixelCache:
    """Reads any of `paths` as `read_file` does, as a square of `side`.

    Each file's row is for the version that exists when the cache is made. A file that has changed
    since, or has no room within `limit_mb`, is decoded at every use.
    """

    def __init__(self, paths: Sequence[Path], side: int, limit_mb: float) -> None:
        self.shape = (side, side)
        self.bit_depth: int | None = None
        """Of 16-bit files. Set it before reading any: `inspect` does not need it."""
        self._row_of = {path: row for row, path in enumerate(paths)}
        self._pixels = ScratchRows.create((3, side, side), len(paths), int(limit_mb * 2**20))
        self._versions = [_version(path) for path in paths[: self._pixels.capacity]]

    def __call__(self, path: Path) -> Tensor:
        if self._holds(path):
            channels = self._pixels.read(self._row_of[path])
            # Channels last in memory, as when decoded: how transforms round depends on it.
            return torch.from_numpy(np.stack(tuple(channels), axis=-1)).permute(2, 0, 1)
        started_ns = time.time_ns()
        pixels = read_file(path, self.shape, self.bit_depth)
        self._keep(path, pixels, started_ns)
        return pixels

    def inspect(self, path: Path) -> Facts:
        """As `inspect_file`, and keeps the pixels that it has decoded."""
        started_ns = time.time_ns()
        facts = inspect_file(path, self.shape[0] if self._has_room_for(path) else None)
        if facts.square is not None:
            self._keep(path, facts.square, started_ns)
        return facts._replace(square=None)

    def gather(self, paths: Sequence[Path], threads: int = 0) -> Tensor:
        """The images as one tensor. Those that it lacks are decoded by so many threads."""
        if all(map(self._holds, paths)):
            return torch.from_numpy(self._pixels.read([self._row_of[path] for path in paths]))
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            return torch.stack(list(pool.map(self, paths) if threads else map(self, paths)))

    def count_missing(self, paths: Sequence[Path]) -> int:
        """How many have no pixels in the cache. No file is looked at."""
        return len(paths) - int(self._pixels.holds([self._row_of[path] for path in paths]).sum())

    def _has_room_for(self, path: Path) -> bool:
        return self._row_of[path] < self._pixels.capacity

    def _keep(self, path: Path, pixels: Tensor, started_ns: int) -> None:
        """Store the pixels of a file whose decoding began at `started_ns`."""
        version = self._unchanged_version(path)
        if version and started_ns - version.changed_ns > _SETTLED_NS:
            self._pixels.write(self._row_of[path], pixels.numpy())

    def _holds(self, path: Path) -> bool:
        return bool(self._unchanged_version(path) and self._pixels.holds(self._row_of[path]))

    def _unchanged_version(self, path: Path) -> _Version | None:
        version = self._versions[self._row_of[path]] if self._has_room_for(path) else None
        return version if version and version == _version(path) else None


def _version(path: Path) -> _Version | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return _Version(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
