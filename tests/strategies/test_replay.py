"""`cuda_graph=True`, with the step's operations recorded and replayed on the CPU."""

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import LRSchedulerPlugin, LwFPlugin, ReplayPlugin
from helpers import Hooks, both_plugins, colour_benchmark, gaussian_colours, make, weights_of
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    PromptContrastPlugin,
    SinglePrompt,
    make_evaluator,
)
from avl_prompts.plugins.contrast import LOSSES
from avl_prompts.testing import MethodContract
from avl_prompts.testing.recording import RecordedOperations

BENCHMARK = colour_benchmark(per_class=9)  # Four steps of four images, and a short one.


def built(method, graphs=None, plugins=list, **options):
    """Without `graphs` it runs eagerly, with the same fused optimizer."""
    torch.manual_seed(0)
    options = {"train_mb_size": 4, "train_epochs": 2, "optimizer": None} | options
    evaluator = make_evaluator(accuracy_metrics(minibatch=True), loggers=[])
    strategy = make(method, cuda_graph=True, plugins=plugins(), evaluator=evaluator, **options)
    strategy.step_replay.graphs = graphs and (lambda: graphs)
    return strategy


def outcome(strategy):
    logged = strategy.evaluator.get_all_metrics()
    values = {name: torch.tensor(logged[name][1]) for name in logged}
    return weights_of(strategy.model), dict(strategy.model.named_buffers()), values


def compare(method, use=lambda strategy: strategy.train(BENCHMARK.train_stream), **options):
    graphs, outcomes = RecordedOperations(), []
    for own in (None, graphs):
        use(strategy := built(method, own, **options))
        outcomes.append(outcome(strategy))
    assert_close(*outcomes, atol=0, rtol=0, equal_nan=True)
    return graphs


def statistics():
    return [ClassStatisticsPlugin(16)]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (L2P, {"query_per": "task", "keep_patches": 0.5, "diversify": True}),
        (DualPrompt, {"keys": "learned", "plugins": both_plugins, "precision": "bf16"}),
        (BestPrompt, {"rank": 2, "schedule": "cosine", "plugins": statistics}),
        (CLIPPrompt, {"preset": "paper", "plugins": both_plugins}),
        (SinglePrompt, {"precision": "fp16"}),
    ],
)
def test_three_tasks_with_evaluations_between_the_steps_give_the_eager_result(method, options):
    def use(strategy):
        strategy.train(BENCHMARK.train_stream, eval_streams=[BENCHMARK.test_stream[:1]])

    graphs = compare(method, use, eval_every=4, peval_mode="iteration", **options)
    # A task has eight full minibatches. The augmentation is recorded once, and the step per task.
    grows = options.get("plugins") is both_plugins  # The contrast's first step adds parameters.
    assert (graphs.recordings, graphs.replays) == (1 + 3, 21 + 3 * 5 - grows)


@pytest.mark.parametrize("loss", [*LOSSES][1:])
def test_each_loss_of_the_contrast_is_replayed(loss):
    use = lambda strategy: strategy.train(BENCHMARK.train_stream[:2])  # noqa: E731
    plugins = lambda: [PromptContrastPlugin(loss=loss)]  # noqa: E731
    assert compare(SinglePrompt, use, plugins=plugins, train_epochs=1).recordings == 1 + 2


@pytest.mark.parametrize("method", [L2P, BestPrompt])
@pytest.mark.parametrize("online", [False, True])
def test_on_a_stream_a_recording_lasts_until_a_plugin_consolidates(method, online):
    def use(strategy):
        if online:
            strategy.train(
                split_online_stream(colour_benchmark(per_class=20).train_stream, 8, seed=0)
            )
        else:
            strategy.train(gaussian_colours(epochs=1, batch_size=4).train_stream)

    plugins = lambda: [*both_plugins(consolidate_every=10), *statistics()]  # noqa: E731
    graphs = compare(method, use, plugins=plugins, train_epochs=None)
    assert (graphs.recordings, graphs.replays) == (1 + 3, 27 + 3 * 7 - 1)


def test_it_resumes_and_rolls_back(tmp_path):
    def fail(strategy):
        raise KeyboardInterrupt

    def use(strategy):
        strategy.train(BENCHMARK.train_stream[:2])
        strategy.save(tmp_path)
        strategy.train(BENCHMARK.train_stream[2])
        strategy.load(tmp_path)
        strategy.plugins.insert(0, Hooks(after_training_exp=fail))
        with pytest.raises(KeyboardInterrupt):
            strategy.train(BENCHMARK.train_stream[2])
        del strategy.plugins[0]
        strategy.train(BENCHMARK.train_stream[2])

    assert compare(BestPrompt, use, plugins=lambda: [*both_plugins(), *statistics()]).replays


