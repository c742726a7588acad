"""Files of options, repeating a stored run, and resuming from the folder alone."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from stored_cases import RUNS, STORED, write_backbones, write_images
from torch.testing import assert_close

import avl_prompts
from avl_prompts.cli import main, parse
from avl_prompts.config.registry import METHODS
from avl_prompts.experiments import recording
from avl_prompts.experiments.launch import prepare
from avl_prompts.storage.checkpoint import read_checkpoint

FILE = """
data = "digits"
out = "läufe"
seeds = [0, 1]
epochs = 2
final-only = true
baseline.mem_size = 40

[[methods]]
name = "l2p"
lr = 0.01
projection = true
prompts = { top_k = 1 }

[[methods]]
name = "replay"
"""
MINE = """
from pathlib import Path
from avl_prompts import DualPrompt

Path("imported").touch()

class Mine(DualPrompt):
    def __init__(self, *, decay: float = 0.0, **options):
        options.setdefault("lr", 0.03)
        super().__init__(expert_length=2, **options)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def small(backbone_name):
    return (
        "--data digits --first-classes 4 --tasks 2 --train-per-class 4 --test-per-class 2 "
        f"--device cpu --backbone {backbone_name}"
    )


def parsed(command, text=FILE):
    Path("a.toml").write_text(text, encoding="utf-8")
    return parse(shlex.split(command))


def command(words):
    main(shlex.split(words))


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def assert_same_weights(*folders):
    assert_close(*(read_checkpoint(folder)["weights"] for folder in folders), rtol=0, atol=0)


def test_a_file_is_its_command_however_it_was_saved():
    typed = parsed(
        "compare 'l2p --lr 0.01 --projection.enabled True --prompts.top-k 1' replay --seeds 0 1 "
        "--data digits --out läufe --epochs 2 --final-only --baseline.mem-size 40"
    )
    assert parsed("compare --config a.toml") == typed
    Path("b.toml").write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert parse(["compare", "--config", "b.toml"]) == typed
    assert repr(parse(["compare", "--config", "b.toml"])[0].run.epochs) == "2.0"


def test_flags_override_a_file_and_its_methods_even_with_a_default():
    runs = parsed("compare --config a.toml --lr 0.5 --no-final-only --epochs None --seeds 7")
    found = [(r.options["lr"], r.run.final_only, r.run.epochs, r.run.seed) for r in runs]
    assert found == [(0.5, False, None, 7)] * 2
    assert "lr_0.5" in str(runs[0].run.out)
    one = parsed("run l2p --config a.toml --seed 3")
    assert (one.options["lr"], one.run.seed, one.run.out) == (0.01, 3, Path("läufe"))
    assert one.plugins == {"projection": {}}
    best = parsed(
        "run --config a.toml --out o",
        'method="best"\ndata="digits"\nseed=4\nprompts.drift_limit="None"',
    )
    assert (best.run.seed, best.options["drift_limit"]) == (4, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", r"a\.toml: Unknown key 'epoch'\. Did you mean epochs\?"),
        ("lr =", "rl = 1\nlr =", "Unknown key 'rl'"),
        ("top_k", "topk", r"Did you mean --prompts\.top-k\?"),
        ("epochs = 2", 'epochs = "2"', "epochs must be a number"),
        ("final-only = true", 'final-only = "no"', "final_only must be True or False"),
        ("top_k = 1", "top_k = true", r"prompts\.top_k must be a whole number, got True"),
        ("[0, 1]", "2", "seeds must be a list"),
        ('name = "replay"', 'nam = "replay"', "a table with name"),
        ("epochs = 2", "epochs = ", r"a\.toml: .*line 5"),
        ('data = "digits"', "", "--data is required"),
    ],
)
def test_a_mistake_in_a_file_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        parsed("compare --config a.toml", FILE.replace(old, new))


def test_run_does_not_choose_among_a_files_methods_or_seeds():
    with pytest.raises(ValueError, match="the file has several"):
        parsed("run --config a.toml")
    with pytest.raises(ValueError, match="are for compare"):
        parsed("run l2p --config a.toml")


@pytest.mark.parametrize(
    "run",
    [
        *(name for name in METHODS if not name.endswith("-pgp")),
        "clip-pgp --clip.preset paper --scenario task",
        "best --statistics.enabled False --prompts.drift-limit off --class-order numpy",
        "dualprompt --prompts.key-images 2 --validation",
        "contrastive --scenario task-free --batch-size 1 --consolidate-every 3",
        "joint --scenario online",
    ],
)
def test_a_record_gives_back_every_setting(run, small, backbone_for):
    size = "--statistics.size 8" if run in ("best", "ranpac") else ""
    words = f"run {run} {small} --backbone {backbone_for(run)} {size} --out a"
    first = prepare(parse(words.split())).settings
    Path("run.json").write_text(json.dumps(first, default=str))
    again = prepare(parse(["run", "--config", "run.json", "--out", "a"])).settings
    assert again == first | {"consolidate_every": None}


