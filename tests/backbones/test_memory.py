import subprocess
import sys

import pytest
import torch

from avl_prompts.backbones import memory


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
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.spare_memory(torch.device("cpu")) > 2**30
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.spare_memory(torch.device("cpu")) < 2**30


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
def test_statistics_beyond_ulimit_are_refused_before_they_are_made():
    code = """
import psutil, resource, torch
from avl_prompts.heads.statistics import check_memory
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**31] * 2)
check_memory(2000, torch.device("cpu"))
check_memory(10_000, torch.device("cpu"))
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "size 10000 need about 4.5 GiB, and this process may take only 2.0 GiB" in error
