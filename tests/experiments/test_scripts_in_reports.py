"""A user's own loop, plugins, metrics and loggers reach the records and the reports."""

from pathlib import Path

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import timing_metrics
from avalanche.training.plugins import LwFPlugin
from helpers import ACCURACY, FORGETTING, OwnModule, colour_benchmark, naive

import avl_prompts
from avl_prompts import L2P, GradientProjectionPlugin, load_images, save_results, split_benchmark
from avl_prompts.evaluation.evaluator import AnyRankLogger
from avl_prompts.reports.grouping import find_runs, group_runs

DATA = {"data": "digits", "train_per_class": 4, "test_per_class": 3, "tasks": 2, "epochs": 1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loop(strategy, benchmark):
    for experience in benchmark.train_stream:
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream)
    return metrics


def tables(folder="."):
    protocols = group_runs(find_runs([Path(folder)])[0])
    return sorted([(v.name, len(v.runs)) for v in protocol.variants] for protocol in protocols)


def test_a_loop_gives_the_commands_record_and_joins_its_row(backbone_name):
    def script(seed, folder, per_class=4, order=None, **options):
        images = load_images("digits").first_per_class(per_class, 3)
        benchmark = split_benchmark(images, 2, class_order=order)
        torch.manual_seed(seed)
        options = {"min_crop_area": 0.8, "flip": False, "train_epochs": 1} | options
        plugins = [GradientProjectionPlugin(), *options.pop("plugins", ())]
        strategy = L2P(
            backbone=backbone_name, num_classes=10, evaluator=None, plugins=plugins, **options
        )
        metrics, results = loop(strategy, benchmark), save_results(strategy, folder)
        assert results.average_accuracy == pytest.approx(100 * metrics[ACCURACY])
        assert results.forgetting == pytest.approx(100 * metrics[FORGETTING])
        assert [row.count(None) for row in results.accuracy_matrix] == [1, 0]
        return results

    command = avl_prompts.run("l2p-pgp", out="command", backbone=backbone_name, **DATA)
    own = script(1, "same")
    for name in ("task_classes", "task_test_images", "train_images", "inference_flops"):
        assert getattr(own, name) == getattr(command, name)
    assert 0 < own.train_seconds < 60
    script(1, "plugin", plugins=[LwFPlugin(alpha=2)], augment=None)
    script(1, "fewer", per_class=3)
    script(1, "order", order=list(range(10))[::-1])
    added = "L2P-PGP (additions=LwFPlugin(alpha=2, temperature=2), augment=None)"
    assert tables() == [[("L2P-PGP", 1)], [("L2P-PGP", 1)], [("L2P-PGP", 2), (added, 1)]]
    with pytest.raises(FileExistsError, match="earlier run"):
        script(2, "same")


def test_avalanches_own_strategy_on_any_benchmark():
    for folder, per_class, label in (("a", 8, None), ("b", 8, "Mine"), ("c", 4, None)):
        strategy, benchmark = naive(OwnModule()), colour_benchmark(per_class=per_class)
        metrics = loop(strategy, benchmark)
        results = save_results(strategy, folder, label=label)
        assert results.final_accuracy == pytest.approx(100 * metrics[ACCURACY])
        assert results.inference_flops == 2 * (768 * 8 + 8 * 6)
    assert tables() == [[("Naive", 1)], [("Naive", 1), ("Mine", 1)]]


def test_an_unfinished_loop_is_refused_and_a_last_evaluation_is_enough():
    strategy, benchmark = naive(OwnModule()), colour_benchmark()
    strategy.train(benchmark.train_stream[:2])
    with pytest.raises(ValueError, match="an evaluation of them all"):
        save_results(strategy, "out")
    strategy.eval(benchmark.test_stream)
    with pytest.raises(ValueError, match=r"trained on \[0, 1\]"):
        save_results(strategy, "out")
    strategy.train(benchmark.train_stream[2])
    strategy.eval(benchmark.test_stream)
    results = save_results(strategy, "out")
    assert (len(results.accuracy_matrix), results.forgetting) == (1, None)


class Names(AnyRankLogger):
    def __init__(self):
        self.names = set()

    def log_single_metric(self, name, value, x_plot):
        self.names.add(name.split("/")[0])


def test_compare_gives_each_run_its_own_plugins_and_loggers(backbone_name):
    plugin, loggers = LwFPlugin(), {}
    options = {"backbone": backbone_name, "out": "out", "final_only": True, **DATA}
    with pytest.warns(UserWarning, match="LwFPlugin is not saved"):
        avl_prompts.compare(
            ["single"],
            seeds=[0, 1],
            plugins=[plugin],
            metrics=timing_metrics(epoch=True),
            loggers=lambda folder: [loggers.setdefault(folder.name, Names())],
            **options,
        )
    assert plugin.lwf.prev_model is None
    assert all("Time_Epoch" in loggers[seed].names for seed in ("seed0", "seed1"))
    assert tables() == [[("Single prompt (additions=LwFPlugin(alpha=1, temperature=2))", 2)]]
    with pytest.raises(ValueError, match="additions was 'LwFPlugin"):
        avl_prompts.compare(["single"], **options)


def test_a_label_names_a_finished_run_without_repeating_it(backbone_name):
    options = {"backbone": backbone_name, "out": "out", **DATA}
    (first,) = avl_prompts.compare(["l2p"], **options).values()
    (again,) = avl_prompts.compare([("l2p", {"label": "Ours & co"})], **options).values()
    assert (again.train_seconds, tables()) == (first.train_seconds, [[("Ours & co", 1)]])
    # A pool of 10 prompts of 5 tokens with their keys and two counters, and the head.
    assert first.state_bytes == 4 * (10 * 6 * 32 + 10 * 33) + 2 * 8 * 10
    assert first.peak_training_bytes > 1e8


def test_a_plugin_that_a_methods_constructor_passes_is_no_addition(backbone_name):
    class Own(L2P):
        def __init__(self, **options):
            super().__init__(plugins=[SupervisedPlugin()], **options)

    (results,) = avl_prompts.compare([Own], backbone=backbone_name, out="out", **DATA).values()
    assert "additions" not in results.settings
