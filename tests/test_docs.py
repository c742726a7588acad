"""The manual's complete examples run as they are written."""

import re
from pathlib import Path

import avalanche.benchmarks.datasets.dataset_utils as avalanche_datasets
from helpers import colour_benchmark, make

from avl_prompts import DualPrompt, load_images, split_benchmark

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def test_the_readme_example(backbone_name, cifar_download, monkeypatch):
    config = avalanche_datasets.AVALANCHE_CONFIG
    monkeypatch.setitem(config, "dataset_location", str(cifar_download.root))
    (code,) = examples("README.md")
    names = {}
    exec(code.replace("vit_base_patch16_224.augreg_in21k", backbone_name), names)
    assert (cifar_download.root / "cifar100").is_dir()
    assert names["strategy"].model.experts_used == 10
    assert "Average_Forgetting/eval_phase/test_stream" in names["metrics"]


def test_the_own_module_example():
    names = {}
    exec(examples("docs/gradient-projection.md")[-1], names)
    metrics = names["strategy"].train(split_benchmark(load_images("digits"), 5).train_stream[:2])
    assert metrics["Projection_Energy/pixels"] >= 0.9


def test_the_task_free_example(backbone_name, cifar_download, monkeypatch):
    config = avalanche_datasets.AVALANCHE_CONFIG
    monkeypatch.setitem(config, "dataset_location", str(cifar_download.root))
    (code,) = examples("docs/streams.md")
    names = {}
    exec(code.replace("vit_base_patch16_224.augreg_in21k", backbone_name), names)
    assert names["strategy"].clock.train_iterations == 5 * len(names["benchmark"].train_stream)
    assert "Average_Accuracy/eval_phase/test_stream" in names["metrics"]


def test_the_checkpoint_example(backbone_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples("docs/checkpoints.md")
    names = {}
    exec(code.replace("vit_tiny_patch16_224.augreg_in21k_ft_in1k", backbone_name), names)
    assert names["model"].class_names == list("0123")
    assert names["strategy"].model.head.statistics.counts.tolist() == [20] * 10


def test_the_clip_example(clip_name):
    (code,) = examples("docs/clip.md")
    names = {}
    exec(code.replace("ViT-B-32-quickgelu/openai", clip_name), names)
    assert "Average_Forgetting/eval_phase/test_stream" in names["metrics"]


def test_the_guide_shows_the_script_and_its_other_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    *parts, subclass, contract = examples("docs/own-method.md")
    assert (ROOT / "strategies/own_method.py").read_text().endswith("\n\n".join(parts))
    names = {"DualPrompt": DualPrompt}
    exec(subclass + contract, names)
    assert make(names["Decayed"], decay=0.5).train(colour_benchmark().train_stream[0])
    names["TestMyMethod"]().test_a_checkpoint_goes_on_exactly_and_predicts_alike(tmp_path)


def test_the_commands_in_python(backbone_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,), names = examples("docs/command-line.md"), {}
    tiny = f'"tasks": 2, "backbone": {backbone_name!r}, "image_size": 16'
    exec(code.replace('"tasks": 2', tiny), names)
    assert names["results"].settings["projection"]["enabled"]
    assert len(names["by_folder"]) == 4
