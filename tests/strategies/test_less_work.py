"""Queries once per task, patch dropout, and passes that plugins share."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.training.plugins import ReplayPlugin
from helpers import (
    METHODS,
    Hooks,
    colour_benchmark,
    from_datasets,
    images_of,
    make,
    tiny_clip,
    tiny_vit,
    weights_of,
)
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    FrozenViT,
    GradientProjectionPlugin,
    RanPAC,
    SimpleCIL,
    SinglePrompt,
    ZeroShotCLIP,
    baselines,
    load_model,
)
from avl_prompts.backbones.tokens import draw_rows
from avl_prompts.plugins.base import StatefulPlugin


def count_passes(strategy):
    """Images through the first block's MLP, by their tokens and by whether they have a gradient."""
    seen = Counter()

    def count(_, inputs):
        seen[inputs[0].shape[1], inputs[0].requires_grad] += len(inputs[0])

    strategy.network.backbone.vit.blocks[0].mlp.register_forward_pre_hook(count)
    return seen


class RecordsQueries(L2P):
    """Notes the queries by which each step picks, and the step's images before augmentation."""

    def __init__(self, **options):
        super().__init__(query_per="task", **options)
        self.raw, self.used = [], []
        self.model.pool.register_forward_pre_hook(lambda _, inputs: self.used.append(inputs[0]))

    def _unpack_minibatch(self):
        self.raw.append(self.mb_x)
        super()._unpack_minibatch()

    def queries_of(self, batches):
        return self.model.backbone.embed_and_query(torch.cat(batches))[1]


@pytest.mark.parametrize("way", ["tasks", "replay", "online"])
def test_l2p_picks_by_the_unaugmented_images_query(way):
    strategy = make(RecordsQueries, train_epochs=2, plugins=[ReplayPlugin(8)] * (way == "replay"))
    stream = colour_benchmark().train_stream
    strategy.train(split_online_stream(stream, 8) if way == "online" else stream)
    assert_close(torch.cat(strategy.used), strategy.queries_of(strategy.raw), atol=1e-5, rtol=0)


def test_a_plugin_that_changes_the_images_gets_their_queries():
    changed = []

    def reverse(strategy):
        changed.append(strategy.mb_x.flip(0))
        strategy.mbatch[0] = changed[-1]

    strategy = make(RecordsQueries, plugins=[Hooks(before_training_iteration=reverse)])
    strategy.train(colour_benchmark().train_stream[0])
    assert_close(torch.cat(strategy.used), strategy.queries_of(changed), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("query_per", "queries"), [("task", 16), ("step", 3 * 16 + 16)])
def test_each_query_is_computed_once_for_steps_projection_and_statistics(query_per, queries):
    plugins = [GradientProjectionPlugin(), ClassStatisticsPlugin(16)]
    strategy = make(L2P, train_epochs=3, query_per=query_per, plugins=plugins)
    first, second, _ = colour_benchmark().train_stream
    strategy.train(first)
    seen = count_passes(strategy)
    strategy.train(second)
    assert seen[5, False] + seen[5, True] == queries  # A prompted pass has 30 tokens.


def test_solved_keys_and_statistics_share_their_queries():
    strategy = make(DualPrompt, plugins=[ClassStatisticsPlugin(16)])
    first, second, _ = colour_benchmark().train_stream
    strategy.train(first)
    seen = count_passes(strategy)
    strategy.train(second)
    assert seen[5, False] == 3 * 16  # The queries, and the features before and after.


def test_the_statistics_take_the_drift_limits_features_while_those_hold():
    class Nudge(StatefulPlugin):
        def after_training_exp(self, strategy, **kwargs):
            strategy.model.prompt.k[0].data += self.size

    outcomes = []
    for size, limit in ((0, None), (0, 1e6), (0.5, None), (0.5, 1e6)):
        torch.manual_seed(0)
        nudge = Nudge()
        nudge.size = size
        strategy = make(BestPrompt, drift_limit=limit, plugins=[nudge, ClassStatisticsPlugin(16)])
        first, second, _ = colour_benchmark().train_stream
        strategy.train(first)
        seen = count_passes(strategy)
        strategy.train(second)
        assert seen[5, False] == (4 if size and limit else 2) * 16
        outcomes.append(strategy.model.head.statistics.state_dict())
    assert_close(outcomes[0], outcomes[1])
    assert_close(outcomes[2], outcomes[3])


def test_dropout_keeps_the_other_tokens_and_each_patch_equally_often():
    vit = SimpleNamespace(num_prefix_tokens=2, patch_embed=SimpleNamespace(num_patches=8))
    kept = draw_rows(vit, torch.empty(4000), 0.25)
    assert kept.shape == (4000, 4)
    assert (kept[:, :2] == torch.tensor([0, 1])).all()
    assert (kept[:, 2] != kept[:, 3]).all()
    assert_close(
        kept[:, 2:].flatten().bincount()[2:] / 4000, torch.full((8,), 0.25), atol=0.03, rtol=0
    )


@pytest.mark.parametrize("method", [*METHODS, baselines.Naive])
def test_steps_read_a_share_of_the_patches_and_evaluation_all(method):
    steps = []
    for keep in (1, 0.5):
        strategy, benchmark = make(method, keep_patches=keep), colour_benchmark()
        seen = count_passes(strategy)
        strategy.train(benchmark.train_stream[0])
        (tokens,) = (count for count, learning in seen if learning)
        steps.append(tokens)
        seen.clear()
        strategy.eval(benchmark.test_stream[0])
        strategy.model(images_of(benchmark.test_stream[0]))
        assert max(count for count, _ in seen) == steps[0]
    assert steps[0] - steps[1] == 2  # Of four patches.


