"""The one way to put an experience's images through a model, outside its training steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from avalanche.benchmarks import CLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avl_prompts.backbones.hardware import to_device
from avl_prompts.backbones.memo import FeatureStore
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import prepare_for_eval
from avl_prompts.distributed import Shard
from avl_prompts.models.probing import evaluating
from avl_prompts.view import StrategyView


@dataclass(frozen=True)
class ImageSet:
    """Unaugmented images of an experience, to pass through a strategy's model.

    `PromptModel.read_experience` and `finish_experience` receive one, and a plugin gets one from
    `ImageSet.of_task(strategy)`. It has a length and can be sliced, as in `images[:256]`.

    Reading the images changes neither the model nor the run's batches and crops. Under torchrun the
    processes divide the current task's images among them, so all must take part.
    """

    strategy: StrategyView
    dataset: AvalancheDataset
    indices: Sequence[int]
    workers: int = 0
    is_task: bool = False

    @classmethod
    def of_task(cls, strategy: StrategyView, workers: int = 0) -> Self:
        """The images of the experience that is being trained on, in a random order."""
        dataset = strategy.experience.dataset
        seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed))
        return cls(strategy, dataset, order.tolist(), workers, is_task=True)

    @classmethod
    def of_test(cls, strategy: StrategyView, experience: CLExperience) -> Self:
        """The images of a test experience, in the order in which `strategy.eval` reads them."""
        dataset = prepare_for_eval(strategy, experience).dataset
        return cls(strategy, dataset, range(len(dataset)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, indices=self.indices[part])

    def batches(self) -> Iterator[tuple[Tensor, Tensor, Shard]]:
        """Yield this process's images and labels of each minibatch, on the device, and its `Shard`.

        The frozen backbone computes a minibatch's tokens and queries only once, and reuses the
        queries from an earlier pass over the task.
        """
        store = store_of(self.strategy)
        is_stored = self.is_task and self.dataset is store.task
        for indices, x, labels, shard in self._load():
            known = store.task_queries(indices) if is_stored else None
            with store.holding(x, None if known is None else shard.own(known)):
                yield x, labels, shard
                queries = store.held(x)
            if is_stored and known is None and queries is not None:
                store.add_task_queries(indices, shard.gather(queries))

    def map(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> Iterator[list[Tensor]]:
        """Yield a list for each minibatch: its labels, followed by the outputs of `compute`.

        Args:
            compute: Maps a batch of images to a list of tensors, each with one row per image. It
                runs in evaluation mode, without gradients.
        """
        for x, labels, shard in self.batches():
            with evaluating(self.strategy.model):
                outputs = compute(x)
            yield [shard.gather(rows) for rows in (labels, *outputs)]

    def collect(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Like `map`, but return one list whose tensors cover all the images."""
        return [torch.cat(parts) for parts in zip(*self.map(compute), strict=True)]

    def _load(self) -> Iterator[tuple[Sequence[int], Tensor, Tensor, Shard]]:
        if not self.indices:
            return
        strategy, dataset = self.strategy, self.dataset.subset(list(self.indices)).eval()
        size = max(strategy.eval_mb_size, strategy.train_mb_size)  # Avalanche's default is 1.
        loader = BatchLoader(dataset, size, sharded=self.is_task, num_workers=self.workers)
        for number, (x, labels, *_) in enumerate(loader):
            x, labels = (to_device(tensor, strategy.device) for tensor in (x, labels.long()))
            yield self.indices[number * size : (number + 1) * size], x, labels, loader.shard


def store_of(strategy: StrategyView) -> FeatureStore:
    """The store of the model's frozen backbone, or an empty one for a model that has none."""
    backbone = getattr(strategy.model, "backbone", None)
    return backbone.store if isinstance(backbone, FrozenViT) else FeatureStore()
