import errno
import gc
import multiprocessing
import os
import pickle
import shutil
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from avl_prompts.data.cache import ScratchRows

VALUES = np.arange(60, dtype=np.uint8).reshape(10, 2, 3)


def write_all(rows):
    """Returns the numbers of the rows that were kept."""
    for row, values in enumerate(VALUES):
        rows.write(row, values)
    kept = np.flatnonzero(rows.holds(range(10))).tolist()
    assert not kept or np.array_equal(rows.read(kept), VALUES[kept])
    return kept


@pytest.mark.parametrize(("limit", "count"), [(0, 0), (7, 0), (8, 1), (35, 4), (36, 5), (999, 10)])
def test_the_file_stays_within_its_limit(limit, count):
    """A row takes its six bytes and a flag, and the file one byte more."""
    assert write_all(ScratchRows.create((2, 3), 10, limit)) == list(range(count))


def test_half_of_the_free_space_is_left(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=60))
    assert write_all(ScratchRows.create((2, 3), 10, 999)) == [0, 1, 2, 3]


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("fstatvfs", lambda file: SimpleNamespace(f_bavail=2**18 - 1, f_frsize=4096)),
        ("pwrite", no_space),
        ("pwrite", lambda file, data, start, write=os.pwrite: write(file, data[:4], start)),
    ],
    ids=["nearly full", "full", "full in mid-row"],
)
def test_a_disk_that_fills_up_takes_no_more_rows(monkeypatch, name, replacement):
    rows = ScratchRows.create((2, 3), 10, 999)
    rows.write(2, VALUES[2])
    monkeypatch.setattr(os, name, replacement)
    assert write_all(rows) == [2]


def test_without_a_temporary_folder_nothing_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    assert write_all(ScratchRows.create((2, 3), 10, 999)) == []


def test_the_file_is_private_has_no_name_and_is_closed_after_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    gc.collect()
    before = psutil.Process().num_fds()
    rows = ScratchRows.create((2, 3), 10, 999)
    assert len(write_all(rows)) == 10
    found = os.fstat(rows._descriptor)
    assert (found.st_nlink, found.st_mode & 0o077, list(tmp_path.iterdir())) == (0, 0, [])
    del rows
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_shares_the_rows(method):
    rows = ScratchRows.create((2, 3), 10, 999)
    worker = multiprocessing.get_context(method).Process(target=rows.write, args=(7, VALUES[7]))
    worker.start()
    worker.join()
    assert np.flatnonzero(rows.holds(range(10))).tolist() == [7]
    assert np.array_equal(rows.read(7), VALUES[7])


def test_a_copy_shares_the_rows_and_a_pickle_has_none():
    rows = ScratchRows.create((2, 3), 10, 999)
    assert len(write_all(deepcopy(rows))) == rows.holds(range(10)).sum() == 10
    assert write_all(pickle.loads(pickle.dumps(rows))) == []
