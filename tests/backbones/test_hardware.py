import subprocess
import sys

import pytest
import torch

from avl_prompts.backbones import hardware
from avl_prompts.backbones.hardware import resolve_device, resolve_dtype


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_follows_the_processor(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    cpu = torch.device("cpu")
    assert resolve_dtype("auto", cpu) == dtype
    assert resolve_dtype("fp32", cpu) == torch.float32
    assert resolve_dtype("bf16", cpu) == torch.bfloat16


def test_cuda_is_picked_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert resolve_device("auto") == torch.device("cuda")
    with pytest.raises(ValueError, match="finds 1 CUDA"):
        resolve_device("cuda:1")


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match="finds no CUDA"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": f"{2**30}\n"}),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": f"{2**30}\n"}),
        ("4:memory:/outside/the/container", {"memory/memory.limit_in_bytes": f"{2**30}\n"}),
    ],
)
def test_the_limit_of_a_job_or_a_container_counts(own, files, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(hardware, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_GROUPS", tmp_path)
    assert hardware.spare_memory(torch.device("cpu")) > 2**30
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.spare_memory(torch.device("cpu")) < 2**30


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
def test_statistics_beyond_ulimit_are_refused_before_they_are_made():
    code = """
import psutil, resource, torch
from avl_prompts.heads.statistics import check_memory
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**31] * 2)
check_memory(2000, torch.device("cpu"))
check_memory(20_000, torch.device("cpu"))
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "20000 features need about 6.0 GiB, and this process may take only 2.0 GiB" in error
