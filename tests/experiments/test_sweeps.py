"""Grids, validation images, and the winners' commands."""

import json
import shlex
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from stored_cases import write_images

import avl_prompts
from avl_prompts.api import RunsFailed
from avl_prompts.cli import main, parse
from avl_prompts.data.images import ImageData, Images
from avl_prompts.experiments.launch import prepare
from avl_prompts.experiments.winners import winners_of


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(words):
    return parse(shlex.split(f"compare {words} --data digits --out out"))


def scored(runs, accuracy):
    return {run.run.out: SimpleNamespace(final_accuracy=accuracy(run)) for run in runs}


def test_each_method_gets_the_part_of_the_grid_that_it_takes():
    runs = plan(
        "l2p 'ewc --grid.lr 1e-5 1e-4' 'naive --lr 1' simplecil --grid.lr 0.1 0.10 0.2 "
        "--grid.prompts.top-k 1 2"
    )
    assert [run.run.out.parent.name for run in runs] == [
        *(f"l2p_lr_{lr}_prompts.top-k_{k}" for lr in (0.1, 0.2) for k in (1, 2)),
        *("ewc_lr_1e-05", "ewc_lr_0.0001", "naive_lr_1", "simplecil"),
    ]
    assert [run.options.get("lr") for run in runs] == [0.1, 0.1, 0.2, 0.2, 1e-5, 1e-4, 1, None]
    assert all(run.run.validation for run in runs)
    assert runs[1].label == "l2p --lr 0.1 --prompts.top-k 2, seed 0"


