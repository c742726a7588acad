"""The manual's complete examples run as they are written."""

import re
from pathlib import Path

import avalanche.benchmarks.datasets.dataset_utils as avalanche_datasets

from avl_prompts import load_images, split_benchmark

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
