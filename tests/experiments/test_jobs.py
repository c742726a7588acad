import json
import signal
import subprocess
import sys

import pytest
import torch

from avl_prompts import SinglePrompt, compare
from avl_prompts.api import RunsFailed
from avl_prompts.cli import main
from avl_prompts.experiments import jobs

CRASHES = """
import os
from avl_prompts import SinglePrompt

class Crashes(SinglePrompt):
    def end_task(self, **kwargs):
        super().end_task(**kwargs)
        if self.clock.train_exp_counter == 2 and os.environ.get("CRASH"):
            os._exit(9)
"""


@pytest.fixture
def options(backbone_name):
    return {
        "data": "digits",
        "backbone": backbone_name,
        "tasks": 2,
        "train_per_class": 4,
        "epochs": 1,
    }


def test_a_crash_loses_no_other_run_and_the_results_are_those_of_running_in_turn(
    options, tmp_path, monkeypatch, capsys
):
    (tmp_path / "own.py").write_text(CRASHES)
    methods = [f"{tmp_path}/own.py:Crashes", "l2p"]
    in_turn = compare(methods, out=tmp_path / "a", **options)
    monkeypatch.setenv("CRASH", "1")
    with pytest.raises(RunsFailed, match="status 9") as failure:
        compare(methods, out=tmp_path / "b", jobs=2, **options)
    monkeypatch.delenv("CRASH")
    assert list(failure.value.finished) == [tmp_path / "b/l2p/seed0"]
    assert "After task 2/2" in capsys.readouterr().out.rpartition("of 2: l2p")[2]
    assert "jobs" not in json.loads((tmp_path / "b/comparison.json").read_bytes())["flags"]
    resumed = compare(methods, out=tmp_path / "b", resume=True, **options)
    assert "Resuming after" in capsys.readouterr().out
    for one, other in zip(in_turn.values(), resumed.values(), strict=True):
        assert (one.accuracy_matrix, one.feature_drift) == (
            other.accuracy_matrix,
            other.feature_drift,
        )


def test_processes_share_the_threads_and_gpus_and_ctrl_c_stops_them(monkeypatch, tmp_path):
    started, popen = [], subprocess.Popen

    def start(command, **keywords):
        sleeper = popen([sys.executable, "-c", "import time; time.sleep(60)"], **keywords)
        started.append((keywords["env"], sleeper))
        return sleeper

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs.subprocess, "Popen", start)
    monkeypatch.setattr(jobs, "time", type("Clock", (), {"sleep": interrupt}))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with pytest.raises(KeyboardInterrupt):
        compare("l2p", data="digits", out=tmp_path, seeds=range(5), jobs=3)
    places = [(env["OMP_NUM_THREADS"], env["CUDA_VISIBLE_DEVICES"]) for env, _ in started]
    assert places == [("2", "5"), ("2", "3"), ("2", "5")]
    assert [process.returncode for _, process in started] == [-signal.SIGTERM] * 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run l2p --jobs 2", "for avl-prompts compare"),
        ("compare l2p --jobs 0", "jobs must be"),
        ("compare l2p --jobs 2 --slurm time=1", "either --jobs"),
        ("compare l2p --wait False", "either --jobs"),
        ("compare l2p --slurm", "sbatch"),
    ],
)
def test_mistakes_are_refused(words, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=cause):
        main([*words.split(), "--data", "digits", "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_a_class_that_no_other_process_can_import_is_refused(options, tmp_path):
    class Local(SinglePrompt):
        pass

    with pytest.raises(ValueError, match="top level of a file"):
        compare([Local], out=tmp_path, jobs=2, **options)