def test_a_plugin_that_is_off_is_not_tuned():
    grid = "--grid.projection.enabled False True --grid.projection.threshold 0.6 0.7"
    for words in (f"l2p {grid}", f"'l2p {grid}'"):
        found = [run.plugins for run in plan(words)]
        assert found == [{}, {"projection": {"threshold": 0.6}}, {"projection": {"threshold": 0.7}}]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("l2p --grid.epoch 1 2", "Did you mean --epochs"),
        ("'ewc --grid.prompts.top-k 1'", "ewc does not take"),
        ("l2p --grid.projection.threshold 0.5", "No other method"),
        ("l2p --grid.lr", "one or more values"),
        ("l2p --grid.lr 0.1 -1", "lr must be"),
        ("l2p --lr 1 --grid.lr 2", "not both"),
        ("l2p --grid.seed 0 1", "mean over seeds"),
        ("l2p --grid.workers 0 1", "no setting to tune"),
        ("'l2p --no-validation' --grid.lr 1", "always run on validation"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(words, message):
    with pytest.raises(ValueError, match=message):
        plan(words)


def test_the_winner_has_the_best_mean_of_those_that_finished_on_each_stream():
    runs = plan("l2p --grid.lr 1 2 3 --grid.tasks 2 5 --seeds 0 1")
    table = {1: (90, 10), 2: (60, 50), 3: (99, 99)}
    finished = scored(runs, lambda run: table[run.options.get("lr")][run.run.seed] - run.run.tasks)
    del finished[last := Path("out/l2p_lr_3_tasks_2/seed1")]
    assert winners_of(runs, finished) == []
    assert winners_of(runs, finished | {last: "BlockingIOError: Another command is writing"}) == []
    finished[last] = "FloatingPointError: Stopped on a non-finite loss"
    found = [(w.chosen, w.final_accuracy, w.rivals) for w in winners_of(runs, finished)]
    assert found == [({"lr": 2, "tasks": 2}, 53, 1), ({"lr": 3, "tasks": 5}, 94, 2)]


@pytest.mark.parametrize(
    "words",
    [
        """clip --grid.clip.context "it's a \\$(x) [b]  photo, of" 4 --final-only""",
        "clip --grid.clip.context=--odd --flip False",
        "single --grid.prompts.layers '0 1' '' --prompts.lengths 3 --class-order-seeds 4 5",
        "'best --prompts.drift-limit None' --grid.statistics.size 8 --grid.final-only False",
        "'l2p --grid.contrast.weight 1' --projection.enabled True --preset small --seeds 3 4",
    ],
)
def test_a_winners_command_differs_only_in_its_images_and_its_folder(words):
    runs = plan(words)
    (winner,) = winners_of(runs, scored(runs, lambda _: 50))
    tuned = [run for run in runs if run.run.out.parent == runs[0].run.out.parent]
    tested = parse(shlex.split(winner.command)[1:])
    assert {run.run.out.parents[1] for run in tested} == {Path("out-test")}
    assert [run.with_flags(out=Path()) for run in tested] == [
        run.with_flags(out=Path(), validation=False) for run in tuned
    ]


def test_a_sweep_reads_no_test_image_and_its_command_tests_the_winner(
    backbone_name, tmp_path, capsys
):
    write_images(tmp_path)
    tests = {path: path.read_bytes() for path in Path("data/test").rglob("*.png")}
    for path in tests:
        path.write_bytes(b"not an image")
    small = {"data": "data", "backbone": backbone_name, "tasks": 2, "epochs": 1, "batch_size": 6}
    with pytest.raises(RunsFailed, match="2 of 6") as failure:
        avl_prompts.compare(
            "single", grid={"lr": [1e-6, 0.03, 1e37]}, seeds=[0, 1], out="my runs", **small
        )
    printed, (winner,) = capsys.readouterr().out, failure.value.finished.winners
    assert "Run 5 of 6: single --lr 0.03, seed 1" in printed
    assert "6 classes, 48 training images. The test images are left out." in printed
    assert "36 images are trained on, and 12 held out" in printed
    means = {
        lr: fmean(
            json.loads(path.read_text())["final_accuracy"]
            for path in Path(f"my runs/single_lr_{lr}").glob("*/results.json")
        )
        for lr in (1e-6, 0.03)
    }
    assert means[0.03] > means[1e-6]
    assert (winner.chosen, winner.final_accuracy) == ({"lr": 0.03}, pytest.approx(means[0.03]))

    for path, content in tests.items():
        path.write_bytes(content)
    main(shlex.split(printed.split("To test it:\n")[1].splitlines()[0])[1:])
    tested = json.loads(Path("my runs-test/single_lr_0.03/seed0/results.json").read_text())
    assert (tested["task_test_images"], tested["settings"]["validation"]) == ([12, 12], False)
    again = avl_prompts.run(winner.method, out="again", **winner.options)
    assert again.feature_drift == tested["feature_drift"]


def images(sizes):
    groups = [group for group, size in sizes.items() for _ in range(size)]
    labels, domains = map(list, zip(*groups, strict=True))
    train = Images(list(range(len(groups))), labels, torch.tensor, domains=domains)
    return ImageData(train, Images([], [], torch.tensor), ["cat", "dog"])


def test_a_fifth_of_each_class_in_each_domain_is_held_out():
    sizes = {(0, "art"): 20, (1, "art"): 2, (0, "photo"): 8, (1, "photo"): 1}
    held = images(sizes).validation()
    assert Counter(held.test.groups()) == {(0, "art"): 4, (1, "art"): 1, (0, "photo"): 2}
    assert sorted([*held.train.items, *held.test.items]) == list(range(31))
    assert held.test.items == images(sizes).validation().test.items
    with pytest.raises(ValueError, match="'dog' of art needs a second training image"):
        images(sizes | {(1, "art"): 1}).validation()


def test_the_small_preset_validates_on_a_folder_with_fewer_images(backbone_name, tmp_path):
    write_images(tmp_path)
    words = f"run single --data data --preset small --validation --backbone {backbone_name}"
    data = prepare(parse([*words.split(), "--image-size", "16", "--out", "out"])).data
    assert (len(data.train), len(data.test)) == (36, 12)
