"""Si-Blurry, a task-free benchmark whose hidden tasks have random sizes and share classes."""

from itertools import pairwise
from typing import Any

import numpy as np
from avalanche.benchmarks import CLScenario, EagerCLStream, OnlineCLExperience
from numpy.typing import NDArray

from avl_prompts.checks import check_counts, check_non_negative
from avl_prompts.data.benchmarks import split_classes, whole_training_set
from avl_prompts.data.catalogue import ANYTIME_IMAGES


def si_blurry_benchmark(
    train: Any,
    test: Any,
    *,
    tasks: int = 5,
    disjoint_share: float = 0.5,
    blurry_share: float = 0.1,
    seed: int = 0,
) -> Any:
    """The Si-Blurry stream, which shows every training image once. Train in batches of 64.

    A sub-experience ends after every 1,000 images, where `AnytimeAccuracy` needs an evaluation, and
    where a hidden task ends.

    Moon et al., [Online Class Incremental Learning on Stochastic Blurry Task Boundary via Mask and
    Visual Prompt Tuning](https://arxiv.org/abs/2308.09303), ICCV 2023.

    Args:
        train: The training set, which may be any dataset that Avalanche's `nc_benchmark` takes.
        test: The test set.
        tasks: The number of hidden tasks. Some may be empty.
        disjoint_share: The share of the classes whose images all stay in one task.
        blurry_share: The share of the other classes' images that are dealt out again.
        seed: The seed of the whole stream.

    Returns:
        A benchmark with a `train_stream`, a `test_stream` of one experience, and `task_sizes`,
        which has the number of images in each hidden task.
    """
    check_counts(tasks=tasks)
    check_non_negative(seed=seed, disjoint_share=disjoint_share, blurry_share=blurry_share)
    if max(disjoint_share, blurry_share) > 1:
        raise ValueError("disjoint_share and blurry_share must be at most 1")
    dataset, classes = whole_training_set(train, test)
    test_stream = split_classes(train, test, classes, [len(classes)], task_labels=False).test_stream
    labels = np.array([int(label) for label in dataset.targets])
    parts = _deal(labels, tasks, disjoint_share, blurry_share, np.random.default_rng(seed))
    order, ends = np.concatenate(parts).tolist(), np.cumsum([len(part) for part in parts])
    cuts = sorted({*range(0, len(order), ANYTIME_IMAGES), *ends.tolist()})
    pieces = [
        OnlineCLExperience(dataset=dataset.subset(order[start:end]), origin_experience=None)
        for start, end in pairwise(cuts)
    ]
    benchmark: Any = CLScenario([EagerCLStream("train", pieces), test_stream])
    benchmark.task_sizes = [len(part) for part in parts]
    return benchmark


def _deal(
    labels: NDArray[Any], tasks: int, disjoint: float, blurry: float, rng: np.random.Generator
) -> list[NDArray[np.intp]]:
    """Return the indices of each task's images, in the order of the stream."""

    def cuts(count: int) -> NDArray[np.int64]:
        return np.sort(rng.integers(count, size=tasks - 1, endpoint=True))

    def images_by_task(classes: NDArray[Any]) -> list[NDArray[np.intp]]:
        parts = np.split(classes, cuts(len(classes)))
        return [rng.permutation(np.flatnonzero(np.isin(labels, part))) for part in parts]

    classes = rng.permutation(np.unique(labels))
    fixed, loose = map(images_by_task, np.split(classes, [round(disjoint * len(classes))]))
    total = round(blurry * sum(map(len, loose)))
    edges = cuts(total)
    quotas = np.diff(edges, prepend=0, append=total)
    pool = np.concatenate([own[:quota] for own, quota in zip(loose, quotas, strict=True)])
    dealt = np.split(rng.permutation(pool), edges)  # It is short if a task had less than its quota.
    return [
        rng.permutation(np.concatenate([fixed[i], loose[i][quotas[i] :], dealt[i]]))
        for i in range(tasks)
    ]
