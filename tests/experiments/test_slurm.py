"""`compare --slurm` on a real Slurm of one node, which these tests start."""

import getpass
import os
import socket
import subprocess
import time

import pytest

from avl_prompts import compare
from avl_prompts.api import RunsFailed

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="make slurm runs it")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""
PAUSES = """
import os, time
from pathlib import Path
from avl_prompts import SinglePrompt

class Pauses(SinglePrompt):
    def begin_task(self, labels, **kwargs):
        paused = Path(__file__).with_name("paused")
        if "SLURM_JOB_ID" in os.environ and self.clock.train_exp_counter and not paused.exists():
            paused.touch()
            time.sleep(600)
        super().begin_task(labels, **kwargs)
"""


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    facts = {"user": getpass.getuser(), "ports": (free_port(), free_port())}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, **facts))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)
        patch.setattr("avl_prompts.experiments.slurm._POLL_SECONDS", 1)
        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], check=True)
        daemons = [
            subprocess.Popen(["munged", "-F", "-f", f"--socket={folder}/munge.sock", *files])
        ]
        try:
            until((folder / "munge.sock").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            until(lambda: "idle" in output_of("sinfo"))
            yield
        finally:
            output_of("scancel", "--me")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def options(backbone_name):
    return {
        "data": "digits",
        "backbone": backbone_name,
        "tasks": 2,
        "train_per_class": 4,
        "epochs": 1,
    }


def test_it_submits_only_what_is_missing_and_names_the_winner_last(options, tmp_path, capsys):
    options |= {"out": tmp_path, "grid": {"lr": [0.001, 0.01]}, "slurm": ["partition=low"]}

    def submits(count, **own):
        comparison = compare("l2p", **options | own)
        assert f"Submitted {count} of" in capsys.readouterr().out
        return comparison

    assert submits(2, wait=False).winners == []
    submits(0, wait=False)
    first = submits(0)
    assert (len(first), len(first.winners)) == (2, 1)
    assert submits(0) == first
    assert len(submits(1, grid={"lr": [0.001, 0.01, 0.1]})) == 3
    with pytest.raises(RunsFailed, match="earlier run with other settings"):
        compare("l2p", **options | {"epochs": 2})
    with pytest.raises(ValueError, match=r"refused.*partition"):
        compare("l2p", **options | {"slurm": ["partition=none"], "seeds": [1]})


def test_a_pre_empted_job_resumes_from_its_checkpoint(options, tmp_path):
    (tmp_path / "own.py").write_text(PAUSES)
    method, out = f"{tmp_path}/own.py:Pauses", tmp_path / "out"
    compare(method, out=out, slurm=[], wait=False, **options)
    until((tmp_path / "paused").exists)
    urgent = ["--partition=high", "--cpus-per-task=2", f"--output={tmp_path}/urgent", "--wrap=true"]
    subprocess.run(["sbatch", *urgent], check=True)
    (resumed,) = compare(method, out=out, slurm=[], **options).values()
    assert any("Resuming after" in log.read_text() for log in out.glob("slurm/*_log.out"))
    (whole,) = compare(method, out=tmp_path / "local", **options).values()
    assert resumed.accuracy_matrix == whole.accuracy_matrix


def test_a_cancelled_job_is_submitted_again(options, tmp_path):
    options |= {"out": tmp_path, "slurm": ["hold"]}
    compare("l2p", wait=False, **options)
    subprocess.run(["scancel", "--me"], check=True)
    assert len(compare("l2p", **options | {"slurm": []})) == 1
