"""Query reuse and compilation leave results as they are."""

from functools import partial

import pytest
import torch
from helpers import ACCURACY, METHODS, Hooks, both_plugins, colour_benchmark, make, weights_of
from torch.testing import assert_close

from avl_prompts import L2P, NSP2, DualPrompt
from avl_prompts.backbones import blocks
from avl_prompts.backbones.memo import FeatureStore


def evaluated(strategy, stream):
    """The logits, and how many images went through the backbone."""
    logits, passes = [], []
    strategy.plugins.insert(0, Hooks(after_eval_iteration=lambda s: logits.append(s.mb_output)))
    norm = strategy.model.backbone.vit.norm
    with norm.register_forward_hook(lambda _, __, output: passes.append(len(output))):
        strategy.eval(stream)
    del strategy.plugins[0]
    return torch.cat(logits), sum(passes)


def pair(method, **options):
    strategies = []
    for megabytes in (256, 0):
        torch.manual_seed(0)
        strategies.append(make(method, query_cache_mb=megabytes, **options))
    return strategies


@pytest.mark.parametrize("method", [L2P, DualPrompt])
def test_each_query_is_computed_once_and_changes_no_logit(method):
    benchmark, strategies, counts = colour_benchmark(), pair(method), []
    for task, experience in enumerate(benchmark.train_stream):
        outcomes = []
        for strategy in strategies:
            torch.manual_seed(task)
            strategy.train(experience)
            outcomes.append(evaluated(strategy, benchmark.test_stream[: task + 1]))
        assert torch.equal(outcomes[0][0], outcomes[1][0])
        counts.append([passes // 16 for _, passes in outcomes])
    assert counts == [[2, 2], [3, 4], [4, 6]]


@pytest.mark.parametrize(
    "change",
    [
        lambda strategy, images: images.bitwise_not_(),
        lambda strategy, images: strategy.model.backbone.vit.blocks[0].mlp.fc1.weight.neg_(),
        lambda strategy, images: setattr(strategy.preprocess, "test_crop", 0.3),
        lambda strategy, images: strategy.plugins.append(
            Hooks(before_eval_forward=lambda s: s.mb_x.neg_())
        ),
    ],
    ids=["images", "weights", "crop", "plugin"],
)
def test_a_remembered_query_is_never_stale(change):
    outcomes = []
    for strategy in pair(L2P):
        benchmark = colour_benchmark()
        images = benchmark.test_stream[0].dataset[0][0]._base
        before, _ = evaluated(strategy, benchmark.test_stream)
        change(strategy, images)
        outcomes.append(evaluated(strategy, benchmark.test_stream)[0])
        assert not torch.equal(before, outcomes[-1])
    assert torch.equal(*outcomes)


def test_the_cache_keeps_the_latest_within_its_limit():
    store, computed = FeatureStore(), []
    store.begin_evaluation(setup=None, megabytes=1)
    for key in [0, 1, 2, 3, 0, 4, 0, 1]:
        store.test_results(key, lambda key: computed.append(key) or torch.zeros(2**16), key)
        assert store.test_bytes <= 2**20
    assert computed == [0, 1, 2, 3, 4, 1]


def test_key_images_limits_the_query_pass_and_leaves_the_features():
    x, models = torch.rand(8, 3, 16, 16), []
    for count in (None, 2):
        torch.manual_seed(0)
        models.append(make(DualPrompt, keys="learned", key_images=count).model)
    features, loss = models[1].training_features(x)
    assert torch.equal(features, models[0].training_features(x)[0])
    assert_close(loss, models[0].training_features(x[:2])[1])


def learned(method, **options):
    torch.manual_seed(0)
    benchmark = colour_benchmark(2, 4, per_class=9)
    sizes = {"eval_mb_size": 8, "optimizer": torch.optim.SGD, "lr": 0.05}
    strategy = make(method, plugins=both_plugins(), **sizes, **options)
    strategy.train(benchmark.train_stream)
    return weights_of(strategy.model), strategy.eval(benchmark.test_stream)[ACCURACY]


@pytest.mark.parametrize("method", [*METHODS, NSP2])
def test_every_pass_is_one_graph_that_is_compiled_once(method, monkeypatch):
    """`fullgraph` makes a break an error. The backend runs each graph as it was captured."""
    graphs = []
    compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile)
    compiled = blocks._compiled.__wrapped__(cuda=False)
    monkeypatch.setattr(blocks, "_compiled", lambda cuda: compiled)
    torch.compiler.reset()
    assert_close(learned(method, compile=True), learned(method), rtol=0, atol=0)
    count = len(graphs)
    learned(method, compile=True)
    assert 2 <= count == len(graphs) <= 6


@pytest.mark.cuda
@pytest.mark.parametrize("method", [L2P, DualPrompt])
def test_cuda_graphs_learn_what_plain_cuda_does(method):
    compiled, plain = (learned(method, device="cuda", compile=flag) for flag in (True, False))
    assert_close(compiled[0], plain[0], atol=1e-2, rtol=0)
