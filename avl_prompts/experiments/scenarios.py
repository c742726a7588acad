"""A run's scenario, as what to train on and what to evaluate afterwards."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from avalanche.benchmarks import split_online_stream

from avl_prompts.data.gaussian import EPISODE_BATCHES, gaussian_benchmark
from avl_prompts.data.images import ImageData
from avl_prompts.data.streams import split_benchmark
from avl_prompts.experiments.settings import RunSettings

# Per sub-experience, which is how often the training loss is logged.
_ONLINE_BATCHES = 20


@dataclass(frozen=True)
class Phase:
    """Train on `train`, which is `steps` minibatches, and then evaluate on `test`."""

    train: Any
    steps: int
    test: Any


@dataclass(frozen=True)
class Plan:
    phases: list[Phase]
    test_stream: Any
    batch_size: int
    phase_name: str


def make_plan(settings: RunSettings, data: ImageData) -> Plan:
    """`settings` must have been through `with_defaults`."""
    assert settings.tasks is not None
    assert settings.epochs is not None
    if settings.scenario == "task-free":
        return _task_free_plan(settings, data, settings.tasks, settings.epochs)
    assert settings.batch_size is not None
    benchmark = split_benchmark(
        data,
        settings.tasks,
        task_labels=settings.scenario == "task",
        class_order_seed=settings.class_order_seed,
    )
    phases = []
    for task, experience in enumerate(benchmark.train_stream):
        steps = int(settings.epochs) * -(-len(experience.dataset) // settings.batch_size)
        if settings.scenario == "online":
            size, seed = _ONLINE_BATCHES * settings.batch_size, settings.seed + task
            experience = split_online_stream([experience], size, seed=seed)
        phases.append(Phase(experience, steps, benchmark.test_stream[: task + 1]))
    return Plan(phases, benchmark.test_stream, settings.batch_size, "task")


def _task_free_plan(settings: RunSettings, data: ImageData, parts: int, epochs: float) -> Plan:
    benchmark: Any = gaussian_benchmark(
        data.train,
        data.test,
        epochs=epochs,
        batch_size=settings.batch_size,
        test_groups=parts,
        class_order_seed=settings.class_order_seed,
        seed=settings.seed,
    )
    episodes = len(benchmark.train_stream)
    if episodes < parts:
        raise ValueError(
            f"The stream has {episodes} episode(s), too few for {parts} evaluations. "
            "Lower --tasks or --batch-size, or raise --epochs."
        )
    phases = [
        Phase(benchmark.train_stream[a:b], (b - a) * EPISODE_BATCHES, benchmark.test_stream)
        for a, b in pairwise(part * episodes // parts for part in range(parts + 1))
    ]
    return Plan(phases, benchmark.test_stream, benchmark.batch_size, "part")
