import json
import subprocess
import sys
from typing import get_args

import pytest
import timm
import torch
from helpers import PROMPT_NAMES, colour_images, tiny_vit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.transforms.functional import to_pil_image

from avl_prompts.backbones.preprocess import Preprocess
from avl_prompts.cli import main
from avl_prompts.config.plugins import Loss
from avl_prompts.plugins.contrast import LOSSES

UNTRAINED = ("zero-shot", "simplecil")
BATCH_SIZES = {
    "nsp2": 256,
    "ease": 48,
    "slca": 128,
    "sd": 128,
    "l2p": 16,
    "clip": 32,
    "coda": 128,
    "inflora": 128,
    "ranpac": 48,
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run [1]"


@pytest.fixture
def run(backbone_for, out):
    def run(method, *options):
        small = ["--data", "digits", "--train-per-class", "4", "--device", "cpu"]
        small += [] if method in UNTRAINED else ["--epochs", "1"]
        small += ["--statistics.size", "64"] if method in ("best", "ranpac") else []
        places = ["--backbone", backbone_for(method), "--out", str(out)]
        main(["run", method, *places, *small, *options])
        return json.loads((out / "results.json").read_text())

    return run


@pytest.mark.parametrize("method", PROMPT_NAMES)
def test_a_run_writes_its_results_table_and_events(run, out, method, capsys):
    results = run(method)
    matrix = results["accuracy_matrix"]
    assert [row.count(None) for row in matrix] == [4, 3, 2, 1, 0]
    drops = [max(matrix[j][i] for j in range(i, 4)) - matrix[4][i] for i in range(4)]
    assert results["average_accuracy"] == pytest.approx(sum(matrix[4]) / 5)
    assert results["forgetting"] == pytest.approx(sum(drops) / 4)
    assert results["classes"] == list("0123456789")
    assert results["task_classes"] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    assert torch.__version__.startswith(results["versions"]["torch"])
    expected = {
        "tasks": 5,
        "image_size": 16,
        "flip": None if method in UNTRAINED else False,
        "batch_size": None if method in UNTRAINED else BATCH_SIZES.get(method.split("-")[0], 24),
    }
    assert expected.items() <= results["settings"].items()

    events = EventAccumulator(str(out / "tensorboard")).Reload()
    for task, accuracy in enumerate(matrix[4]):
        avalanches = events.Scalars(f"Top1_Acc_Exp/eval_phase/test_stream/Task000/Exp{task:03}")
        assert 100 * avalanches[-1].value == pytest.approx(accuracy, abs=1e-3)
    assert len(events.Scalars("Average_Forgetting/eval_phase/test_stream")) == 4
    ranks = [tag for tag in events.Tags()["scalars"] if tag.startswith("Projection_Rank")]
    assert bool(ranks) == method.endswith(("-pgp", "nsp2"))
    printed = capsys.readouterr().out
    assert f"{results['average_accuracy']:.2f}" in printed
    assert str(out) in printed


@pytest.mark.parametrize("method", ["l2p-pgp", "contrastive"])
@pytest.mark.parametrize("scenario", ["online", "task-free"])
def test_a_run_without_boundaries(run, out, method, scenario):
    options = ["--train-per-class", "20", "--batch-size", "4", "--consolidate-every", "10"]
    results = run(method, "--scenario", scenario, *options)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    accuracy = events.Scalars("Average_Accuracy/eval_phase/test_stream")
    assert [point.step for point in accuracy] == [10, 20, 30, 40, 50]
    assert 100 * accuracy[-1].value == pytest.approx(results["average_accuracy"])
    tag = "Loss_Contrast" if method == "contrastive" else "Projection_Rank/pool.keys"
    assert [point.step for point in events.Scalars(tag)][-4:] == [20, 30, 40, 50]
    has_forgetting = "Average_Forgetting/eval_phase/test_stream" in events.Tags()["scalars"]
    assert has_forgetting == (results["forgetting"] is not None) == (scenario == "online")
    missing = [row.count(None) for row in results["accuracy_matrix"]]
    assert missing == ([4, 3, 2, 1, 0] if scenario == "online" else [0] * 5)
    if method == "contrastive":
        assert results["settings"]["contrast"]["weight"] == (0.5 if scenario == "online" else 1)


@pytest.mark.parametrize("scenario", ["online", "task-free"])
def test_dualprompt_says_that_it_needs_boundaries(run, out, scenario, capsys):
    with pytest.raises(SystemExit) as stop:
        run("dualprompt", "--scenario", scenario)
    assert "DualPrompt needs task boundaries" in f"{stop.value.code} {capsys.readouterr().err}"
    assert not out.exists()


def test_clip_settings_override_the_preset(run):
    options = ["--tasks", "2", "--overwrite", "--scenario", "task"]
    default = run("clip-pgp", *options, "--image-size", "32")["settings"]
    assert (default["projection"]["threshold"], default["optimizer"]) == (0.9, "SGD")
    assert (default["clip"]["context"], default["image_size"]) == ("a photo of a", 32)
    paper = run("clip", *options, "--clip.preset", "paper", "--clip.context", "3")["settings"]
    expected = {"context": 3, "image_prompt_start": "uniform", "first_task_lr": 0.001}
    assert expected.items() <= paper["clip"].items()
    assert (paper["lr"], paper["min_crop_area"]) == (0.01, 0.8)
    zero_shot = run("zero-shot", *options, "--clip.context", "the digit")
    assert zero_shot["settings"]["clip"] == {"context": "the digit"}
    assert (zero_shot["forgetting"], zero_shot["feature_drift"]) == (0, pytest.approx(0))


def test_the_command_line_offers_every_loss():
    assert set(get_args(Loss)) == set(LOSSES)


def test_analyses_add_figures_and_change_no_result(run, out):
    options = ["--tasks", "2", "--test-per-class", "4", "--overwrite"]
    plain, analysed = run("contrastive", *options), run("contrastive", *options, "--analyses")
    assert plain["feature_drift"] == analysed["feature_drift"]
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert "Analysis/Projector_Spectra" in events.Tags()["images"]
    drift = events.Scalars("Analysis/Feature_Drift")[-1].value
    assert drift == pytest.approx(plain["feature_drift"], rel=1e-3)


def test_task_incremental_on_a_folder_with_workers(run, tmp_path, monkeypatch):
    monkeypatch.setattr("avl_prompts.data.loader._WORTH_WORKERS", 0)
    for index, (image, label) in enumerate(zip(*colour_images(5, 10), strict=True)):
        (tmp_path / f"data/[red]{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(tmp_path / f"data/[red]{label}/{index}.png")
    options = ["--scenario", "task", "--workers", "1", "--epochs", "8", "--lr", "0.02"]
    options += ["--batch-size", "4"]
    results = run("dualprompt", "--data", str(tmp_path / "data"), *options)
    assert results["task_classes"] == [[0, 1, 2], [3, 4]]
    assert results["classes"][0] == "[red]0"
    assert results["average_accuracy"] > 90


def test_a_folder_is_not_shrunk_below_the_backbones_own_size(run, tmp_path, monkeypatch):
    for name in ("a/1.png", "a/2.png", "b/1.png", "b/2.png"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(torch.zeros(3, 400, 400)).save(tmp_path / "data" / name)
    monkeypatch.setattr(
        timm, "create_model", lambda *_, **__: tiny_vit(img_size=384, patch_size=64)
    )
    sides, forward = set(), Preprocess.forward

    def record(self, x, augment=None):
        sides.add(x.shape[-1])
        return forward(self, x, augment)

    monkeypatch.setattr(Preprocess, "forward", record)
    run("single", "--data", str(tmp_path / "data"))
    assert sides == {384}


def test_one_task_of_cifar100_has_no_forgetting(run, cifar_download):
    options = ["--data", "cifar100", "--download-dir", str(cifar_download.root), "--tasks", "1"]
    results = run("single", *options)
    assert (results["forgetting"], results["feature_drift"]) == (None, None)
    assert (results["settings"]["min_crop_area"], len(results["classes"])) == (0.05, 100)


def test_the_seed_decides_the_result(run):
    drifts = [run("l2p-pgp", "--seed", seed, "--overwrite")["feature_drift"] for seed in "112"]
    assert drifts[0] == drifts[1] != drifts[2]


def test_an_earlier_run_is_kept_until_a_replacement_has_finished(run, out):
    first = run("single", "--tasks", "2")
    events = set((out / "tensorboard").iterdir())
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run("l2p")
    with pytest.raises(SystemExit, match="non-finite"):
        run("l2p", "--overwrite", "--lr", "1e37")
    assert json.loads((out / "results.json").read_text()) == first
    assert events == set((out / "tensorboard").iterdir())
    assert run("l2p", "--overwrite", "--tasks", "2")["settings"]["method"] == "l2p"
    assert len(set((out / "tensorboard").iterdir()) - events) == 1
    assert not any(file.exists() for file in events)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "cifar"], "'cifar' is not a folder, or one of digits, cifar100"),
        (["--backbone", "vit_huge"], "Unknown backbone"),
        (["--device", "cuda:99"], "CUDA"),
        (["--tasks", "11"], "Cannot split 10 classes into 11 tasks"),
        (["--epoch", "1"], "--epoch"),
        (["--epochs", "0"], "epochs must be"),
        (["--image-size", "20"], "multiple of the patch size"),
        (["--projection.threshold", "1.5"], "threshold must be in (0, 1]"),
        (["--clip.context", "4"], "does not take --clip.context. It is for clip, clip-pgp"),
        (["--contrast.weight", "nan"], "weight must be a finite number"),
        (["--prompts.top-k", "1"], "does not take --prompts.top-k. It is for l2p, l2p-pgp."),
        (["--prompts.drift-limit", "0"], "drift_limit must be"),
        (["--prompts.lenghts", "1"], "Did you mean --prompts.lengths?"),
        (["--prompts.layers", "0", "1"], "one length each"),
        (["--baseline.mem-size", "9"], "does not take --baseline.mem-size"),
        (["--first-classes", "11"], "Cannot keep 11 of the 10 classes"),
        (["--validation", "--train-per-class", "999"], "no training image left"),
        (["--test-list", "list.txt"], "no image files for a list"),
        (["--epochs", "1.5"], "epochs must be a whole number"),
        (["--scenario", "online", "--epochs", "2"], "is a single pass"),
        (["--scenario", "online", "--consolidate-every", "2"], "nothing to consolidate"),
        (["--recent-batches", "2"], "--recent-batches is for"),
        (["--scenario", "task-free", "--batch-size", "100"], "does not fill an episode"),
        (["--scenario", "task-free", "--batch-size", "4"], "too few for 5 evaluations"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(run, out, capsys, options, message):
    with pytest.raises(SystemExit) as stop:
        run("single", *options)
    assert stop.value.code
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ([], 0.05),
        (["--prompts.drift-limit", "0.3"], 0.3),
        (["--prompts.drift-limit", "off"], None),
        (["--scenario", "online"], 0.05),
    ],
)
def test_the_recorded_drift_limit_is_the_one_that_acted(run, out, options, limit):
    assert (
        run("best", "--prompts.min-first-task", "0", *options)["settings"]["prompts"]["drift_limit"]
        == limit
    )
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert ("Drift_Limit/Kept" in events.Tags()["scalars"]) == (limit is not None)