def test_a_users_scheduler_and_a_plugin_between_epochs_take_effect():
    def warm_up(strategy):
        vars(strategy.model.options)["temperature"] += 1

    def use(strategy):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(strategy.optimizer, 0.9)
        own = LRSchedulerPlugin(scheduler, step_granularity="iteration")
        strategy.plugins[:0] = own, Hooks(after_training_epoch=warm_up), ReplayPlugin(8)
        strategy.train(BENCHMARK.train_stream[:2])

    assert compare(SinglePrompt, use, schedule="cosine").replays


class WarmsUp(SinglePrompt):
    def criterion(self):
        return super().criterion() + self.clock.train_iterations * self.mb_output.mean()


class ReadsBack(SinglePrompt):
    replayable = True

    def criterion(self):
        return super().criterion() * (2 if self.mb_output.sum() > 0 else 1)


def hook_the_head(strategy):
    strategy.model.head.register_forward_hook(
        lambda *call: call[2] * strategy.clock.train_iterations
    )


def cycle_the_momentum(strategy):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(strategy.optimizer, 0.01, total_steps=99)
    strategy.plugins.insert(0, LRSchedulerPlugin(scheduler, step_granularity="iteration"))


@pytest.mark.parametrize(
    ("method", "options", "change", "reason"),
    [
        (WarmsUp, {}, None, "WarmsUp runs code in it"),
        (ReadsBack, {}, None, "reads a value back"),
        (SinglePrompt, {"plugins": lambda: [LwFPlugin()]}, None, "LwFPlugin runs code"),
        (SinglePrompt, {"plugins": lambda: [Hooks(before_training_iteration=id)]}, None, "Hooks"),
        (SinglePrompt, {"optimizer": torch.optim.AdamW}, None, "fused=True"),
        (SinglePrompt, {}, hook_the_head, "Linear runs code"),
        (SinglePrompt, {}, cycle_the_momentum, "settings change"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_and_the_log_says_why_once(
    method, options, change, reason, caplog
):
    def use(strategy):
        caplog.clear()
        (change or id)(strategy)
        strategy.train(BENCHMARK.train_stream[:2])

    assert compare(method, use, augment=None, **options).replays == 0
    assert sum(reason in message for message in caplog.messages) == 1
    assert sum("it is short" in message for message in caplog.messages) == 1


def test_the_contract_catches_a_false_claim():
    class Claims(WarmsUp):
        replayable = True

    class Contract(MethodContract):
        method, depth = Claims, 5

    with pytest.raises(AssertionError, match="A Python value changes"):
        Contract().test_a_replayed_step_gives_the_same_weights()


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("method", [L2P, DualPrompt, BestPrompt, CLIPPrompt])
def test_a_real_graph_learns_what_eager_steps_do(method, compiles, caplog):
    losses, options = [], {"device": "cuda", "train_mb_size": 4, "train_epochs": 2}
    for own in ({}, {"cuda_graph": True, "compile": compiles}):
        torch.manual_seed(0)
        strategy = make(method, plugins=both_plugins(), optimizer=None, **options, **own)
        strategy.train(BENCHMARK.train_stream)
        logged = strategy.evaluator.get_all_metrics()
        losses.append([logged[name][1] for name in logged if name.startswith("Loss_Epoch")])
    assert [message for message in caplog.messages if "The training step" in message] == []
    assert_close(*losses, atol=1e-2, rtol=1e-2)


class RunsAgain(RecordedOperations):
    def record(self, run):
        self.recordings += 1
        run()
        return run


@pytest.mark.cuda
@pytest.mark.parametrize("method", [L2P, DualPrompt, BestPrompt, CLIPPrompt])
def test_on_cuda_the_watched_step_shows_no_obstacle(method):
    strategy = built(method, graphs := RunsAgain(), both_plugins, device="cuda", train_epochs=1)
    strategy.train(BENCHMARK.train_stream[:2])
    assert graphs.recordings == 1 + 2


@pytest.mark.cuda
def test_on_cuda_a_copy_from_the_host_is_an_obstacle(caplog):
    class Copies(SinglePrompt):
        replayable = True

        def criterion(self):
            return super().criterion() * torch.rand(1).to(self.device)

    built(Copies, graphs := RunsAgain(), device="cuda", augment=None).train(
        BENCHMARK.train_stream[0]
    )
    assert graphs.recordings == 0
    assert "the host" in caplog.text
