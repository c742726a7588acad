"""A run's record says what it was made from, and nothing else changes its result."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from stored_cases import write_backbones, write_images

import avl_prompts
from avl_prompts import PromptTemplate
from avl_prompts.cli import main, parse
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.reports.grouping import find_runs, group_runs

SMALL = "--data data --tasks 3 --device cpu --precision fp32 --backbone local-dir:vit"
SINGLE = "--epochs 1 --batch-size 4 --prompts.layers 0 1 --prompts.lengths 2"
MINE = """
from avl_prompts import SinglePrompt
from {helper} import factor

class Mine(SinglePrompt):
    def criterion(self):
        return factor() * super().criterion() * {sign}
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_backbones(tmp_path)
    write_images(tmp_path)


def command(line):
    main(shlex.split(line))


def stopped(line, monkeypatch):
    """After its first task."""
    save = PromptTemplate.save

    def stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PromptTemplate, "save", stop)
        with pytest.raises(SystemExit, match="130"):
            command(line)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def labels(*folders):
    (protocol,) = group_runs(find_runs(map(Path, folders))[0])
    return {variant.label: len(variant.runs) for variant in protocol.variants}


def replace_weights():
    weights = torch.load("vit/pytorch_model.bin")
    torch.save(weights | {"pos_embed": -weights["pos_embed"]}, "vit/pytorch_model.bin")


def replace_config():
    config = Path("vit/config.json")
    config.write_text(config.read_text().replace('"num_heads": 2', '"num_heads": 1'))


@pytest.mark.parametrize(
    ("method", "change"), [("simplecil", replace_weights), ("naive", replace_config)]
)
def test_a_run_on_another_backbone_of_the_same_name_is_neither_kept_nor_averaged(method, change):
    line = f"compare {method} {SMALL} --final-only"
    command(f"{line} --out runs")
    shutil.copytree("runs", "old")
    change()
    with pytest.raises(SystemExit, match="other settings: backbone_fingerprint was"):
        command(f"{line} --out runs")
    command(f"{line} --seeds 0 1 --overwrite --out runs")
    assert labels("runs") == {method: 2}
    assert sorted(labels("old", "runs").values()) == [1, 2]


def test_a_job_whose_weights_and_machine_have_changed_resumes_and_shares_its_row(monkeypatch):
    line = f"run single {SMALL} {SINGLE}"
    command(f"{line} --seed 1 --out runs/1")
    stopped(f"{line} --out runs/0", monkeypatch)
    Path("vit").rename("scratch")
    monkeypatch.setattr("platform.machine", lambda: "another")
    command(f"{line} --backbone local-dir:scratch --out runs/0 --resume")
    assert labels("runs") == {"single": 2}
    first, second = results("runs/0")["hardware"].split(" and ")
    assert (first, second[:7]) == (results("runs/1")["hardware"], "another")


def write_method(sign, factor=1):
    helper = f"helper_{Path.cwd().name}"
    sys.modules.pop(helper, None)
    Path(f"{helper}.py").write_text(f"def factor():\n    return {factor}\n")
    Path("mine.py").write_text(MINE.format(helper=helper, sign=sign))


def test_a_run_that_two_versions_of_a_method_made_says_so_and_is_replaced(monkeypatch, capsys):
    line = f"compare mine.py:Mine {SMALL} {SINGLE}"
    write_method(sign=-1)
    stopped(f"{line} --out runs", monkeypatch)
    write_method(sign=1)
    command(f"{line} --out runs --resume")
    assert "come from several versions" in " ".join(capsys.readouterr().out.split())
    mixed = results("runs/Mine/seed0")
    command(f"{line} --out runs --overwrite")
    command(f"{line} --out clean")
    again, clean = (results(f"{out}/Mine/seed0")["feature_drift"] for out in ("runs", "clean"))
    assert mixed["feature_drift"] != again == clean


def test_an_edit_to_a_file_that_the_method_imports_counts():
    digests = set()
    for factor in (1, 22):
        write_method(sign=1, factor=factor)
        for name in [name for name in sys.modules if name.startswith("method_")]:
            del sys.modules[name]
        digests.add(parse(["run", "mine.py:Mine", "--data", "data", "--out", "o"]).method.sha256)
    assert len(digests) == 2


