"""Minibatches that are the same for any number of loader workers and of processes."""

import random
from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, get_worker_info

from avl_prompts import distributed
from avl_prompts.data.wrappers import Selection, as_selection
from avl_prompts.distributed import Shard
from avl_prompts.snapshot import preserving_random_state

_WORTH_WORKERS = 1024  # For fewer images, starting worker processes costs more than it saves.


def as_stream_piece(dataset: Any) -> Any:
    """Copy a dataset, and mark it as one of a stream's many pieces for `BatchLoader`."""
    dataset = copy(dataset)
    dataset.is_stream_piece = True
    return dataset


class BatchLoader(DataLoader):
    """Yields this rank's rows of each minibatch, and describes them in `shard`.

    Only a `training` loader draws from the global random state, so evaluating never alters
    training. Without `sharded`, every rank gets whole minibatches.

    The `num_workers` processes start only if they save time. They do not start for a short piece of
    a stream, or for `Images` with few files left to decode, which threads then decode.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        training: bool = False,
        sharded: bool = True,
        shuffle: bool = False,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        self.source = dataset
        self.shard = Shard()
        self.indices: list[int] = []
        """The indices in `source` of the images that were last yielded."""
        self._training = training
        self._place = (distributed.rank(), distributed.world_size()) if sharded else (0, 1)
        order = RandomSampler(dataset) if shuffle else range(len(dataset))
        self._batches = BatchSampler(order, batch_size, drop_last)
        self._epoch: list[Any] = [None] * len(self._batches)
        self._workers = options.get("num_workers", 0)
        self._is_stream_piece = getattr(dataset, "is_stream_piece", False)
        self._selection = selection = as_selection(dataset)
        super().__init__(
            _SeededDataset(dataset)
            if selection is None
            else _BatchedDataset(selection, self._workers),
            batch_sampler=self._epoch,
            collate_fn=dataset.collate_fn if selection is None else list,
            generator=torch.Generator(),
            **options,
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        seed = 0
        if self._training:
            distributed.share_random_state()
            seed = int(torch.empty((), dtype=torch.int64).random_())
        assert self.generator is not None
        self.generator.manual_seed(seed)
        shards = []
        for number, indices in enumerate(self._batches):
            shards.append(Shard(len(indices), *self._place))
            self._epoch[number] = [(seed, indices[row]) for row in shards[-1].rows or [0]]
        self.num_workers = self._workers if self._workers and self._gains_from_workers() else 0
        for shard, keys, batch in zip(shards, self._epoch, super().__iter__(), strict=True):
            self.shard, self.indices = shard, [index for _, index in keys]
            yield batch

    def _gains_from_workers(self) -> bool:
        indices = [index for batch in self._epoch for _, index in batch]
        if self._selection is not None:
            return self._selection.count_undecoded(indices) >= _WORTH_WORKERS
        return not self._is_stream_piece or len(indices) >= _WORTH_WORKERS


class _BatchedDataset(Dataset):
    """Reads a whole minibatch at once. No transform runs, so no seed is needed."""

    def __init__(self, selection: Selection, threads: int) -> None:
        self.selection = selection
        self.threads = threads

    def __len__(self) -> int:
        return len(self.selection.rows)

    def __getitems__(self, keys: list[tuple[int, int]]) -> list[Any]:
        threads = self.threads if get_worker_info() is None else 0
        return self.selection.minibatch([index for _, index in keys], threads)


class _SeededDataset(Dataset):
    """Seeds a dataset's random transforms from the epoch's seed and each image's index."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, keys: list[tuple[int, int]]) -> list[Any]:
        with preserving_random_state():
            return [self._item(*key) for key in keys]

    def _item(self, seed: int, index: int) -> Any:
        torch.default_generator.manual_seed(seed + index)
        random.seed(seed + index)
        np.random.seed(random.getrandbits(32))  # The same seed would repeat torch's draws.
        return self.dataset[index]
