"""A run's scenario, as what to train on and what to evaluate afterwards."""

from dataclasses import dataclass, replace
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
    """Train on `pieces`, which are `steps` minibatches in all, and then evaluate on `test`.

    A run can be saved after any piece. `tasks` counts those that have been met by the end.
    """

    pieces: list[Any]
    steps: int
    test: Any
    tasks: int


@dataclass(frozen=True)
class Plan:
    phases: list[Phase]
    test_stream: Any
    batch_size: int
    phase_name: str


def make_plan(settings: RunSettings, data: ImageData) -> Plan:
    """`settings` must have been through `with_defaults`."""
    assert settings.tasks is not None
    epochs = settings.epochs or 0  # Zero-shot has neither epochs nor a batch size.
    if settings.scenario == "task-free":
        plan = _task_free_plan(settings, data, settings.tasks, epochs)
    else:
        plan = _task_plan(settings, data, settings.tasks, int(epochs), settings.batch_size or 1)
    if settings.method != "joint":
        return _with_one_evaluation(plan) if settings.final_only else plan
    benchmark = _split(settings, data, settings.tasks)
    steps = max(round(epochs), 1) * -(-len(data.train) // plan.batch_size)
    phase = Phase([benchmark.train_stream], steps, benchmark.test_stream, settings.tasks)
    return Plan([phase], benchmark.test_stream, plan.batch_size, "task")


def _with_one_evaluation(plan: Plan) -> Plan:
    pieces = [piece for phase in plan.phases for piece in phase.pieces]
    steps = sum(phase.steps for phase in plan.phases)
    whole = replace(plan.phases[-1], pieces=pieces, steps=steps)
    return replace(plan, phases=[whole])


def _split(settings: RunSettings, data: ImageData, tasks: int) -> Any:
    labelled, seed = settings.scenario == "task", settings.class_order_seed
    return split_benchmark(data, tasks, task_labels=labelled, class_order_seed=seed)


def _task_plan(
    settings: RunSettings, data: ImageData, tasks: int, epochs: int, batch_size: int
) -> Plan:
    benchmark, phases = _split(settings, data, tasks), []
    for task, experience in enumerate(benchmark.train_stream):
        steps = epochs * -(-len(experience.dataset) // batch_size)
        if settings.scenario == "online":
            size, seed = _ONLINE_BATCHES * batch_size, settings.seed + task
            experience = split_online_stream([experience], size, seed=seed)
        phases.append(Phase([experience], steps, benchmark.test_stream[: task + 1], task + 1))
    return Plan(phases, benchmark.test_stream, batch_size, "task")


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
    phases, stride = [], max(settings.save_every // EPISODE_BATCHES, 1)
    for part, (a, b) in enumerate(pairwise(i * episodes // parts for i in range(parts + 1))):
        pieces = [benchmark.train_stream[i : min(i + stride, b)] for i in range(a, b, stride)]
        phases.append(Phase(pieces, (b - a) * EPISODE_BATCHES, benchmark.test_stream, part + 1))
    return Plan(phases, benchmark.test_stream, benchmark.batch_size, "part")