def test_a_step_on_kept_patches_is_timms_on_those_tokens():
    strategy, found = make(SinglePrompt, layers=[], lengths=[], keep_patches=0.5), []
    vit = strategy.model.backbone.vit

    def check(strategy):
        kept, every = (
            strategy.model.backbone.embed(strategy.mb_x),
            vit._pos_embed(vit.patch_embed(strategy.mb_x)),
        )
        assert (torch.cdist(kept, every).min(dim=2).values < 1e-4).all()
        found.append((strategy.mb_output, strategy.model.head(vit.norm(vit.blocks(kept))[:, 0])))

    strategy.plugins.insert(0, Hooks(after_forward=check))
    strategy.train(from_datasets().train_stream[0])
    assert_close(*zip(*found, strict=True), atol=1e-5, rtol=0)


def test_the_loss_scale_saves_small_gradients_in_fp16_and_plugins_see_true_ones():
    def gradients(precision, scale=None):
        found = []

        def shrink(strategy):
            strategy.loss = strategy.loss * 1e-5

        hooks = Hooks(
            before_backward=shrink,
            after_backward=lambda s: found.append(s.model.prompt.k[0].grad.clone()),
        )
        torch.manual_seed(0)
        strategy = make(SinglePrompt, precision=precision, plugins=[hooks], train_mb_size=16)
        if scale:
            strategy._scaler._init_scale = scale
        strategy.train(colour_benchmark().train_stream[0])
        return found[0]

    exact = gradients("fp32")
    assert (gradients("fp16") - exact).norm() < 0.1 * exact.norm()
    assert (gradients("fp16", scale=1.0) - exact).norm() > 0.5 * exact.norm()


@pytest.mark.parametrize("method", [*METHODS, baselines.Naive])
def test_fp16_skips_a_step_that_overflows_and_goes_on(method):
    weights = []

    def blow_up_once(strategy):
        weights.append(weights_of(strategy.model))
        strategy.loss = strategy.loss * (1e12 if len(weights) == 1 else 1)

    strategy = make(method, precision="fp16", plugins=[Hooks(before_backward=blow_up_once)])
    strategy.train(colour_benchmark().train_stream[0])
    assert_close(weights[0], weights[1], atol=0, rtol=0)
    assert any(not torch.equal(w, weights[1][k]) for k, w in weights_of(strategy.model).items())
    assert strategy._scaler.get_scale() == 2**9


def test_an_fp16_run_resumes_exactly_and_stops_if_every_step_overflows(tmp_path):
    def overflow(strategy):
        if strategy.clock.train_iterations in (0, *range(6, 99)):
            strategy.loss = strategy.loss * 1e12

    def build():
        return make(SinglePrompt, precision="fp16", plugins=[Hooks(before_backward=overflow)])

    stream, whole, resumed = colour_benchmark().train_stream, build(), build()
    whole.train(split_online_stream(stream[:2], 16, seed=0))
    whole.save(tmp_path)
    whole.train(stream[2])
    resumed.load(tmp_path)
    resumed.train(stream[2])
    assert_close(weights_of(resumed.model), weights_of(whole.model), atol=0, rtol=0)
    assert resumed._scaler.get_scale() == 2**9
    resumed.train_epochs = 6
    with pytest.raises(FloatingPointError, match="fp16 overflows"):
        resumed.train(stream[2])


@pytest.mark.parametrize(
    ("method", "backbone"), [(SinglePrompt, tiny_vit), (CLIPPrompt, tiny_clip)]
)
def test_a_checkpoint_moves_between_fp16_and_the_other_precisions(method, backbone, tmp_path):
    strategy, task = make(method, precision="fp16"), colour_benchmark().train_stream[0]
    strategy.train(task)
    strategy.save(tmp_path)
    expected = strategy.model(x := images_of(task))[:, :2]
    make(method).load(tmp_path, allow=["precision"])
    for precision, error in (("fp16", 1e-5), ("fp32", 0.05)):
        model = load_model(tmp_path, backbone=backbone(), precision=precision)
        assert_close(model(x)[:, :2], expected, atol=error, rtol=0)


@pytest.mark.parametrize("method", [SimpleCIL, RanPAC, ZeroShotCLIP])
def test_fixed_features_are_computed_once_for_each_test_image(method, monkeypatch):
    benchmark, embedded, embed, outputs = colour_benchmark(), [], FrozenViT._embed, []
    monkeypatch.setattr(
        FrozenViT, "_embed", lambda *call: embedded.append(len(call[1])) or embed(*call)
    )

    def evaluate(strategy, tasks):
        embedded.clear()
        strategy.eval(benchmark.test_stream[:tasks])
        return sum(embedded)

    strategy = make(method, plugins=[ClassStatisticsPlugin(16)])
    for task, experience in enumerate(benchmark.train_stream, start=1):
        strategy.train(experience)
        assert evaluate(strategy, task) == 16
    if method is RanPAC:
        strategy.model.adapters[0].up.bias.data += 1
        assert evaluate(strategy, 3) == 48
    kept = strategy.eval(benchmark.test_stream)
    strategy.plugins.append(Hooks(before_eval_forward=outputs.append))  # It may change anything.
    assert evaluate(strategy, 3) == 48
    assert strategy.eval(benchmark.test_stream) == kept