def test_zero_shot_refuses_training_settings(run, capsys):
    with pytest.raises(SystemExit) as stop:
        run("zero-shot", "--lr", "0.1")
    assert "does not take --lr" in f"{stop.value.code} {capsys.readouterr().err}"


def test_one_evaluation_at_the_end_gives_the_same_accuracy(run):
    each, final = run("l2p-pgp"), run("l2p-pgp", "--final-only", "--overwrite")
    assert final["accuracy_matrix"] == each["accuracy_matrix"][-1:]
    assert (final["average_accuracy"], final["forgetting"]) == (each["average_accuracy"], None)


def test_parsing_the_arguments_does_not_load_torch():
    code = """
import contextlib, sys
from avl_prompts.cli import main
for words in ("compare l2p clip -h", "run --resume --out none", "compare l2p --grid.l 1 --out o"):
    with contextlib.suppress(SystemExit):
        main(words.split())
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "False"


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "clip"])
def test_any_plugin_joins_any_prompt_method(run, out, method):
    plugins = "--projection.threshold 0.7 --contrast.enabled True --statistics.size 16"
    settings = run(method, "--tasks", "2", *plugins.split(), "--prompts.drift-limit", "1e-6")[
        "settings"
    ]
    assert (settings["projection"]["threshold"], settings["statistics"]["size"]) == (0.7, 16)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    tags = {tag.split("/")[0] for tag in events.Tags()["scalars"]}
    assert {"Projection_Rank", "Loss_Contrast"} <= tags
    assert events.Scalars("Drift_Limit/Move")[-1].value <= 1e-6
