"""What plugins, metrics and analyses know of a strategy, and their one way to read its images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from avalanche.benchmarks import CLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from avl_prompts.data.loader import BatchLoader
from avl_prompts.data.reader import as_evaluated
from avl_prompts.distributed import Shard
from avl_prompts.models.probing import evaluating


class Clock(Protocol):
    train_iterations: int
    train_exp_counter: int
    train_exp_epochs: int
    train_exp_iterations: int


class StrategyView(Protocol):
    """Any of Avalanche's supervised strategies has these, and so has each of ours."""

    model: nn.Module
    optimizer: Optimizer
    device: torch.device
    clock: Clock
    plugins: list[Any]
    evaluator: EvaluationPlugin
    experience: CLExperience
    current_eval_stream: Sequence[CLExperience]
    dataloader: DataLoader
    train_mb_size: int
    eval_mb_size: int
    train_epochs: int
    mb_x: Tensor
    mb_y: Tensor
    mb_output: Tensor
    loss: Tensor

    def forward(self) -> Tensor: ...


@dataclass(frozen=True)
class ImageSet:
    """Some unaugmented images of an experience, to put through a strategy's model.

    Reading them leaves the model and the run's batches and crops as they are. If they are
    `shared`, the processes of torchrun divide the work, and all must take part.
    """

    strategy: StrategyView
    dataset: AvalancheDataset
    indices: Sequence[int]
    batch_size: int
    workers: int = 0
    shared: bool = False

    @classmethod
    def of_task(cls, strategy: StrategyView, workers: int = 0) -> Self:
        """Those of the experience in training, in a random order."""
        dataset = strategy.experience.dataset
        seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed))
        return cls(strategy, dataset, order.tolist(), strategy.train_mb_size, workers, shared=True)

    @classmethod
    def of_test(cls, strategy: StrategyView, experience: CLExperience) -> Self:
        """In their order, as `strategy.eval` would read them."""
        dataset = as_evaluated(strategy, experience).dataset
        return cls(strategy, dataset, range(len(dataset)), strategy.eval_mb_size)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, indices=self.indices[part])

    def batches(self) -> Iterator[tuple[Tensor, Tensor, Shard]]:
        """This process's images of each minibatch and their labels, on the device."""
        if not self.indices:
            return
        dataset, device = self.dataset.subset(list(self.indices)).eval(), self.strategy.device
        loader = BatchLoader(
            dataset, self.batch_size, sharded=self.shared, num_workers=self.workers
        )
        for x, labels, *_ in loader:
            yield x.to(device), labels.to(device).long(), loader.shard

    def map(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> Iterator[list[Tensor]]:
        """Per minibatch, its labels and then what `compute` returns, which has a row per image."""
        for x, labels, shard in self.batches():
            with evaluating(self.strategy.model):
                outputs = compute(x)
            yield [shard.gather(rows) for rows in (labels, *outputs)]

    def collect(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """The same for all images at once."""
        return [torch.cat(parts) for parts in zip(*self.map(compute), strict=True)]
