import json
import random
import shlex
import signal

import pytest
import torch
from helpers import PROMPT_NAMES
from processes import command_until, run_processes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from avl_prompts.cli import main
from avl_prompts.experiments.display import Board
from avl_prompts.experiments.folder import OutputFolder
from avl_prompts.storage.checkpoint import read_checkpoint
from avl_prompts.storage.files import sole_writer

STREAM = "--scenario task-free --epochs 4 --save-every 5 --consolidate-every 4"
BEST = "best --statistics.size 32 --prompts.min-first-task 0"
UNTRAINED = ("zero-shot", "simplecil")
PROJECTED = ("l2p-pgp", "clip-pgp", "single-pgp")  # Later entries project these models too.
RUNS = [
    *(name for name in PROMPT_NAMES if name not in ("best", "ranpac", *UNTRAINED, *PROJECTED)),
    "ranpac --statistics.size 32",
    f"{BEST} --prompts.drift-limit 0.001 --prompts.schedule cosine",
    f"{BEST} --projection.threshold 0.6 --contrast.weight 1 {STREAM}",
    "l2p-pgp --scenario online --consolidate-every 3",
    "clip-pgp --scenario task --clip.context-per task",
]


@pytest.fixture
def command(backbone_for, tmp_path):
    def command(run, out="run"):
        small = "--data digits --tasks 3 --train-per-class 4 --test-per-class 4 --device cpu"
        method, *options = run.split()
        training = [] if method in UNTRAINED else ["--epochs", "1", "--batch-size", "4"]
        places = ["--backbone", backbone_for(method), "--out", str(tmp_path / out)]
        return ["run", method, *small.split(), *training, *places, *options]

    return command


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    curves = {t: [(p.step, p.value) for p in events.Scalars(t)] for t in events.Tags()["scalars"]}
    figures = [results[key] for key in ("accuracy_matrix", "forgetting", "feature_drift")]
    return figures, curves


def assert_same_run(first, second):
    assert outcome(first) == outcome(second)
    if (first / "checkpoint").exists():
        assert_close(*(read_checkpoint(f)["weights"] for f in (first, second)), rtol=0, atol=0)


@pytest.mark.parametrize("run", [*RUNS, *UNTRAINED])
def test_a_run_that_is_killed_again_and_again_ends_the_same(command, run, tmp_path):
    """The kills alternate between a training step and any file operation of a save."""
    log, rng = tmp_path / "log", random.Random(run)
    assert run_processes((command_until, command(run, "whole"), log)) == [0]
    resuming = [*command(run), "--resume"]
    steps = rng.randint(11, 25) if "task-free" in run else 5
    kills = [("step", steps)] * (run not in UNTRAINED and "ranpac" not in run) + [
        ("save", rng.randint(5, 16))
    ]
    for moment, count in kills:
        assert run_processes((command_until, resuming, log, moment, count)) == [-signal.SIGKILL]
    assert run_processes((command_until, resuming, log)) == [0]
    assert "Resuming after" in log.read_text() or run in UNTRAINED or "ranpac" in run
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    assert len(list((tmp_path / "run/checkpoint").glob("*tensors*"))) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_the_command_that_resumes(command, how, tmp_path):
    arguments, log = command("single", "my run"), tmp_path / "log"
    assert run_processes((command_until, arguments, log, "step", 6, how)) == [128 + how]
    assert "Traceback" not in log.read_text()
    program, *printed = shlex.split(log.read_text().splitlines()[-1])
    assert (program, printed) == ("avl-prompts", [*arguments, "--resume"])
    with pytest.raises(SystemExit, match="pass --resume to finish it"):
        main(arguments)
    with pytest.raises(SystemExit, match=r"other settings: seed was 0 and is now 1"):
        main([*printed, "--seed", "1"])
    main(printed)
    assert (tmp_path / "my run/results.json").exists()


def test_a_comparison_resumes_its_baselines_too(command, tmp_path):
    def comparison(out):
        return ["compare", "replay", *command("single", out)[1:], "--resume"]

    log = tmp_path / "log"
    assert run_processes((command_until, comparison("whole"), log)) == [0]
    for count in (6, 12):
        assert run_processes((command_until, comparison("run"), log, "step", count)) == [-9]
    assert "Resuming after" in log.read_text()
    assert "starts again" not in log.read_text()
    log.write_text("")
    assert run_processes((command_until, comparison("run"), log)) == [0]
    assert "Resuming after" in log.read_text()
    for method in ("replay", "single"):
        assert_same_run(*(tmp_path / out / method / "seed0" for out in ("whole", "run")))


def test_a_resumed_runs_events_sort_after_those_of_the_same_second(tmp_path, monkeypatch):
    files, clock = OutputFolder(tmp_path).main, [1700000000.2]
    monkeypatch.setattr("time.time", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.insert(0, clock[0] + seconds))
    files.tensorboard.mkdir()
    (
        earlier := files.tensorboard / "events.out.tfevents.1700000000.~last-host.9.0.avl-prompts"
    ).touch()
    files.rewind_events(files.event_sizes())
    Board(files.tensorboard).writer.close()
    assert files.events()[:-1] == [earlier]


def test_a_killed_replacement_keeps_the_old_run_and_can_be_finished(command, tmp_path):
    main(command("l2p"))
    (tmp_path / "run/notes.txt").write_text("mine")
    old, replacing = outcome(tmp_path / "run"), [*command("single"), "--overwrite"]
    assert run_processes((command_until, replacing, tmp_path / "log", "step", 6)) == [-9]
    assert outcome(tmp_path / "run") == old
    assert read_checkpoint(tmp_path / "run")["settings"]["model"] == "L2PModel"
    main([*replacing, "--resume"])
    main(command("single", "whole"))
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    assert (tmp_path / "run/notes.txt").read_text() == "mine"
    assert not (tmp_path / "run/.replacement").exists()


@pytest.mark.parametrize("moves", range(5))
def test_a_replacement_that_is_cut_short_while_moving_in_is_completed(tmp_path, moves, monkeypatch):
    folder, names = OutputFolder(tmp_path), ["run.json", "checkpoint/checkpoint.json"]
    names += ["tensorboard/events.out.tfevents.{}.avl-prompts", "results.json"]
    for run, text in ((folder.main, "old"), (folder.replacement, "new")):
        for name in names:
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (run.path / name.format(text)).write_text(text)
    replace, left = type(tmp_path).replace, iter(range(moves))
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", lambda *paths: (next(left), replace(*paths)))
        try:
            folder.finish()
        except StopIteration:
            assert not folder.main.results.exists()
    folder.finish()
    assert [path.read_text() for path in folder.main.files()] == ["new"] * 4


def test_two_runs_cannot_write_one_folder(command, tmp_path):
    with (
        sole_writer(tmp_path / "run"),
        pytest.raises(SystemExit, match="Another command is writing"),
    ):
        main(command("single"))
    assert not (tmp_path / "run/run.json").exists()


def test_loader_workers_change_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr("avl_prompts.data.loader._WORTH_WORKERS", 0)
    main(command("dualprompt-pgp", "none"))
    main(command("dualprompt-pgp --workers 2", "two"))
    assert_same_run(tmp_path / "none", tmp_path / "two")
    assert torch.equal(*(read_checkpoint(tmp_path / f)["random"]["cpu"] for f in ("none", "two")))
