"""Only what this library wrote is replaced or deleted, and a refusal leaves nothing behind."""

import csv
import json
from importlib import metadata
from pathlib import Path

import pytest
import torch
from helpers import make
from processes import command_until, run_processes
from stored_cases import write_images

from avl_prompts import SinglePrompt, __version__
from avl_prompts.cli import main
from avl_prompts.experiments import results
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.storage.checkpoint import read_checkpoint


@pytest.fixture
def command(backbone_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path)

    def command(run="single", out="out", data="data"):
        method, *options = run.split()
        shared = f"--data {data} --out {out} --tasks 2 --epochs 1 --device cpu".split()
        return ["run", method, "--backbone", backbone_name, *shared, *options]

    return command


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_save_leaves_a_users_checkpoint_json_and_lock(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"checkpoint\.json was not written by avl-prompts"):
        make(SinglePrompt).save(tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "checkpoint.json").unlink()
    make(SinglePrompt).save(tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"


@pytest.mark.parametrize("name", ["results.json", "run.json", "checkpoint/checkpoint.json"])
def test_overwrite_leaves_a_users_file(command, name):
    Path("out/checkpoint").mkdir(parents=True)
    Path("out", name).write_text('{"data": 1}')
    before = contents("out")
    with pytest.raises(SystemExit, match="was not written by avl-prompts"):
        main(command("single --overwrite"))
    assert contents("out") == before


def test_overwrite_leaves_a_users_events(command):
    Path("out/tensorboard").mkdir(parents=True)
    (mine := Path("out/tensorboard/events.out.tfevents.1.host.2.0")).write_text("mine")
    main(command())
    main(command("l2p --overwrite"))
    assert mine.read_text() == "mine"
    assert len(list(mine.parent.iterdir())) == 2


@pytest.mark.parametrize("place", ["out", "out/checkpoint"])
def test_a_saved_model_is_neither_lost_nor_left_in_front_of_a_new_run(command, place):
    if place == "out":
        main(command())
    make(SinglePrompt).save(place)
    with pytest.raises(SystemExit, match=r"holds a model from strategy\.save"):
        main(command("l2p --overwrite"))
    assert read_checkpoint("out")["settings"]["model"] == "SinglePromptModel"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("single --scenario online --prompts.first-task-only True", "needs task boundaries"),
        ("naive --scenario online --baseline.masked-loss True", "needs task boundaries"),
        ("best --statistics.size 1000000", "GiB, and this process may take only"),
        ("single --image-size 100000", "patches"),
    ],
)
def test_a_refusal_comes_before_any_file(command, run, message):
    with pytest.raises(SystemExit, match=message):
        main(command(run))
    assert not Path("out").exists()


@pytest.mark.parametrize("splits", ["data", "data/train"])
def test_runs_on_other_images_are_not_seeds_of_one_row(command, splits, capsys):
    for seed in (0, 1):
        main(command(f"single --seed {seed}", f"runs/{seed}", splits))
    Path("data/train/class0/0.png").write_bytes(Path("data/train/class1/0.png").read_bytes())
    main(command("single --seed 2", "runs/2", splits))
    Path("runs/results.json").write_text('{"f1": 0.5}')
    tables = group_runs(find_runs([Path("runs")])[0])
    assert [len(variant.runs) for table in tables for variant in table.variants] == [2, 1]
    assert tables[0].caption != tables[1].caption
    main(["report", "runs"])
    assert "Skipped runs/results.json" in capsys.readouterr().out


@pytest.mark.parametrize("scenario", ["online", "task-free"])
def test_predict_prints_paths_that_exist_and_the_classes_names(command, scenario, capsys):
    names = ["1", "10", "2", "20", "می\u200cشود", "猫"]
    for split in ("train", "test"):
        for label, name in enumerate(names):
            Path(f"data/{split}/class{label}").rename(f"data/{split}/{name}")
    main(command(f"best --statistics.size 64 --scenario {scenario} --batch-size 2"))
    files = {"Screenshot at 9.41.00\u202fAM.png": "20", "-x.png": "猫", "👩\u200d🔬.png": names[4]}
    for file, name in files.items():
        Path(file).write_bytes(Path(f"data/train/{name}/0.png").read_bytes())
    capsys.readouterr()
    main(["predict", "out", *(f"./{file}" for file in files)])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert {Path(row["image"]): row["class"] for row in rows} == {
        Path(k): v for k, v in files.items()
    }
    assert not any(row["image"].startswith("-") for row in rows)


@pytest.mark.parametrize(("began", "has_bf16"), [("bf16", False), ("fp32", True)])
def test_a_run_resumes_on_hardware_of_another_precision(
    command, began, has_bf16, monkeypatch, tmp_path
):
    first = command(
        f"single --precision {began} --batch-size 8", tmp_path / "out", tmp_path / "data"
    )
    assert run_processes((command_until, first, tmp_path / "log", "step", 5)) == [-9]
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    for _ in range(2):
        main(command("single --batch-size 8 --resume"))
    settings = json.loads(Path("out/results.json").read_text())["settings"]
    assert settings["precision"] == began
    assert settings.get("resumed_in") == (None if has_bf16 else "fp32")


def test_the_version_needs_no_installation(monkeypatch):
    def version(name):
        if name == "avl-prompts":
            raise metadata.PackageNotFoundError(name)
        return metadata.version(name)

    monkeypatch.setattr(results, "version", version)
    assert results._versions()["avl-prompts"] == __version__
