"""The one way to put an experience's images through a model, outside its training steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from avalanche.benchmarks import CLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avl_prompts.backbones.hardware import to_device
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import prepare_for_eval
from avl_prompts.distributed import Shard
from avl_prompts.models.probing import evaluating
from avl_prompts.models.versions import Version
from avl_prompts.view import StrategyView


class Drift(NamedTuple):
    """The labels of a task's first images, and their features under two versions of the model."""

    before: Version
    after: Version
    labels: Tensor
    old: Tensor
    new: Tensor


@dataclass
class TaskMemo:
    """What one pass over a task's unaugmented images has computed, for the later ones."""

    drift: Drift | None = None
    known: set[int] = field(default_factory=set)
    """The images whose rows of `_queries` are filled."""
    _queries: Tensor | None = None

    def queries(self, indices: Sequence[int]) -> Tensor | None:
        if self._queries is None or not self.known.issuperset(indices):
            return None
        return self._queries[to_device(torch.tensor(indices), self._queries.device)]

    def add_queries(self, indices: Sequence[int], queries: Tensor, total: int) -> None:
        if self._queries is None:
            self._queries = queries.new_zeros(total, queries.shape[1])
        self._queries[to_device(torch.tensor(indices), queries.device)] = queries
        self.known.update(indices)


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
    memo: TaskMemo | None = None

    @classmethod
    def of_task(cls, strategy: StrategyView, workers: int = 0) -> Self:
        """The images of the experience that is being trained on, in a random order."""
        dataset = strategy.experience.dataset
        seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed))
        return cls(strategy, dataset, order.tolist(), workers, memo_of(strategy))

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
        backbone, memo = getattr(self.strategy.model, "backbone", None), self.memo
        for indices, x, labels, shard in self._load():
            if not isinstance(backbone, FrozenViT):
                yield x, labels, shard
                continue
            known = None if memo is None else memo.queries(indices)
            with backbone.holding(x, None if known is None else shard.own(known)):
                yield x, labels, shard
                queries = backbone.held_query(x)
            if memo is not None and known is None and queries is not None:
                memo.add_queries(indices, shard.gather(queries), len(self.dataset))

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
        loader = BatchLoader(dataset, size, sharded=self.memo is not None, num_workers=self.workers)
        for number, (x, labels, *_) in enumerate(loader):
            x, labels = (to_device(tensor, strategy.device) for tensor in (x, labels.long()))
            yield self.indices[number * size : (number + 1) * size], x, labels, loader.shard


def memo_of(strategy: StrategyView) -> TaskMemo:
    """Our prompt strategies keep one for each task. With any other, each pass has its own."""
    return getattr(strategy, "task_memo", None) or TaskMemo()
