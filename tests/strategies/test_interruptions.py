"""An exception in `train` takes its experience back."""

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import forgetting_metrics
from avalanche_parts import PLUGINS, small, small_benchmark
from helpers import FORGETTING, Hooks, colour_images
from torch import nn
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    GradientProjectionPlugin,
    PromptContrastPlugin,
    SinglePrompt,
    StatefulPlugin,
    make_evaluator,
    snapshot,
)

pytestmark = pytest.mark.filterwarnings("ignore")
BENCHMARK, X = small_benchmark(), colour_images(per_class=2, seed=2)[0]
MOMENTS = [
    *("before_training", "before_train_dataset_adaptation", "before_training_exp"),
    *("before_forward", "after_backward", "after_update", "after_training_epoch"),
    *("before_eval", "after_eval_iteration", "after_training_exp", "after_training"),
]


def interrupt(strategy, moment, when, last=True):
    """Ctrl-C, once. The closure is out of a rollback's reach, so it does not come again."""
    armed = [True]

    def hook(strategy):
        if when(strategy) and armed:
            armed.clear()
            raise KeyboardInterrupt

    strategy.plugins.insert(len(strategy.plugins) if last else 0, Hooks(**{moment: hook}))


def outcome(strategy):
    final = strategy.eval(BENCHMARK.test_stream)
    history = dict(strategy.evaluator.get_all_metrics())
    return strategy.model.state_dict(), strategy.model(X), final, history, vars(strategy.clock)


def learn(build, moment=None, task=1):
    strategy, turn, interruptions = build(), [], 0
    if moment:
        interrupt(strategy, moment, lambda s: len(turn) > task)
    for experience in BENCHMARK.train_stream:
        turn.append(experience)
        try:
            strategy.train(experience, eval_streams=[BENCHMARK.test_stream])
        except KeyboardInterrupt:
            interruptions += 1
            strategy.train(experience, eval_streams=[BENCHMARK.test_stream])
    assert interruptions == bool(moment)
    return outcome(strategy)


@pytest.mark.parametrize("method", [L2P, DualPrompt, BestPrompt, CLIPPrompt])
def test_training_again_gives_the_uninterrupted_result(method):
    def build():
        plugins = [GradientProjectionPlugin(), PromptContrastPlugin(), ClassStatisticsPlugin(32)]
        own = {L2P: {"diversify": True}, DualPrompt: {"num_experts": 1}}.get(method, {})
        own |= {"context_per": "task"} if method is CLIPPrompt else {}
        evaluator = make_evaluator(forgetting_metrics(stream=True), loggers=[])
        return small(method, plugins=plugins, evaluator=evaluator, eval_every=1, **own)

    whole = learn(build)
    assert FORGETTING in whole[2]
    for moment in MOMENTS if method is BestPrompt else ("after_update", "after_training"):
        assert_close(learn(build, moment), whole, rtol=0, atol=0)
    assert_close(learn(build, "after_training_exp", task=0), whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "plugin",
    [
        *("AGEMPlugin", "BiCPlugin", "CWRStarPlugin", "EWCPlugin", "EarlyStoppingPlugin"),
        *("FeatureDistillationPlugin", "FromScratchTrainingPlugin", "GDumbPlugin", "GEMPlugin"),
        *("LFLPlugin", "LRSchedulerPlugin", "LwFPlugin", "MASPlugin", "MIRPlugin", "RWalkPlugin"),
        *("ReplayPlugin", "SynapticIntelligencePlugin"),
    ],
)
def test_avalanches_plugins_go_back_too(plugin):
    def build():
        return small(SinglePrompt, PLUGINS[plugin])

    assert_close(learn(build, "after_training_exp"), learn(build), rtol=0, atol=0)


class Tally:
    def __init__(self):
        self.total, self.generator = torch.zeros(()), torch.Generator().manual_seed(0)


class Noisy(SupervisedPlugin):
    """A user's plugin, with state of several kinds and no `state_dict`."""

    def __init__(self):
        super().__init__()
        self.tally, self.steps = Tally(), []

    def before_backward(self, strategy, **kwargs):
        self.steps.append(1)
        self.tally.total += torch.rand((), generator=self.tally.generator)
        strategy.loss = strategy.loss * (self.tally.total + len(self.steps))


def test_so_does_a_users_plugin():
    def build():
        return small(SinglePrompt, lambda s: Noisy(), max_grad_norm=None)

    assert_close(learn(build, "after_update"), learn(build), rtol=0, atol=0)


