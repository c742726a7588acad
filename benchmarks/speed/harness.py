"""Time any Avalanche strategy through `train` and `eval`, on random images like CIFAR-100's."""

import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.training.plugins.evaluation import default_evaluator
from torch.utils.data import Dataset
from torchvision import transforms


@dataclass(frozen=True)
class Setup:
    architecture: str
    image_size: int
    device: str
    batch_size: int
    steps: int
    warm_steps: int
    workers: int

    @property
    def eval_batch_size(self) -> int:
        return 128 if self.device == "cuda" else self.batch_size


class RandomImages(Dataset):
    def __init__(self, count: int, classes: int, transform: Any = None) -> None:
        self.images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
        self.targets = [index % classes for index in range(count)]
        self.transform = transform or (lambda image: image)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index]), self.targets[index]


def stream(
    tasks: int, train: int, test: int, resize_to: int | None = None, classes_per_task: int = 2
) -> Any:
    """With `resize_to`, the loader crops and resizes each image, as the papers' code does."""
    steps: list[Any] = [None, None]
    if resize_to:
        crop = [transforms.RandomResizedCrop(resize_to), transforms.RandomHorizontalFlip()]
        steps = [
            transforms.Compose([transforms.ToPILImage(), *middle, transforms.ToTensor()])
            for middle in (crop, [transforms.Resize(resize_to)])
        ]
    sets = (
        RandomImages(tasks * count, tasks * classes_per_task, transform)
        for count, transform in zip((train, test), steps, strict=True)
    )
    return nc_benchmark(*sets, tasks, task_labels=False, shuffle=False)


def skim(strategy: Any, experiences: Any) -> None:
    """Train on two images of each, to reach a later task quickly."""
    for experience in experiences:
        experience.dataset = experience.dataset.subset([0, len(experience.dataset) - 1])
        strategy.train(experience)


def quiet_default_evaluator() -> Any:
    """Avalanche's default metrics, with nothing printed."""
    evaluator = default_evaluator()
    evaluator.loggers = [BaseLogger()]
    return evaluator


def now(device: Any) -> float:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib(device: str) -> float:
    """Of the GPU's memory, or else of the whole process."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (30 if sys.platform == "darwin" else 20)


class Stopwatch(SupervisedPlugin):
    """The seconds from the end of the warm-up steps to the end of the epoch."""

    def __init__(self, warm_steps: int) -> None:
        super().__init__()
        self.warm_steps = warm_steps
        self.start = self.seconds = 0.0

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_epoch_iterations + 1 == self.warm_steps:
            self.start = now(strategy.device)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds = now(strategy.device) - self.start


def throughput(
    strategy: Any, setup: Setup, resize: bool, earlier_tasks: int = 0
) -> dict[str, float]:
    """Images per second and peak memory, after `earlier_tasks` tasks of two images each."""
    images = (setup.warm_steps + setup.steps) * setup.batch_size
    tested = setup.eval_batch_size * (max(setup.steps // 4, 1))
    benchmark = stream(earlier_tasks + 1, images, tested, setup.image_size if resize else None)
    skim(strategy, benchmark.train_stream[:earlier_tasks])
    watch = Stopwatch(setup.warm_steps)
    strategy.plugins.insert(0, watch)
    strategy.train(benchmark.train_stream[earlier_tasks], num_workers=setup.workers)
    figures = {
        "train": setup.steps * setup.batch_size / watch.seconds,
        "train_gib": peak_gib(setup.device),
    }
    if setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    test = benchmark.test_stream[0]
    for _ in range(setup.warm_steps // 2):
        strategy.eval(test, num_workers=setup.workers)
    start = now(setup.device)
    strategy.eval(test, num_workers=setup.workers)
    seconds = now(setup.device) - start
    return figures | {"eval": tested / seconds, "eval_gib": peak_gib(setup.device)}
