"""Minibatches that are the same for any number of loader workers and of processes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from avl_prompts import distributed
from avl_prompts.distributed import Shard


class BatchLoader(DataLoader):
    """Yields this rank's rows of each minibatch, which `shard` then describes.

    Only a `training` loader draws from the global random state, so evaluating never alters
    training. Without `sharded`, every rank gets whole minibatches.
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
        self.shard = Shard()
        self._training = training
        self._place = (distributed.rank(), distributed.world_size()) if sharded else (0, 1)
        order = RandomSampler(dataset) if shuffle else range(len(dataset))
        self._batches = BatchSampler(order, batch_size, drop_last)
        self._epoch: list[Any] = [None] * len(self._batches)
        super().__init__(
            _Seeded(dataset),
            batch_sampler=self._epoch,
            collate_fn=dataset.collate_fn,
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
        for self.shard, batch in zip(shards, super().__iter__(), strict=True):
            yield batch


class _Seeded(Dataset):
    """A dataset's own random transforms draw from the epoch's seed and the image's index."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, keys: list[tuple[int, int]]) -> list[Any]:
        state = torch.get_rng_state()
        try:
            return [self._item(*key) for key in keys]
        finally:
            torch.set_rng_state(state)

    def _item(self, seed: int, index: int) -> Any:
        torch.default_generator.manual_seed(seed + index)
        return self.dataset[index]