class Undeclared(Noisy, StatefulPlugin):
    """Its `state_dict` leaves its state out."""


class GrowingModel(L2P.Model):
    def begin_experience(self, classes=()):
        super().begin_experience(classes)
        self.register_parameter(f"own{len(self._parameters)}", nn.Parameter(torch.randn(1)))


class Growing(L2P):
    Model = GrowingModel


def test_so_does_what_no_state_dict_could_restore():
    def build():
        return small(Growing, lambda s: Undeclared(), max_grad_norm=None)

    assert_close(learn(build, "after_update"), learn(build), rtol=0, atol=0)


def test_the_model_predicts_and_saves_as_before_the_task(tmp_path):
    strategy = small(BestPrompt)
    strategy.train(BENCHMARK.train_stream[0])
    before = strategy.model(X), strategy.eval(BENCHMARK.test_stream)
    interrupt(strategy, "after_training_epoch", lambda s: True)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(BENCHMARK.train_stream[1])
    assert_close((strategy.model(X), strategy.eval(BENCHMARK.test_stream)), before, rtol=0, atol=0)
    strategy.save(tmp_path)
    small(BestPrompt).load(tmp_path)


@pytest.mark.parametrize("online", [False, True])
def test_a_call_with_many_experiences_keeps_those_that_it_finished(online):
    stream = BENCHMARK.train_stream
    stream = list(split_online_stream(stream, 4, seed=0) if online else stream)

    def build():
        return small(BestPrompt, lambda s: PromptContrastPlugin(consolidate_every=2))

    whole = build()
    whole.train(stream)
    strategy = build()
    interrupt(strategy, "after_update", lambda s: s.clock.train_exp_counter == 2)
    with pytest.raises(KeyboardInterrupt) as caught:
        strategy.train(stream)
    assert "has kept 2 experience(s)" in caught.value.__notes__[0]
    strategy.train(stream[2:])
    assert_close(outcome(strategy), outcome(whole), rtol=0, atol=0)


@pytest.mark.parametrize("most_replayed", [2, 64])
@pytest.mark.parametrize("eval_every", [-1, 3])
def test_a_streams_statistics_go_back_after_they_have_changed(
    most_replayed, eval_every, monkeypatch
):
    monkeypatch.setattr(snapshot, "_MOST_REPLAYED", most_replayed)
    stream = list(split_online_stream(BENCHMARK.train_stream, 4, seed=0))

    def halve(strategy):  # A change that the statistics' plugin does not make.
        if strategy.clock.train_exp_counter == 1:
            strategy.model.head.statistics.scatter.values.mul_(0.5)

    def build():
        hooks = Hooks(after_training_epoch=halve)
        return small(BestPrompt, lambda s: hooks, eval_every=eval_every, peval_mode="iteration")

    whole = build()
    whole.train(stream, [BENCHMARK.test_stream])
    expected = outcome(whole)
    for kept in (1, 2, 4):
        strategy = build()
        interrupt(strategy, "after_training_exp", lambda s, n=kept: s.clock.train_exp_counter > n)
        with pytest.raises(KeyboardInterrupt):
            strategy.train(stream, [BENCHMARK.test_stream])
        strategy.train(stream[kept:], [BENCHMARK.test_stream])
        assert_close(outcome(strategy), expected, rtol=0, atol=0)


def test_a_stream_does_not_copy_the_statistics_for_each_sub_experience(monkeypatch):
    first, *rest = split_online_stream(BENCHMARK.train_stream, 4, seed=0)
    strategy, copied = small(BestPrompt), []
    strategy.train(first)
    statistics, remember = strategy.model.head.statistics, snapshot._remember_tensor
    monkeypatch.setattr(snapshot, "_remember_tensor", lambda x: copied.append(x) or remember(x))
    statistics.register_state_dict_pre_hook(lambda *_: copied.append(statistics.scatter.values))
    strategy.train(rest[:2])
    for experience in rest[2:]:
        strategy.train(experience)
    assert sum(tensor is statistics.scatter.values for tensor in copied) == 1


def test_a_stream_that_fails_between_two_experiences_loses_neither():
    def stream():
        yield from split_online_stream(BENCHMARK.train_stream[:1], 4, seed=0)
        raise OSError("The disk is gone")

    strategy = small(L2P)
    with pytest.raises(OSError, match="disk"):
        strategy.train(stream())
    assert strategy.clock.train_iterations == 2
