"""A baseline resumes, rolls back, predicts and exports as a prompt method does."""

import random

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from helpers import Hooks, colour_benchmark, colour_images, from_datasets, labelled, make, tiny_vit
from torch.testing import assert_close

from avl_prompts import SLCA, baselines, export, load_model

BUFFERED = [baselines.Replay, baselines.DERPlusPlus, baselines.BiC, baselines.ICaRL, baselines.AGEM]
ALL = [baselines.EWC, baselines.LwF, *BUFFERED, SLCA]
VIT = tiny_vit(depth=1)


def build(method, **options):
    torch.manual_seed(1)
    random.seed(1)
    size = {"mem_size": 60 if method is baselines.BiC else 11} if method in BUFFERED else {}
    strategy = make(method, backbone=VIT, lr=3e-3, **size | options)
    if method is baselines.BiC:
        strategy.plugins[-4].stage_2_epochs = 3
    return strategy


def evaluated(strategy, benchmark):
    outputs = []
    strategy.plugins.insert(0, Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output)))
    strategy.eval(benchmark.test_stream)
    del strategy.plugins[0]
    return torch.cat(outputs)


@pytest.mark.parametrize("method", ALL)
def test_it_goes_on_exactly_after_an_interruption_and_from_a_checkpoint(method, tmp_path):
    benchmark, stopped = from_datasets(), build(method)
    stopped.train(benchmark.train_stream[:2])
    stopped.save(tmp_path)

    def interrupt(strategy):
        raise KeyboardInterrupt

    stopped.plugins.insert(-3, Hooks(after_training_exp=interrupt))  # After its own plugins.
    with pytest.raises(KeyboardInterrupt):
        stopped.train(benchmark.train_stream[2])
    del stopped.plugins[-4]
    stopped.train(benchmark.train_stream[2])
    whole = build(method)
    whole.train(benchmark.train_stream)
    resumed = build(method)
    resumed.load(tmp_path)
    resumed.train(benchmark.train_stream[2])
    for other in (stopped, resumed):
        assert torch.equal(evaluated(other, benchmark), evaluated(whole, benchmark))


@pytest.mark.parametrize("method", [baselines.Replay, baselines.DERPlusPlus])
def test_a_stream_resumes_with_its_buffer(method, tmp_path):
    benchmark, whole = colour_benchmark(), build(method)
    pieces = list(split_online_stream(benchmark.train_stream, 8, seed=0))
    whole.train(pieces[:3])
    whole.save(tmp_path)
    whole.train(pieces[3:])
    resumed = build(method)
    resumed.load(tmp_path)
    resumed.train(pieces[3:])
    assert torch.equal(evaluated(resumed, benchmark), evaluated(whole, benchmark))


@pytest.mark.parametrize("method", [baselines.BiC, baselines.ICaRL])
def test_an_exported_file_gives_the_evaluations_logits(method, tmp_path):
    benchmark, strategy = colour_benchmark(), build(method)
    strategy.train(benchmark.train_stream)
    strategy.save(tmp_path)
    x = torch.stack([item[0] for test in benchmark.test_stream for item in test.dataset])
    export(tmp_path, tmp_path / "model.pt2", backbone=VIT)
    logits, _ = torch.export.load(tmp_path / "model.pt2").module()(x)
    assert_close(logits, evaluated(strategy, benchmark), atol=1e-3, rtol=0)
    assert_close(logits, load_model(tmp_path, backbone=VIT)(x))


def test_another_baselines_checkpoint_is_refused(tmp_path):
    build(baselines.Replay).save(tmp_path)
    with pytest.raises(ValueError, match="is Replay's, and this is AGEM"):
        build(baselines.AGEM).load(tmp_path)


def test_stored_images_that_would_lose_their_transforms_need_consent(tmp_path):
    images = labelled(*colour_images())
    benchmark = nc_benchmark(
        images, images, 3, False, train_transform=lambda x: x.roll(int(torch.randint(9, ())), 1)
    )
    strategy = build(baselines.Replay)
    strategy.train(benchmark.train_stream[0])
    with pytest.warns(UserWarning, match="transforms is not saved"):
        strategy.save(tmp_path)
    with pytest.raises(ValueError, match=r"allow=\[.transforms"):
        build(baselines.Replay).load(tmp_path)
    build(baselines.Replay).load(tmp_path, allow=["transforms"])
