import errno
import fcntl
import time

import pytest

from avl_prompts.storage import files
from avl_prompts.storage.files import LOCK, sole_writer


@pytest.fixture(autouse=True)
def _a_cluster_without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.5)
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)


def test_a_holder_keeps_its_folder_for_longer_than_one_lease(tmp_path):
    with sole_writer(tmp_path / "a/b") as still_held:
        time.sleep(0.6)
        with pytest.raises(BlockingIOError, match="Another command"), sole_writer(tmp_path / "a/b"):
            pass
        still_held()
    assert not list(tmp_path.iterdir())


def test_the_folder_of_a_job_that_was_killed_on_another_node_is_taken_over(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-node")
        with sole_writer(tmp_path):
            left = (tmp_path / LOCK).read_bytes()
    assert b"another-node" in left
    (tmp_path / LOCK).write_bytes(left)
    with sole_writer(tmp_path):
        assert (tmp_path / LOCK).read_bytes() != left


def test_a_holder_that_has_lost_its_folder_learns_of_it(tmp_path):
    with sole_writer(tmp_path) as still_held:
        (tmp_path / LOCK).unlink()
        time.sleep(0.4)
        with pytest.raises(BlockingIOError, match="taken over by another command"):
            still_held()
