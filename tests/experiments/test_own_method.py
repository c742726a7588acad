"""A researcher's own method, through every command."""

import csv
import hashlib
import json
import signal
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
from helpers import colour_benchmark, make
from PIL import Image
from processes import command_until, run_processes, run_ranks
from torch.testing import assert_close

import avl_prompts
from avl_prompts import L2P, DualPrompt, GradientProjectionPlugin, PromptContrastPlugin, load_model
from avl_prompts.api import show_run
from avl_prompts.cli import main, parse
from avl_prompts.config.registry import find_method
from avl_prompts.storage.checkpoint import read_checkpoint

SOURCE = (Path(__file__).parents[2] / "strategies/own_method.py").read_text()
SUBCLASS = """
from avl_prompts import DualPrompt, baselines

class Decayed(DualPrompt):
    def __init__(self, *, decay: float = 0.0, label=None, **options):
        options.setdefault("lr", 0.03)
        super().__init__(expert_length=2, **options)
        self.decay = decay

    def criterion(self):
        return super().criterion() + self.decay * self.model.general.k[0].square().sum()

class SmallReplay(baselines.Replay):
    pass
"""


@pytest.fixture
def small(backbone_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my file.py").write_text(SOURCE)
    options = "--data digits --tasks 2 --train-per-class 4 --test-per-class 2 --epochs 1"
    return [*options.split(), "--batch-size", "4", "--backbone", backbone_name, "--device", "cpu"]


MINE = "my file.py:MyMethod"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def weights(folder):
    return read_checkpoint(folder)["weights"]


def rows(folder):
    main(["report", folder, "--overwrite"])
    with Path(folder, "report/report.csv").open() as file:
        return {row["method"]: int(row["seeds"]) for row in csv.DictReader(file)}


def test_compare_report_and_predict(small, capsys):
    assert SOURCE.count("\n") < 55
    assert "avl_prompts." not in SOURCE
    with_plugins = f"{MINE} --prompts.rank 2 --projection.enabled True --statistics.size 16"
    main(
        [
            "compare",
            MINE,
            with_plugins,
            "dualprompt",
            *small,
            "--prompts.length",
            "3",
            "--out",
            "out",
        ]
    )
    settings = results("out/MyMethod/seed0")["settings"]
    shared = {"optimizer": "adam", "momentum": 0.9, "weight_decay": None, "schedule": "constant"}
    shared |= {"milestones": [0.9], "drift_limit": None, "later_lr_scale": 1}
    assert settings["prompts"] == shared | {"length": 3, "rank": 4, "penalty": 0.01}
    assert (settings["method"], settings["lr"]) == ("MyMethod", 0.005)
    # Two prefixes of keys and values, two factors at two sites of three layers, and the head.
    count = 2 * 2 * 3 * 32 + 3 * 2 * 2 * 4 * 32 + 10 * 33
    assert results("out/MyMethod/seed0")["trainable_parameters"] == count
    Path("my file.py").rename("away.py")  # A report needs no method.
    assert list(rows("out")) == [
        "dualprompt",
        "MyMethod (prompts.length=3, prompts.rank=4)",
        "MyMethod (prompts.length=3, prompts.rank=2, statistics.size=16, projection.enabled=True)",
    ]

    (run,) = Path("out").glob("MyMethod_*/seed0")
    test = avl_prompts.load_images("digits", test_per_class=2).test
    Path("images").mkdir()
    for index in range(len(test)):
        image, label = test[index]
        Image.fromarray(image.permute(1, 2, 0).squeeze().numpy()).save(
            f"images/{label}-{index}.png"
        )
    with pytest.raises(SystemExit, match=r"'MyModel' is not a model .* --method"):
        main(["predict", str(run), "images"])
    with pytest.raises(SystemExit, match="not l2p's model"):
        main(["predict", str(run), "images", "--method", "l2p"])
    capsys.readouterr()
    main(["predict", str(run), "images", "--method", "away.py:MyMethod"])
    answers = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    right = [Path(row["image"]).name[0] == row["class"] for row in answers]
    assert 100 * sum(right) / len(test) == pytest.approx(results(run)["average_accuracy"])


def test_it_resumes_after_a_kill_and_runs_in_two_processes(small, tmp_path):
    def command(out):
        plugins = "--projection.enabled True --contrast.enabled True --min-crop-area 1"
        plugins += " --precision fp32"  # bf16 rounds a half batch differently from a whole one.
        return ["run", f"{tmp_path}/{MINE}", *small, *plugins.split(), "--out", f"{tmp_path}/{out}"]

    main(command("whole"))
    log = tmp_path / "log"
    assert run_processes((command_until, command("run"), log, "step", 7)) == [-signal.SIGKILL]
    assert run_processes((command_until, [*command("run"), "--resume"], log)) == [0]
    assert "Resuming after 5" in log.read_text()
    assert_close(weights("run"), weights("whole"), atol=0, rtol=0)
    assert run_ranks(main, command("two")) == [0, 0]
    assert_close(weights("two"), weights("whole"), atol=2e-3, rtol=0)


def test_help_shows_its_options_and_no_other_methods(small, capsys):
    with pytest.raises(SystemExit):
        main(["compare", MINE, "ewc --lr 1", "--out", "l2p", "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "--prompts.rank INT The rank of the changes" in text
    assert "(default: 4 for MyMethod)" in text
    assert "--baseline.ewc-lambda" in text
    assert "--prompts.top-k" not in text


def test_a_new_keyword_leaves_older_checkpoints_runs_and_rows_as_they_were(small, capsys):
    main(["compare", MINE, *small, "--out", "out"])
    before = results("out/MyMethod/seed0")
    grown = SOURCE.replace("    lr: float", "    scale: float = 1.0\n    lr: float")
    grown = grown.replace("self.options.penalty *", "self.options.scale * self.options.penalty *")
    Path("my file.py").write_text(grown)
    capsys.readouterr()
    main(["compare", MINE, *small, "--out", "out", "--seeds", "0", "1"])
    assert "has changed since this run began" in capsys.readouterr().out
    assert results("out/MyMethod/seed0") == before
    assert results("out/MyMethod/seed1")["settings"]["prompts"]["scale"] == 1
    assert rows("out") == {"MyMethod": 2}
    assert "several versions of its file" in Path("out/report/report.md").read_text()
    assert load_model("out/MyMethod/seed0", method=MINE).model.options.scale == 1

    Path("out/MyMethod/seed0/results.json").unlink()
    again = ["run", MINE, *small, "--out", "out/MyMethod/seed0", "--resume"]
    with pytest.raises(SystemExit, match=r"prompts\.scale was 1\.0 and is now 2\.0"):
        main([*again, "--prompts.scale", "2"])
    main(again)
    assert "Resuming after" in capsys.readouterr().out
    assert results("out/MyMethod/seed0")["accuracy_matrix"] == before["accuracy_matrix"]

    # An option whose default is not what the earlier code did says so.
    Path("my file.py").write_text(
        grown.replace(
            "    lr: float", "    fast: bool = option(True, absent=False)\n    lr: float"
        ).replace("import dataclass", "import dataclass\nfrom avl_prompts import option")
    )
    main(["run", MINE, *small, "--out", "out/new", "--seed", "2"])
    assert rows("out") == {"MyMethod (prompts.fast=False)": 2, "MyMethod (prompts.fast=True)": 1}
    assert load_model("out/MyMethod/seed1", method=MINE).model.options.fast is False


def test_overwrite_runs_a_finished_method_again_only_if_its_file_has_changed(small):
    command = ["compare", MINE, *small, "--out", "out", "--overwrite"]
    main(command)
    first = results("out/MyMethod/seed0")
    main(command)
    assert results("out/MyMethod/seed0") == first
    Path("my file.py").write_text(SOURCE.replace("range(2,", "range(3,"))
    main(command)
    assert results("out/MyMethod/seed0")["trainable_parameters"] < first["trainable_parameters"]


def test_a_plain_subclass_in_a_module(small):
    Path("decayed_method.py").write_text(SUBCLASS)
    invalidate_caches()
    entries = ["Decayed", "Decayed --prompts.decay 1", "SmallReplay --baseline.mem-size 9"]
    main(["compare", *(f"decayed_method:{entry}" for entry in entries), *small, "--out", "out"])
    plain, decayed = "out/Decayed/seed0", "out/Decayed_prompts.decay_1/seed0"
    settings = results(decayed)["settings"]
    assert (settings["lr"], settings["prompts"]["expert_length"]) == (0.03, 2)
    assert weights(decayed)["general.k.0"].norm() < 0.9 * weights(plain)["general.k.0"].norm()
    assert list(rows("out")) == [
        "Decayed (prompts.expert_length=2, prompts.decay=0.0)",
        "Decayed (prompts.expert_length=2, prompts.decay=1.0)",
        "SmallReplay (baseline.mem_size=9)",
    ]
    assert load_model(decayed).model.experts_used == 2  # Its model is ours.
    method = find_method("decayed_method:Decayed").strategy
    make(method, decay=0.5, label=object()).save("saved")
    with pytest.raises(ValueError, match=r"decay was 0\.5 and is now 0\.0"):
        make(method).load("saved")


def test_an_installed_method_is_named_and_found_by_a_checkpoint(small):
    site = Path("site").absolute()
    (site / "lab-1.0.dist-info").mkdir(parents=True)
    (site / "lab-1.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n"
    )
    points = "[avl_prompts.methods]\nlab-prompt = lab_methods:MyMethod\n"
    (site / "lab-1.0.dist-info/entry_points.txt").write_text(points)
    (site / "lab_methods.py").write_text(SOURCE)
    sys.path.append(str(site))
    main(["run", *small, "--prompts.rank", "2", "lab-prompt", "--out", "out"])
    assert rows("out") == {"lab-prompt (prompts.rank=2)": 1}
    assert load_model("out").model.options.rank == 2

    # Importable is not enough: without its entry point, the checkpoint does not have it imported.
    (site / "lab-1.0.dist-info/entry_points.txt").unlink()
    del sys.modules["lab_methods"]
    with pytest.raises(ValueError, match="Name its strategy"):
        load_model("out")
    assert "lab_methods" not in sys.modules


def test_python_runs_what_the_command_line_runs(small, backbone_name):
    method = find_method(MINE).strategy
    shared = {"data": "digits", "tasks": 2, "train_per_class": 4, "test_per_class": 2, "epochs": 1}
    shared |= {"batch_size": 4, "backbone": backbone_name, "device": "cpu"}
    one = avl_prompts.run(method, out="one", prompts={"rank": 2}, contrast=True, **shared)
    entries = [(method, {"prompts": {"rank": 2}, "contrast": True}), L2P, "naive --lr 0.001"]
    several = avl_prompts.compare(entries, out="several", **shared)
    main(["run", MINE, *small, "--prompts.rank", "2", "--contrast.enabled", "True", "--out", "cli"])
    assert [run.settings["method"] for run in several.values()] == ["MyMethod", "l2p", "naive"]
    assert one.accuracy_matrix == results("cli")["accuracy_matrix"]
    for folder in ("one", next(iter(several))):
        assert_close(weights(folder), weights("cli"), atol=0, rtol=0)
    with pytest.raises(ValueError, match=r"Did you mean --prompts\.rank"):
        avl_prompts.run(method, out="bad", prompts={"rnak": 2}, **shared)
    with pytest.raises(ValueError, match="Did you mean --epochs"):
        avl_prompts.compare([method], out="bad", epoch=2, **shared)


@pytest.mark.parametrize(
    ("old", "new", "method", "message"),
    [
        ("", "", "my file.py:MyMetod", "Did you mean MyMethod"),
        ("", "", "my file.py:MyModel", "MyModel is not a method"),
        ("", "", "none.py:MyMethod", "none.py does not exist"),
        ("", "", "no_such_module:MyMethod", "no module no_such_module"),
        ("@dataclass(frozen=True, kw_only=True)", "", MINE, "needs the decorator"),
        ("lr: float =", "lr =", MINE, "MyOptions.lr needs a type"),
        ("rank: int = 4", "rank: int", MINE, "rank of MyOptions needs a default"),
        ("    Model = MyModel", "", MINE, "MyMethod needs a Model"),
    ],
)
def test_a_mistake_in_a_method_is_named(small, old, new, method, message):
    Path("my file.py").write_text(SOURCE.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(["run", method, *small, "--out", "out"])
    assert not Path("out").exists()


def test_two_methods_of_one_name_share_no_folder_and_no_row(small):
    Path("other.py").write_text(SOURCE)
    with pytest.raises(SystemExit, match="would share the folder"):
        main(["compare", MINE, "other.py:MyMethod", *small, "--out", "out"])
    for seed, method in enumerate((MINE, "other.py:MyMethod")):
        main(["run", method, *small, "--out", f"out/{seed}", "--seed", str(seed)])
    assert list(rows("out")) == ["MyMethod (defined_in=my file)", "MyMethod (defined_in=other)"]


def test_a_model_that_needs_tasks_is_refused_on_a_stream(small):
    hook = "    def begin_experience(self, classes=()):\n        pass\n\n    def edits"
    Path("my file.py").write_text(SOURCE.replace("    def edits", hook))
    with pytest.raises(SystemExit, match=r"MyModel\.begin_experience needs task boundaries"):
        main(["run", MINE, *small, "--out", "out", "--scenario", "online"])


def test_plugins_are_known_by_name_whatever_their_order(tmp_path):
    stream = colour_benchmark().train_stream
    first = make(DualPrompt, plugins=[GradientProjectionPlugin(), PromptContrastPlugin()])
    first.train(stream[:2])
    first.save(tmp_path)
    first.train(stream[2])
    second = make(DualPrompt, plugins=[PromptContrastPlugin(), GradientProjectionPlugin()])
    second.load(tmp_path)
    second.train(stream[2])
    assert_close(second.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)


def test_a_run_records_the_file_as_it_was_imported(small):
    # A comparison's later runs begin hours after the import, when the file may have been edited.
    first, second = parse(["compare", MINE, *small, "--out", "out", "--seeds", "0", "1"])
    Path("my file.py").write_text(SOURCE + "# An edit that is not running.\n")
    recorded = show_run(second).settings["own_method"]["sha256"]
    assert recorded == first.method.sha256 == hashlib.sha256(SOURCE.encode()).hexdigest()