def test_a_folders_test_images_follow_the_split_seed_alone():
    def images(options):
        command(f"run simplecil {SMALL} --data data/train --out run --overwrite {options}")
        return results("run")["settings"]["data_fingerprint"]

    assert images("--seed 0") == images("--seed 1") != images("--split-seed 1")


@pytest.mark.parametrize("name", ["small", "paper", "always", "authors"])
@pytest.mark.parametrize("method", ["ranpac", "clip", "dualprompt"])
def test_a_folders_name_selects_no_preset(method, name):
    Path(name).mkdir()
    named, plain = (
        parse(["run", method, "--data", data, "--out", "o"]).flags for data in (name, "data")
    )
    assert named | {"data": "data"} == plain


def test_a_path_is_a_folder_even_if_a_dataset_has_its_name():
    Path("data").rename("digits")
    run = avl_prompts.run("simplecil", data=Path("digits"), out="o", backbone="local-dir:vit")
    assert run.classes[0] == "class0"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"augment": None}, "set min_crop_area to 1"),
        ({"no_such_option": None}, "does not take --no-such-option"),
        ({"promts": {}}, "does not take --promts"),
        ({"prompts": {"nothing": None}}, "does not take --prompts.nothing"),
    ],
)
def test_no_keyword_is_ignored(keywords, message):
    with pytest.raises(ValueError, match=message):
        avl_prompts.run("best", data="data", out="o", lr=None, **keywords)
    with pytest.raises(ValueError, match=message):
        avl_prompts.compare([("best", keywords)], data="data", out="o")


def test_solving_the_head_is_booked_as_training(monkeypatch):
    solve, clock, lost = ClassStatistics.solve, time.perf_counter, []
    monkeypatch.setattr(ClassStatistics, "solve", lambda own: lost.append(1000) or solve(own))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    command(f"run simplecil {SMALL} --statistics.size 16 --out run")
    assert [results("run")[f"{part}_seconds"] // 1000 for part in ("train", "eval")] == [3, 0]


@pytest.mark.parametrize(
    ("line", "weights", "expected"),
    [
        ("coda --data cifar100", "augreg_in21k_ft_in1k", (0.08, 1, None)),
        ("coda --data imagenet-r", "augreg_in21k_ft_in1k", (0.08, 0.875, None)),
        ("inflora --data cifar100", "augreg_in21k", (0.08, 1, None)),
        ("inflora --data cub200", "augreg_in21k", (0.05, 0.875, "bicubic")),
        ("ranpac --data cifar100", "augreg_in21k", (None, 1, "bicubic")),
        ("ranpac --data imagenet-r --preset paper-dino", "dino", (None, 0.875, "bicubic")),
    ],
)
def test_the_paper_preset_reads_images_as_each_methods_authors_do(line, weights, expected):
    config = parse(["run", "--preset", "paper", *line.split(), "--out", "o"])
    assert tuple(map(config.flags.get, ("min_crop_area", "test_crop", "interpolation"))) == expected
    assert config.run.backbone == f"vit_base_patch16_224.{weights}"
    assert (config.options["pixel_mean"], config.options["pixel_std"]) == ((0,), (1,))


@pytest.mark.parametrize(
    "start",
    [
        "from avl_prompts.cli import main; main(sys.argv[1:])",
        "import avl_prompts; avl_prompts.compare('simplecil', data='data', out='猫', "
        "backbone='local-dir:vit', seeds=[0, 1])",
    ],
)
def test_a_comparison_writes_its_log_in_a_windows_code_page(start, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    arguments = f"compare simplecil {SMALL} --seeds 0 1 --out 猫".split()
    strict = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    program = [sys.executable, *strict, "-c", f"import sys; {start}", *arguments]
    done = subprocess.run(program, capture_output=True, check=True)
    assert b"Tables and plots" in done.stdout
    assert not [x for x in done.stderr.splitlines() if b"avl_prompts" in x and b"Encoding" in x]


def test_on_windows_a_backslash_stays_and_commands_have_double_quotes(monkeypatch, capsys):
    monkeypatch.setattr("avl_prompts.text._ON_WINDOWS", True)
    (run,) = parse(["compare", r"l2p --backbone local-dir:C:\vit", "--data", "data", "--out", "o"])
    assert run.run.backbone == r"local-dir:C:\vit"
    stopped(f"run single {SMALL} {SINGLE} --out 'my run'", monkeypatch)
    assert '--out "my run" --resume' in capsys.readouterr().err
