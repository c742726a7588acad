import math
from collections import Counter
from itertools import compress, product

import numpy as np
import pytest
import torch
from helpers import ACCURACY, Hooks, OwnModule, gaussian_colours, labelled, naive, tiny_vit
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from avl_prompts import SinglePrompt, gaussian_benchmark
from avl_prompts.data.gaussian import GaussianSchedule


def numbered(labels):
    """Image i is the number i."""
    return labelled(torch.arange(len(labels)), torch.as_tensor(labels))


def contents(stream):
    return [[int(x) for x, *_ in experience.dataset] for experience in stream]


def test_cifar100_gets_the_papers_stream():
    data = numbered(torch.arange(100).repeat(500))
    benchmark = gaussian_benchmark(data, data)
    assert (len(benchmark.train_stream), benchmark.batch_size) == (200, 128)
    assert len(benchmark.train_stream[-1].dataset) == 5 * 128
    assert [len(e.dataset) for e in benchmark.test_stream] == [50_000]
    for batch in (0, 15, 500, 995):
        expected = [math.exp(-((batch - (10 * c + 5)) ** 2) / (2 * 50**2)) for c in range(100)]
        assert np.exp(benchmark.schedule.log_heights(batch // 5)) == pytest.approx(expected)


def test_class_frequencies_along_the_stream_follow_the_gaussian():
    data, joined, images = numbered(torch.arange(100).repeat(10)), Counter(), Counter()
    for seed in range(5):
        benchmark = gaussian_benchmark(data, data, epochs=128, seed=seed)
        for episode, experience in enumerate(benchmark.train_stream):
            counts = Counter(experience.dataset.targets)
            for label in range(20, 80):  # Away from the ends, where fewer classes share a batch.
                offset = 5 * episode - (10 * label + 5)
                joined[offset] += label in counts
                images[offset] += counts[label]
    offsets = range(-200, 201, 5)
    heights = [math.exp(-(offset**2) / (2 * 50**2)) for offset in offsets]
    assert [joined[offset] / 300 for offset in offsets] == pytest.approx(heights, abs=0.09)
    shares = [images[offset] / images.total() for offset in offsets]
    assert shares == pytest.approx([height / sum(heights) for height in heights], abs=0.004)


def test_a_draw_is_distributed_as_if_empty_ones_were_repeated():
    schedule, rng = GaussianSchedule(classes=3, episodes=12, sigma=0.15), np.random.default_rng(0)
    heights = [math.exp(-((4 - peak) ** 2) / (2 * 1.8**2)) for peak in (2, 6, 10)]
    something = 1 - math.prod(1 - height for height in heights)
    drawn = Counter(tuple(schedule.draw(4, rng)) for _ in range(10_000))
    assert () not in drawn
    for joins in list(product([0, 1], repeat=3))[1:]:
        chance = math.prod(h if j else 1 - h for h, j in zip(heights, joins, strict=True))
        members = tuple(compress(range(3), joins))
        assert drawn[members] / 10_000 == pytest.approx(chance / something, abs=0.015)


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(1, 40), st.sampled_from([1e-6, 0.05, 3.0]))
def test_no_episode_is_empty_and_no_class_is_missed(classes, episodes, sigma):
    schedule, rng = GaussianSchedule(classes, episodes, sigma), np.random.default_rng(0)
    draws = [schedule.draw(episode, rng) for episode in range(episodes)]
    assert all(map(len, draws))
    assert set(np.concatenate(draws)) == set(range(classes))


def test_the_seed_alone_fixes_the_stream():
    data = numbered(torch.arange(6).repeat(20))
    state = torch.get_rng_state()
    first, again, other = (gaussian_benchmark(data, data, seed=s).train_stream for s in (1, 1, 2))
    assert contents(first) == contents(first) == contents(again) != contents(other)
    assert contents(first[3:5]) == contents(first)[3:5]
    assert contents([first[-1]]) == contents(first)[-1:]
    assert torch.equal(state, torch.get_rng_state())


def test_any_labels_in_any_order():
    labels = torch.tensor([3, 7, 8, 20]).repeat_interleave(torch.tensor([5, 50, 5, 20]))
    data = TensorDataset(torch.arange(len(labels)), labels)
    benchmark = gaussian_benchmark(data, data, sigma=0.01, class_order_seed=1, test_groups=2)
    order = benchmark.classes_order
    assert sorted(order) == [3, 7, 8, 20] != order
    peaks = [benchmark.train_stream[episode] for episode in (1, 3, 5, 7)]
    assert [set(e.dataset.targets) for e in peaks] == [{label} for label in order]
    assert all(y == labels[x] for e in peaks for x, y, _ in e.dataset)
    groups = [set(e.dataset.targets) for e in benchmark.test_stream]
    assert groups == [set(order[:2]), set(order[2:])]


@pytest.mark.parametrize(
    "build",
    [
        lambda hooks: SinglePrompt(**_bare(hooks)),
        lambda hooks: naive(OwnModule(), [hooks]),
    ],
    ids=["ours with its defaults", "Avalanche's Naive"],
)
def test_the_order_holds_without_any_argument(build):
    benchmark, seen = gaussian_colours(), []
    strategy = build(Hooks(before_forward=lambda s: seen.extend(s.mb_y.tolist())))
    strategy.train(benchmark.train_stream)
    size = 5 * benchmark.batch_size
    episodes = [sorted(seen[start : start + size]) for start in range(0, len(seen), size)]
    assert episodes == [sorted(e.dataset.targets) for e in benchmark.train_stream]
    assert ACCURACY in strategy.eval(benchmark.test_stream)


def _bare(hooks):
    return {"backbone": tiny_vit(), "num_classes": 6, "plugins": [hooks], "evaluator": None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"sigma": -1}, "sigma must be"),
        ({"batch_size": 500}, "does not fill an episode"),
        ({"test_groups": 7}, "Cannot split 6 classes"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        gaussian_colours(**options)


def test_a_test_class_that_training_lacks_is_named():
    with pytest.raises(ValueError, match=r"training lacks: \[2\]"):
        gaussian_benchmark(numbered([0, 1] * 20), numbered([0, 1, 2]))
