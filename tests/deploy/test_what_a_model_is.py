import csv
import io
import json
import shutil
import threading

import onnxruntime
import pytest
import torch
from helpers import colour_benchmark, colour_images, make, tiny_vit
from PIL import Image
from stored_cases import STORED, stored_vit, write_backbones, write_images
from torch.testing import assert_close
from torchvision import transforms

from avl_prompts import DualPrompt, SimpleCIL, SinglePrompt, export, load_model, teach
from avl_prompts.cli import main
from avl_prompts.storage.checkpoint import read_checkpoint


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_backbones(tmp_path)
    write_images(tmp_path)


def test_an_unfinished_run_is_used_only_through_its_checkpoint(tmp_path, capsys):
    shutil.copytree(STORED / "format-2-runs/low-rank/stopped", "run")
    for words in ("predict {} data/test", "teach {} --data data --out new", "export {} m.pt2"):
        with pytest.raises(SystemExit, match=r"has not finished.*name run.checkpoint"):
            main(words.format("run").split())
    assert not {"new", "m.pt2"} & {path.name for path in tmp_path.iterdir()}
    main(["predict", "run/checkpoint", "data/test"])
    assert "class3" in capsys.readouterr().out


def test_with_its_task_a_model_scores_as_in_its_evaluation():
    benchmark = colour_benchmark(task_labels=True)
    strategy = make(DualPrompt, scenario="task", lr=0.05)
    strategy.train(benchmark.train_stream)
    strategy.model.experts[1].key.data *= -1  # So that no query would choose this expert.
    strategy.save("model")
    outputs = []
    masked = strategy._masked_logits
    strategy._masked_logits = lambda logits: outputs.append(masked(logits)) or outputs[-1]
    strategy.eval(benchmark.test_stream[1])
    x = torch.stack([image for image, *_ in benchmark.test_stream[1].dataset])
    assert_close(load_model("model", task=1, backbone=tiny_vit())(x), outputs[0])
    assert export("model", "model.pt2", task=1, backbone=tiny_vit())["task"] == 1
    assert_close(torch.export.load("model.pt2").module()(x)[0], outputs[0])
    assert load_model("model", task="all", backbone=tiny_vit())(x).isfinite().all()
    with pytest.raises(ValueError, match=r"(?s)no task 3.*2: 4, 5"):
        load_model("model", task=3, backbone=tiny_vit())


def test_predict_needs_the_task_and_then_repeats_the_runs_accuracy(tmp_path, capsys):
    run = "run simplecil --data data --tasks 3 --scenario task --backbone local-dir:vit --out run"
    main(run.split())
    with pytest.raises(SystemExit, match=r"(?s)task-incremental.*1: class2, class3"):
        main(["predict", "run", "data/test"])
    reported = json.loads((tmp_path / "run/results.json").read_text())["accuracy_matrix"][-1]
    for task, accuracy in enumerate(reported):
        capsys.readouterr()
        folders = [f"data/test/class{2 * task + i}" for i in (0, 1)]
        main(["predict", "run", *folders, "--task", str(task)])
        rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
        assert 100 * sum(row["class"] in row["image"] for row in rows) / 8 == accuracy
    main(["predict", "run", "data/test/class0/8.png", "--task", "all", "--top-k", "9"])
    assert len(capsys.readouterr().out.splitlines()) == 7


def trained(method=SimpleCIL, **options):
    strategy = make(method, backbone="local-dir:vit", **options)
    strategy.train(colour_benchmark().train_stream)
    strategy.save("model")
    return strategy


def test_a_class_incremental_model_has_no_tasks():
    trained()
    with pytest.raises(ValueError, match="not trained with task labels"):
        load_model("model", task=0)


@pytest.mark.parametrize(
    ("write", "inside"),
    [
        (lambda: teach("model", "data", "out"), "teaching.read_lesson"),
        (lambda: export("model", "out.pt2"), "exporting.load_model"),
    ],
)
def test_a_second_writer_is_refused_from_the_first_check_on(write, inside, monkeypatch):
    trained()
    module, name = inside.split(".")
    module, errors = getattr(__import__("avl_prompts.deploy", fromlist=[module]), module), []
    original = getattr(module, name)

    def second():
        with pytest.raises(BlockingIOError, match="Another command is writing") as refusal:
            write()
        errors.append(refusal)

    def meanwhile(*arguments, **keywords):
        monkeypatch.setattr(module, name, original)
        (thread := threading.Thread(target=second)).start()
        thread.join()
        return original(*arguments, **keywords)

    monkeypatch.setattr(module, name, meanwhile)
    write()
    assert len(errors) == 1


def test_solve_head_takes_the_default_size_for_its_width(monkeypatch):
    trained(SinglePrompt, layers=[0], lengths=1)
    for label in range(6):
        shutil.copytree(f"data/train/class{label}", f"all/{label}")
    monkeypatch.setattr("avl_prompts.config.options.WIDE", stored_vit().embed_dim)
    teach("model", "all", "out", solve_head=True)
    saved = read_checkpoint("out")
    size = saved["settings"]["plugins"]["ClassStatisticsPlugin"]["size"]
    assert saved["weights"]["head.statistics.projection"].shape[1] == size == 4000


@pytest.mark.parametrize("test_crop", [1, 0.8])
def test_the_authors_pixels_and_resizing_reach_the_loaded_and_the_exported_model(test_crop):
    options = {"pixel_mean": 0, "pixel_std": 1, "interpolation": "bicubic", "image_size": 32}
    strategy, x = trained(test_crop=test_crop, **options), colour_images(per_class=1)[0]
    resize = transforms.Resize(round(32 / test_crop), transforms.InterpolationMode.BICUBIC)
    theirs = transforms.Compose([resize, transforms.CenterCrop(32), transforms.ToTensor()])
    expected = torch.stack([theirs(Image.fromarray(i.permute(1, 2, 0).numpy())) for i in x])
    for preprocess in (strategy.preprocess, load_model("model").preprocess):
        assert (preprocess(x) - expected).abs().mean() < 0.5 / 255  # Pillow rounds twice.
    if test_crop == 1:
        export("model", "model.onnx")
        logits, _ = onnxruntime.InferenceSession("model.onnx").run(None, {"images": x.numpy()})
        assert_close(torch.tensor(logits), strategy.model(x), atol=1e-4, rtol=0)
