import os
import random

import numpy as np
import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.benchmarks.utils import concat_datasets
from torch.utils.data import DataLoader

from avl_prompts import gaussian_benchmark, load_images, split_benchmark
from avl_prompts.data.experiences import with_attributes
from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import Reading
from avl_prompts.data.wrappers import as_selection


@pytest.fixture(scope="module")
def digits():
    return load_images("digits", train_per_class=4, test_per_class=1)


def task(data, **options):
    return nc_benchmark(data.train, data.test, 2, task_labels=True, **options).train_stream[1]


def piece(experience):
    return next(iter(split_online_stream([experience], 7, seed=0)))


GATHERED = {
    "task": lambda data: task(data).dataset,
    "renumbered": lambda data: task(data, class_ids_from_zero_from_first_exp=True).dataset,
    "joined": lambda data: concat_datasets(
        [e.dataset for e in split_benchmark(data, 3).train_stream]
    ),
    "online": lambda data: piece(task(data)).dataset,
    "episode": lambda data: gaussian_benchmark(data.train, data.test).train_stream[3].dataset,
    "with attributes": lambda data: with_attributes(piece(task(data))).dataset,
    "evaluated": lambda data: task(data, train_transform=torch.bitwise_not).dataset.eval(),
}
BY_ITEM = {
    "transformed": lambda data: task(data, train_transform=torch.bitwise_not).dataset,
    "frozen": lambda data: task(data, train_transform=torch.neg).dataset.freeze_transforms(),
    "relabelled": lambda data: task(data).dataset.replace_current_transform_group((None, float)),
    "two sources": lambda data: task(data).dataset.concat(task(data.first_classes(4)).dataset),
}


@pytest.mark.parametrize("name", GATHERED | BY_ITEM)
def test_minibatches_equal_those_of_torchs_loader(digits, name):
    dataset = (GATHERED | BY_ITEM)[name](digits)
    assert (as_selection(dataset) is not None) == (name in GATHERED)
    ours, theirs = list(BatchLoader(dataset, 3)), list(DataLoader(dataset, 3))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def test_gathering_changes_neither_the_order_nor_the_random_state(digits):
    outcomes = []
    for transform in (None, torch.clone):
        torch.manual_seed(0)
        dataset = split_benchmark(digits, 1, transform=transform).train_stream[0].dataset
        batches = BatchLoader(dataset, 7, training=True, shuffle=True)
        outcomes.append([*batches, *batches, torch.get_rng_state()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_workers_load_a_task_but_not_each_piece_of_a_stream(digits):
    def processes(experience):
        batches = BatchLoader(experience.dataset.train(), 8, num_workers=1)
        return {process for batch in batches for process in batch[0].tolist()}

    whole = task(digits, train_transform=lambda image: os.getpid())
    assert processes(Reading().of(piece(whole))) == {os.getpid()}
    assert os.getpid() not in processes(Reading().of(whole))


def test_images_in_memory_need_no_workers(monkeypatch):
    dataset = split_benchmark(load_images("digits"), 1).train_stream[0].dataset
    monkeypatch.delattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter")
    assert sum(len(x) for x, *_ in BatchLoader(dataset, 64, num_workers=1)) == len(dataset) > 1024


def test_transforms_that_draw_from_any_generator_give_the_same_with_workers(digits):
    def draws(image):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])

    dataset, outcomes = task(digits, train_transform=draws).dataset, []
    for workers in (0, 2):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        batches = BatchLoader(dataset, 4, training=True, num_workers=workers)
        drawn = torch.cat([x for _ in range(2) for x, *_ in batches])
        outcomes.append([drawn, random.random(), np.random.rand()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(drawn.unique()) == drawn.numel()
