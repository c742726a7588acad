import errno
import json
import math
import os

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from avl_prompts.storage.checkpoint import pack, read_checkpoint, unpack, write_checkpoint

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.integers(0, 2) | st.sampled_from(["1", "a", "a/a", "$tensor", "$items", ""])
TREES = st.recursive(
    LEAVES | st.integers(0, 99).map(torch.tensor) | st.sets(st.integers(0, 7)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(TREES)
def test_any_state_comes_back_through_strict_json(state):
    tensors = {}
    text = json.dumps(pack({"state": state}, tensors), allow_nan=False)
    assert repr(unpack(json.loads(text), tensors)["state"]) == repr(state)


def test_a_checkpoint_is_json_and_safetensors(tmp_path):
    shared = torch.arange(6).view(2, 3)
    write_checkpoint(tmp_path, {"a": shared, "b": [shared.T, math.nan]})
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    tensors = safetensors.torch.load_file(tmp_path / manifest["tensors"]["file"])
    assert (manifest["format_version"], tensors["b/0"].tolist()) == (3, shared.T.tolist())
    assert math.isnan(read_checkpoint(tmp_path)["b"][1])
    with pytest.raises(TypeError, match="Cannot save a/0, a object"):
        write_checkpoint(tmp_path, {"a": [object()]})


@pytest.mark.parametrize("good_writes", [0, 1])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, monkeypatch, good_writes):
    write_checkpoint(tmp_path, {"x": torch.zeros(3)})
    before, left = {p: p.read_bytes() for p in tmp_path.iterdir()}, iter(range(good_writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, 5)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
        write_checkpoint(tmp_path, {"x": torch.ones(3)})
    assert {p: p.read_bytes() for p in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.json", lambda data: data[:50], r"checkpoint\.json is truncated"),
        ("*.json", lambda data: b"", r"checkpoint\.json is truncated"),
        ("*.json", lambda data: data.replace(b"123456789", b"1"), "checksum differs"),
        ("*.json", lambda data: b'{"format_version": 4}', "in format 4.*Install a newer"),
        ("*.safetensors", lambda data: data[:-1], r"safetensors is truncated"),
        ("*.safetensors", lambda data: data[:-1] + b"x", "damaged"),
    ],
)
def test_damage_is_named(tmp_path, pattern, change, message):
    write_checkpoint(tmp_path, {"x": torch.zeros(3), "n": 123456789})
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_checkpoint(tmp_path)
