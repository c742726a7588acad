"""A task-free benchmark in which classes fade in and out."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from avalanche.benchmarks import CLScenario, OnlineCLExperience
from avalanche.benchmarks.scenarios.generic_scenario import SequenceCLStream
from numpy.typing import NDArray

from avl_prompts.checks import check_counts, check_positive
from avl_prompts.data.benchmarks import split_classes, task_sizes, whole_training_set
from avl_prompts.data.catalogue import GAUSSIAN_EPOCHS, ClassOrder, shuffled

EPISODE_BATCHES = 5
_BATCH_SIZE = 128
_BATCHES_PER_CLASS = 10


def gaussian_benchmark(
    train: Any,
    test: Any,
    *,
    epochs: float = GAUSSIAN_EPOCHS,
    batch_size: int | None = None,
    sigma: float | None = None,
    test_groups: int = 1,
    class_order: ClassOrder | None = None,
    class_order_seed: int | None = None,
    seed: int = 0,
) -> "GaussianBenchmark":
    """A task-free benchmark in which each class fades in and out along a Gaussian curve.

    Each sub-experience of the training stream is one episode of five batches, which are drawn from
    the same classes. Shuffling within an episode changes nothing, so the schedule holds for any
    strategy and any loader option. On CIFAR-100, the defaults give the Gaussian schedule that L2P
    and the contrastive prompt were evaluated on: 1,000 batches of 128.

    Args:
        train: The training set, which may be any dataset that Avalanche's `nc_benchmark` takes.
        test: The test set.
        epochs: The stream's length, as a multiple of the number of training images.
        batch_size: By default 128, or less if that would leave under ten batches per class.
        sigma: The Gaussians' standard deviation, as a share of the stream's length. By default it
            is 0.05, or 1.5 times the distance between peaks if that is more, so that classes
            overlap.
        test_groups: The number of test experiences. Classes are grouped by when they peak.
        class_order: As for `split_benchmark`.
        class_order_seed: The seed that shuffles the order of the peaks, which is otherwise label
            order.
        seed: The seed of the episodes' classes and images.
    """
    check_positive(epochs=epochs, sigma=sigma)
    check_counts(batch_size=batch_size, test_groups=test_groups)
    if seed < 0:
        raise ValueError(f"seed must be at least 0, got {seed}")
    dataset, labels = whole_training_set(train, test)
    order = shuffled(labels, class_order_seed, class_order)
    sizes = task_sizes(len(order), test_groups)
    test_stream = split_classes(train, test, order, sizes, task_labels=False).test_stream
    images, classes = epochs * len(dataset), len(order)
    if batch_size is None:
        spread = round(images / (_BATCHES_PER_CLASS * classes))
        batch_size = min(_BATCH_SIZE, max(spread, 1))
    episodes = round(images / (EPISODE_BATCHES * batch_size))
    if episodes < 1:
        raise ValueError(
            f"A stream of {images:g} images does not fill an episode of {EPISODE_BATCHES} batches "
            f"of {batch_size}. Raise epochs or lower batch_size."
        )
    schedule = GaussianSchedule(classes, episodes, sigma or max(0.05, 1.5 / classes))
    return GaussianBenchmark(dataset, test_stream, order, schedule, batch_size, seed)


@dataclass(frozen=True)
class GaussianSchedule:
    """Decides which classes each episode holds.

    Classes peak at evenly spaced episodes. `sigma` is a share of the stream's length.
    """

    classes: int
    episodes: int
    sigma: float

    def log_heights(self, episode: int) -> NDArray[np.float64]:
        """The log of each class's Gaussian. A peak falls on an episode, so no class is missed."""
        peaks = (2 * np.arange(self.classes) + 1) * self.episodes // (2 * self.classes)
        return -0.5 * ((episode - peaks) / (self.sigma * self.episodes)) ** 2

    def draw(self, episode: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Draw an episode's classes, at least one, each with its height as the probability."""
        log_heights = self.log_heights(episode)
        heights = np.exp(log_heights)
        # Repeating empty draws could take for ever between narrow peaks. Drawing the first member
        # by its chance of being first, and the later ones freely, has the same distribution.
        with np.errstate(divide="ignore"):
            log_none_before = np.cumsum(np.log1p(-np.r_[0, heights[:-1]]))
        first = np.argmax(log_heights + log_none_before + rng.gumbel(size=self.classes))
        joins = rng.random(self.classes) < heights
        joins[:first], joins[first] = False, True
        return np.flatnonzero(joins)


class GaussianBenchmark(CLScenario):
    """What `gaussian_benchmark` returns. It has a `train_stream` and a `test_stream`.

    Attributes:
        batch_size (int): The `train_mb_size` to train with.
        classes_order (list[int]): The labels, in the order in which they peak.
    """

    def __init__(
        self,
        dataset: Any,
        test_stream: Any,
        classes_order: list[int],
        schedule: GaussianSchedule,
        batch_size: int,
        seed: int,
    ) -> None:
        self.classes_order = classes_order
        self.schedule = schedule
        self.batch_size = batch_size
        self.seed = seed
        self._dataset = dataset
        by_class = defaultdict(list)
        for index, label in enumerate(self._dataset.targets):
            by_class[int(label)].append(index)
        self._images = [by_class[label] for label in self.classes_order]
        super().__init__([_Episodes("train", self), test_stream])

    def episode(self, index: int) -> OnlineCLExperience:
        """Make an episode from the seed and its index, so that a stream need not be stored."""
        rng = np.random.default_rng([self.seed, index])
        classes = rng.choice(self.schedule.draw(index, rng), EPISODE_BATCHES * self.batch_size)
        indices = [self._images[c][rng.integers(len(self._images[c]))] for c in classes]
        return OnlineCLExperience(dataset=self._dataset.subset(indices), origin_experience=None)


class _Episodes(SequenceCLStream):
    def _full_length(self) -> int:
        return self.benchmark.schedule.episodes

    def _make_experience(self, experience_idx: int) -> OnlineCLExperience:
        return self.benchmark.episode(range(self._full_length())[experience_idx])
