"""How each scenario presents the data: what to train on, and what to evaluate afterwards.

Light to import. The streams, which need Avalanche, are imported when one is made.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from avl_prompts.data.images import ImageData
    from avl_prompts.experiments.settings import RunSettings
    from avl_prompts.training.base import Strategy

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


class ClassIncremental:
    """Whole tasks, one after another. The other scenarios say how they differ from it."""

    title = "class-incremental"
    phase_name = "task"
    has_tasks = True
    has_boundaries = True
    """Whether the strategy is told where a task ends."""
    has_task_labels = False
    single_pass = False
    defaults: ClassVar[Mapping[str, Any]] = {}
    """By flag, where they differ from the methods' own."""

    def benchmark(self, settings: "RunSettings", data: "ImageData") -> Any:
        from avl_prompts.data.streams import split_benchmark

        assert settings.tasks is not None
        order, labelled = settings.class_order_seed, self.has_task_labels
        return split_benchmark(data, settings.tasks, task_labels=labelled, class_order_seed=order)

    def batch_size(self, settings: "RunSettings", benchmark: Any) -> int | None:
        return settings.batch_size

    def plan(
        self, settings: "RunSettings", data: "ImageData", benchmark: Any, strategy: "Strategy"
    ) -> list[Phase]:
        if strategy.options.TAKES_WHOLE_STREAM:
            whole = ClassIncremental.benchmark(self, settings, data)
            steps = strategy.train_epochs * -(-len(data.train) // strategy.train_mb_size)
            return [Phase([whole.train_stream], steps, whole.test_stream, len(whole.test_stream))]
        phases = self._phases(settings, benchmark, strategy)
        if not settings.final_only:
            return phases
        pieces = [piece for phase in phases for piece in phase.pieces]
        return [replace(phases[-1], pieces=pieces, steps=sum(phase.steps for phase in phases))]

    def _phases(self, settings: "RunSettings", benchmark: Any, strategy: "Strategy") -> list[Phase]:
        epochs, size = 1 if self.single_pass else strategy.train_epochs, strategy.train_mb_size
        return [
            Phase(
                [self._presented(experience, size, settings.seed + task)],
                epochs * -(-len(experience.dataset) // size),
                benchmark.test_stream[: task + 1],
                task + 1,
            )
            for task, experience in enumerate(benchmark.train_stream)
        ]

    def _presented(self, experience: Any, batch_size: int, seed: int) -> Any:
        return experience


class TaskIncremental(ClassIncremental):
    title = "task-incremental"
    has_task_labels = True


class Online(ClassIncremental):
    title = "online"
    has_boundaries = False
    single_pass = True
    defaults: ClassVar[Mapping[str, Any]] = {"epochs": 1, "prompts.drift_limit": None}

    def _presented(self, experience: Any, batch_size: int, seed: int) -> Any:
        from avalanche.benchmarks import split_online_stream

        return split_online_stream([experience], _ONLINE_BATCHES * batch_size, seed=seed)


class TaskFree(ClassIncremental):
    title = "task-free"
    phase_name = "part"
    has_tasks = has_boundaries = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 2.56,  # As in the contrastive prompt's paper, and likewise the weights.
        "contrast.weight": 1.0,
        "contrast.previous_weight": 1.0,
        "prompts.drift_limit": None,
    }

    def benchmark(self, settings: "RunSettings", data: "ImageData") -> Any:
        from avl_prompts.data.gaussian import gaussian_benchmark

        assert settings.epochs is not None
        assert settings.tasks is not None
        benchmark: Any = gaussian_benchmark(
            data.train,
            data.test,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            test_groups=settings.tasks,
            class_order_seed=settings.class_order_seed,
            seed=settings.seed,
        )
        if (episodes := len(benchmark.train_stream)) < settings.tasks:
            raise ValueError(
                f"The stream has {episodes} episode(s), too few for {settings.tasks} evaluations. "
                "Lower --tasks or --batch-size, or raise --epochs."
            )
        return benchmark

    def batch_size(self, settings: "RunSettings", benchmark: Any) -> int:
        return benchmark.batch_size

    def _phases(self, settings: "RunSettings", benchmark: Any, strategy: "Strategy") -> list[Phase]:
        from avl_prompts.data.gaussian import EPISODE_BATCHES

        stream, parts, phases = benchmark.train_stream, len(benchmark.test_stream), []
        stride = max(settings.save_every // EPISODE_BATCHES, 1)
        for part, (a, b) in enumerate(pairwise(i * len(stream) // parts for i in range(parts + 1))):
            pieces = [stream[i : min(i + stride, b)] for i in range(a, b, stride)]
            phases.append(Phase(pieces, (b - a) * EPISODE_BATCHES, benchmark.test_stream, part + 1))
        return phases


SCENARIOS = {
    "class": ClassIncremental(),
    "task": TaskIncremental(),
    "online": Online(),
    "task-free": TaskFree(),
}