def test_a_stored_run_is_repeated_exactly_and_differences_are_said(small, capsys):
    command(f"run l2p-pgp {small} --epochs 1 --prompts.top-k 2 --seed 3 --out first")
    avl_prompts.run(config="first/results.json", out="again")
    assert_same_weights("first", "again")
    assert "has the settings and the images of the stored one" in capsys.readouterr().out
    command("compare --config first/run.json --prompts.top-k 1 --out other")
    assert "stored one: prompts.top_k was 2 and is now 1." in capsys.readouterr().out
    assert Path("other/l2p-pgp/seed3/results.json").exists()
    for words, message in [
        ("--config first/run.json", "--out is required"),
        ("best --config first/run.json --out x", "is for l2p-pgp"),
        ("--config first/run.json --preset small --out x", "no option unset"),
        ("--config first/checkpoint/checkpoint.json --out x", "not a run.json"),
        ("--resume --out other", "Use avl-prompts compare --resume"),
        ("--resume --out x", "has no run.json"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(f"run {words}")
    assert not Path("x").exists()


@pytest.mark.parametrize("run", RUNS)
def test_a_run_of_the_first_release_is_repeated_and_resumed(run, tmp_path, capsys):
    write_backbones(tmp_path)
    write_images(tmp_path)
    stored = STORED / "format-1-runs" / run
    shutil.copytree(stored / "stopped", "resumed")
    main(["run", "--config", str(stored / "finished/run.json"), "--out", "repeated"])
    main(["run", "--resume", "--out", "resumed"])
    printed = capsys.readouterr().out
    corrected = run == "clip-paper"  # Its image prompt started in another range.
    assert ("release was '0.1.0'" if corrected else "has the settings and the images") in printed
    assert "Resuming after" in printed
    released = results(stored / "finished")
    for now in map(results, ["resumed"] if corrected else ["repeated", "resumed"]):
        assert now["feature_drift"] == pytest.approx(released["feature_drift"], rel=1e-3, abs=1e-5)
        if run != "task-free":  # There the release's head favoured the classes with more images.
            assert now["accuracy_matrix"] == released["accuracy_matrix"]


def test_a_comparison_resumes_from_its_folder_and_imports_only_what_is_named(
    small, monkeypatch, capsys
):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("mine.py").write_text(MINE)
    whole = f"compare 'single --prompts.lengths 2' mine.py:Mine {small} --epochs 1"
    command(f"{whole} --prompts.decay 1 --out whole")
    with monkeypatch.context() as patch:
        patch.setattr(recording, "collect_features", interrupt)
        with pytest.raises(SystemExit, match="130"):
            command(f"{whole} --prompts.decay 1 --out cut")
    with pytest.raises(SystemExit, match="2 of 2 runs failed"):  # It does not replace the plan.
        command(f"{whole} --tasks 9 --out cut")

    Path("mine.py").write_text(MINE + "# Another module, which nothing has imported.\n")
    Path("imported").unlink()
    forged = Path("whole/Mine/seed0/run.json").read_text().replace('"Mine"', '"mine.py:Mine"')
    Path("forged.json").write_text(forged)
    for words in (
        "compare --resume --out cut",
        "run --resume --out whole/Mine/seed0",
        "run --config forged.json --out x",
    ):
        with pytest.raises(SystemExit, match="Name the method in the command"):
            command(words)
    assert not Path("imported").exists()

    command("compare mine.py:Mine --resume --out cut")
    assert "Resuming after" in capsys.readouterr().out
    for folder in ("single_prompts.lengths_2/seed0", "Mine/seed0"):
        assert_same_weights(f"whole/{folder}", f"cut/{folder}")
    command("run mine.py:Mine --config cut/Mine/seed0/run.json --out again")
    assert_same_weights("again", "whole/Mine/seed0")
    assert results("again")["settings"]["prompts"]["decay"] == 1


def test_a_users_comparison_json_is_left_alone(small):
    Path("comparison.json").write_text("{}")
    with pytest.raises(SystemExit, match="was not written by avl-prompts"):
        command(f"compare naive {small} --out .")
    assert Path("comparison.json").read_text() == "{}"
