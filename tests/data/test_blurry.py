import json

import numpy as np
import pytest
import torch
from helpers import Hooks, colour_images, labelled, make
from torch.utils.data import TensorDataset

from avl_prompts import L2P, AnytimeAccuracy, make_evaluator, si_blurry_benchmark
from avl_prompts.cli import main

A_AUC = "A_AUC/eval_phase/test_stream"


def numbered(classes=20, per_class=120):
    """Each image is its own index."""
    labels = torch.randperm(classes * per_class) % classes
    dataset = TensorDataset(torch.arange(len(labels)), labels)
    dataset.targets = labels.tolist()
    return dataset


@pytest.mark.parametrize("seed", range(4))
def test_each_image_comes_once_and_a_piece_ends_at_each_thousand_and_task(seed):
    dataset = numbered()
    benchmark = si_blurry_benchmark(dataset, dataset, seed=seed)
    pieces = [[int(x) for x, *_ in e.dataset] for e in benchmark.train_stream]
    order, ends = np.concatenate(pieces), np.cumsum(benchmark.task_sizes)
    assert sorted(order) == list(range(2400))
    assert {*np.cumsum([*map(len, pieces)])} == {1000, 2000, *ends} - {0}

    tasks = np.split(np.array(dataset.targets)[order], ends[:-1])
    counts = np.array([np.bincount(labels, minlength=20) for labels in tasks])
    assert 10 <= (counts.max(axis=0) == 120).sum() < 20  # Half of the classes are disjoint.
    assert 0 < 2400 - counts.max(axis=0).sum() <= 120  # A tenth of the others' images are dealt.
    assert si_blurry_benchmark(dataset, dataset, seed=seed).task_sizes == benchmark.task_sizes
    assert si_blurry_benchmark(dataset, dataset, seed=9).task_sizes != benchmark.task_sizes


def test_a_auc_is_the_mean_accuracy_on_the_classes_seen_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("avl_prompts.data.blurry.ANYTIME_IMAGES", 20)
    (x, y), met, expected = colour_images(seed=1), [], []
    benchmark = si_blurry_benchmark(labelled(*colour_images(6, 15)), labelled(x, y), seed=1)

    def build(**options):
        hooks = Hooks(after_training_iteration=lambda strategy: met.extend(strategy.mb_y.tolist()))
        evaluator = make_evaluator(AnytimeAccuracy(20), loggers=[])
        return make(L2P, plugins=[hooks][: not options], evaluator=evaluator, **options)

    strategy = build()
    for piece in benchmark.train_stream:
        strategy.train(piece)
        metrics, seen = strategy.eval(benchmark.test_stream), torch.tensor(sorted({*met}))
        if len(met) % 20 == 0:
            right = seen[strategy.model(x)[:, seen].argmax(dim=1)] == y
            expected.append(right[torch.isin(y, seen)].float().mean().item())
        strategy.save(tmp_path)
        strategy = build()
        strategy.load(tmp_path)
    assert len({*expected}) > 1
    assert metrics[A_AUC] == pytest.approx(np.mean(expected))

    for every, is_given in ((1, True), (2, False)):
        strategy = build(eval_every=every)
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
        assert (A_AUC in strategy.eval(benchmark.test_stream)) == is_given


def test_the_command_reports_a_auc(backbone_name, tmp_path):
    flags = ["--data", "digits", "--scenario", "si-blurry", "--backbone", backbone_name]
    flags += ["--test-per-class", "5", "--out", str(tmp_path)]
    main(["compare", "best --statistics.size 16", "joint", *flags])
    (path,) = tmp_path.glob("best*/seed0/results.json")
    results = json.loads(path.read_bytes())
    assert (results["settings"]["batch_size"], len(results["accuracy_curve"])) == (64, 2)
    assert results["a_auc"] >= results["accuracy_curve"][0] > 0  # That one is over all classes.
    main(["report", str(tmp_path)])
    assert f"{results['a_auc']:.2f}" in (tmp_path / "report/report.md").read_text()
    for wrong in (["--tasks", "5"], ["--class-order-seed", "1"], ["--epochs", "2"]):
        with pytest.raises(SystemExit, match=wrong[0]):
            main(["run", "best", *flags, "--overwrite", *wrong])
