"""Training without task boundaries."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import CLStream, OnlineCLExperience, split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import ReplayPlugin
from helpers import (
    ACCURACY,
    FORGETTING,
    Hooks,
    OwnModule,
    both_plugins,
    colour_benchmark,
    colour_images,
    gaussian_colours,
    images_of,
    make,
    naive,
    same_weights,
    tiny_vit,
    weights_of,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from avl_prompts import (
    L2P,
    DualPrompt,
    GradientProjectionPlugin,
    SinglePrompt,
)


def bare_stream(images, labels, size):
    """Images and labels alone: no task label, class list, targets or origin."""
    pieces = (
        OnlineCLExperience(dataset=AvalancheDataset([TensorDataset(x, y)]), origin_experience=None)
        for x, y in zip(images.split(size), labels.split(size), strict=True)
    )
    return CLStream("train", pieces)


def stream_of(labels, size):
    images, _ = colour_images(per_class=1)
    return bare_stream(images[torch.tensor(labels) % 6], torch.tensor(labels), size)


@pytest.mark.parametrize("method", [L2P, SinglePrompt])
def test_learns_the_gaussian_stream_with_both_plugins(method):
    benchmark, plugins = (
        gaussian_colours(epochs=10, batch_size=10),
        both_plugins(consolidate_every=25),
    )
    strategy = make(method, plugins=plugins, lr=0.01, train_mb_size=10)
    strategy.train(benchmark.train_stream)
    metrics = strategy.eval(benchmark.test_stream)
    assert metrics[ACCURACY] > 0.6  # Chance is 1/6.
    assert FORGETTING not in metrics
    assert [plugin.consolidations for plugin in plugins] == [120 // 25] * 2
    history = strategy.evaluator.get_all_metrics()
    assert history["Loss_Contrast"][0] == [50, 75, 100]
    assert history["Loss_Previous"][0] == [75, 100]


@pytest.mark.parametrize("method", [L2P, SinglePrompt])
def test_only_the_sequence_of_minibatches_matters(method):
    """Not tasks, their labels, the cuts between sub-experiences, or the calls of `train`."""
    tasks = colour_benchmark(task_labels=True).train_stream
    images = torch.cat([images_of(experience) for experience in tasks])
    labels = torch.tensor([label for experience in tasks for label in experience.dataset.targets])
    outcomes = []
    for calls in (
        [split_online_stream(tasks, 8, shuffle=False, access_task_boundaries=True)],
        split_online_stream(tasks, 4, shuffle=False),
        [bare_stream(images, labels, 12)],
        [(piece for piece in bare_stream(images, labels, 48))],
    ):
        torch.manual_seed(3)
        strategy = make(
            method,
            plugins=both_plugins(consolidate_every=5),
            train_mb_size=4,
            augment=None,
            lr=0.05,
        )
        for call in calls:
            strategy.train(call, shuffle=False)
        assert {int(state["step"]) for state in strategy.optimizer.state.values()} == {12, 12 - 5}
        outcomes.append(weights_of(strategy.model))
    assert all(same_weights(outcomes[0], other) for other in outcomes[1:])


def test_one_pass_unless_more_are_asked_for():
    stream = colour_benchmark().train_stream
    for epochs, online_steps, task_steps in ((None, 2, 40), (3, 6, 6)):
        strategy = make(SinglePrompt, train_epochs=epochs)
        strategy.train(split_online_stream(stream[:1], 8))
        assert strategy.clock.train_iterations == online_steps
        strategy.train(stream[1])
        assert strategy.clock.train_iterations == online_steps + task_steps


@pytest.mark.parametrize(
    ("window", "rivals"),
    [
        (1, [range(6), [0, 1], [2, 3], [2, 3], [2, 4], [0, 5]]),
        (3, [range(6), [0, 1], [0, 1, 2, 3], [0, 1, 2, 3], [2, 3, 4], [0, 2, 4, 5]]),
    ],
)
def test_the_loss_covers_the_classes_of_recent_minibatches(window, rivals):
    def check(strategy):
        classes = list(rivals[strategy.clock.train_iterations])
        labels = torch.tensor([classes.index(label) for label in strategy.mb_y.tolist()])
        assert_close(strategy.loss[0], F.cross_entropy(strategy.mb_output[:, classes], labels))

    hooks = Hooks(before_backward=check)
    strategy = make(SinglePrompt, plugins=[hooks], train_mb_size=2, recent_batches=window)
    strategy.train(stream_of([0, 0, 0, 1, 2, 3, 2, 2, 4, 4, 5, 0], 2))
    assert strategy.clock.train_iterations == 6


def test_evaluation_ranks_the_classes_seen_in_tasks_and_streams():
    ranked = []
    hooks = Hooks(after_eval_iteration=lambda s: ranked.append(s.mb_output[0].isfinite().tolist()))
    strategy, benchmark = make(SinglePrompt, plugins=[hooks]), colour_benchmark()
    for lesson in (stream_of([2, 5], 2), benchmark.train_stream[0], stream_of([3], 1)):
        strategy.train(lesson)
        strategy.eval(benchmark.test_stream[0])
    assert ranked == [[0, 0, 1, 0, 0, 1], [1, 1, 1, 0, 0, 1], [1, 1, 1, 1, 0, 1]]


def test_projection_protects_the_minibatches_of_earlier_stages():
    plugin, model = GradientProjectionPlugin(1.0, consolidate_every=3), OwnModule()
    images, labels = colour_images()
    strategy = naive(model, [plugin])
    strategy.train(bare_stream(images[:24], labels[:24], 8))
    before = model.prompt.detach().clone()
    strategy.train(bare_stream(images[24:], labels[24:], 8))
    moved = (images.flatten(1) / 255 @ (model.prompt - before).T).norm(dim=1)
    assert moved[:24].max() < 1e-3 * moved[24:].min()


def test_projection_reads_about_num_samples_of_a_stage():
    class Counting(OwnModule):
        def prompt_activations(self, x):
            read.append((strategy.clock.train_iterations, len(x)))
            return super().prompt_activations(x)

    read, plugin = [], GradientProjectionPlugin(num_samples=6, consolidate_every=12)
    strategy = naive(Counting(), [plugin], train_mb_size=2)
    strategy.train(bare_stream(*colour_images(), 2))
    assert read[1:] == [(step, 2) for step in (3, 7, 11, 15, 19, 23)]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"eval_every": 25, "peval_mode": "iteration"}, [24, 49]),
        ({"eval_every": 4}, [20, 40, 60]),
    ],
)
@pytest.mark.parametrize("one_call", [True, False])
def test_eval_every_counts_along_the_stream(options, steps, one_call):
    benchmark = gaussian_colours(test_groups=2)
    strategy = make(SinglePrompt, train_mb_size=benchmark.batch_size, **options)
    for call in [benchmark.train_stream] if one_call else benchmark.train_stream:
        strategy.train(call, eval_streams=[benchmark.test_stream])
    history = strategy.evaluator.get_all_metrics()
    assert history[ACCURACY][0] == steps
    assert len(history["Top1_Acc_Stream/eval_phase/test_stream/Task000"][0]) == len(steps) + 1
    assert not [name for name in history if "Forgetting" in name]


def test_task_free_accuracy_is_that_of_the_whole_test_set():
    benchmark, strategy = gaussian_colours(test_groups=4), make(SinglePrompt, lr=0.01)
    strategy.train(benchmark.train_stream[:2])
    assert ACCURACY not in strategy.eval(benchmark.test_stream[:3])
    metrics = strategy.eval(benchmark.test_stream[3])
    seen = sorted({y for e in benchmark.train_stream[:2] for y in e.dataset.targets})
    images, labels = colour_images(seed=1)
    predicted = torch.tensor(seen)[strategy.model(images)[:, seen].argmax(dim=1)]
    assert 0 < metrics[ACCURACY] == pytest.approx((predicted == labels).float().mean().item())
    strategy.train(benchmark.train_stream[2])
    assert ACCURACY not in strategy.eval(benchmark.test_stream[3])


def test_a_split_stream_has_forgetting_only_if_each_tasks_end_was_evaluated():
    benchmark = colour_benchmark()
    pieces = list(split_online_stream(benchmark.train_stream, 8, seed=0))
    strategy, rows = make(SinglePrompt, lr=0.05), []
    for task in range(3):
        strategy.train(pieces[2 * task : 2 * task + 2])
        metrics = strategy.eval(benchmark.test_stream)
        prefix = "Top1_Acc_Exp/eval_phase/test_stream/Task000/Exp00"
        rows.append([metrics[f"{prefix}{i}"] for i in range(3)])
    assert metrics[ACCURACY] == pytest.approx(sum(rows[2]) / 3)
    drops = max(rows[0][0], rows[1][0]) - rows[2][0] + rows[1][1] - rows[2][1]
    assert metrics[FORGETTING] == pytest.approx(drops / 2)

    strategy = make(SinglePrompt)
    for part in (pieces[:1], pieces[1:3], pieces[3:]):
        strategy.train(part)
        metrics = strategy.eval(benchmark.test_stream)
        assert ACCURACY in metrics
        assert FORGETTING not in metrics
    metrics = strategy.eval(split_online_stream(benchmark.test_stream, 4))
    assert not [name for name in metrics if name.startswith("Average")]


def test_replay_works_online():
    sizes = []
    hooks = Hooks(before_forward=lambda s: sizes.append(len(s.mb_y)))
    strategy = make(
        SinglePrompt, plugins=[ReplayPlugin(mem_size=8), hooks, *both_plugins(consolidate_every=2)]
    )
    strategy.train(split_online_stream(colour_benchmark().train_stream, 8))
    assert sizes == [8] + [16] * 5


@pytest.mark.parametrize("method", [L2P, SinglePrompt])
def test_work_and_tensors_do_not_grow_along_a_stream(method):
    class Count(TorchDispatchMode):
        operators = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operators += 1
            return func(*args, **kwargs or {})

    def measure(episode):
        with Count() as count:
            strategy.train(episode)
        gc.collect()
        return count.operators, sum(type(o) is torch.Tensor for o in gc.get_objects())

    stream = gaussian_colours(epochs=5, batch_size=2).train_stream
    strategy = make(
        method, backbone=tiny_vit(), plugins=both_plugins(consolidate_every=5), train_mb_size=2
    )
    strategy.train(stream[:5])
    early, passed = measure(stream[5]), []
    watcher = Hooks(before_training_exp=lambda s: passed.append(weakref.ref(s.experience)))
    alive = Hooks(after_training_exp=lambda s: most.append(sum(e() is not None for e in passed)))
    most, strategy.plugins[:0] = [], [watcher, alive]
    strategy.train(stream[6:-1])
    del strategy.plugins[:2]
    assert len(stream) == 60
    assert measure(stream[-1]) == early
    assert max(most) <= 2


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (DualPrompt, {}, "DualPrompt needs task boundaries"),
        (L2P, {"diversify": True}, "diversify=True needs task boundaries"),
        (SinglePrompt, {"scenario": "task"}, "scenario='task' needs task boundaries"),
        (SinglePrompt, {"eval_every": 1}, "eval_every needs"),
    ],
)
def test_what_cannot_work_online_is_refused(method, options, message):
    strategy = make(method, **options)
    with pytest.raises(ValueError, match=message):
        strategy.train(gaussian_colours().train_stream)
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize("label", [6, -1])
def test_a_bad_label_stops_the_stream_before_its_step(label):
    strategy = make(SinglePrompt)
    with pytest.raises(ValueError, match=rf"labels \[{label}\], but num_classes=6"):
        strategy.train(stream_of([0, 1, 2, label], 2))
    assert strategy.clock.train_iterations == 1


def test_tasks_and_streams_cannot_share_a_call():
    task, piece = colour_benchmark().train_stream[0], gaussian_colours().train_stream[0]
    for experiences in ([task, piece], [piece, task]):
        with pytest.raises(ValueError, match="separate calls"):
            make(SinglePrompt).train(experiences)
