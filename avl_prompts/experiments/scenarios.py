"""How each scenario presents the data: what to train on, and what to evaluate afterwards.

Imports no torch. The streams, which need Avalanche, are imported when one is made.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from avl_prompts.config.baselines import BiCOptions, ICaRLOptions
from avl_prompts.config.options import as_typed
from avl_prompts.data.catalogue import ANYTIME_IMAGES, DATASET_NAMES, GAUSSIAN_EPOCHS

if TYPE_CHECKING:
    from avl_prompts.data.images import ImageData
    from avl_prompts.experiments.config import RunConfig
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
    has_a_auc = False
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ from the methods' own, by flag."""
    has_domains = False
    shuffles = "class"
    """What `--class-order-seed` shuffles."""
    refused: tuple[str, ...] = ("domains",)
    """The flags that have no meaning here."""

    def check(self, config: "RunConfig") -> None:
        """Refuse what can be told before anything is loaded."""
        for flag in self.refused:
            if getattr(config.run, flag) is not None:
                takers = [name for name, other in SCENARIOS.items() if flag not in other.refused]
                raise ValueError(
                    f"--scenario {config.run.scenario} does not take {as_typed(flag)}. "
                    f"It is for --scenario {', '.join(takers)}."
                )

    def count_tasks(self, config: "RunConfig", data: "ImageData") -> int:
        first = config.run.first_task_classes or 0
        return config.run.tasks or bool(first) + min(
            max((len(data.class_names) - first) // 2, 1), 10
        )

    def whole_tasks(self, config: "RunConfig", data: "ImageData") -> Any:
        """The benchmark of tasks, which joint training takes in every scenario."""
        from avl_prompts.data.benchmarks import split_benchmark

        assert config.run.tasks is not None
        return split_benchmark(
            data,
            config.run.tasks,
            first_task_classes=config.run.first_task_classes,
            shots=config.run.shots,
            task_labels=self.has_task_labels,
            **_order(config),
        )

    def benchmark(self, config: "RunConfig", data: "ImageData") -> Any:
        return self.whole_tasks(config, data)

    def count_images(self, data: "ImageData", benchmark: Any) -> int:
        """The distinct training images."""
        return sum(len(experience.dataset) for experience in benchmark.train_stream)

    def batch_size(self, benchmark: Any) -> int | None:
        """The size that the stream sets, if it does."""
        return None

    def plan(
        self, config: "RunConfig", data: "ImageData", benchmark: Any, strategy: "Strategy"
    ) -> list[Phase]:
        if strategy.options.TAKES_WHOLE_STREAM:
            whole, images = self.whole_tasks(config, data), self.count_images(data, benchmark)
            steps = strategy.train_epochs * -(-images // strategy.train_mb_size)
            return [Phase([whole.train_stream], steps, whole.test_stream, len(whole.test_stream))]
        phases = self._phases(config, benchmark, strategy)
        if not config.run.final_only:
            return phases
        pieces = [piece for phase in phases for piece in phase.pieces]
        return [replace(phases[-1], pieces=pieces, steps=sum(phase.steps for phase in phases))]

    def _phases(self, config: "RunConfig", benchmark: Any, strategy: "Strategy") -> list[Phase]:
        epochs, size = 1 if self.single_pass else strategy.train_epochs, strategy.train_mb_size
        return [
            Phase(
                [self._presented(experience, size, config.run.seed + task)],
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


class DomainIncremental(ClassIncremental):
    title = "domain-incremental"
    phase_name = shuffles = "domain"
    has_domains = True
    refused = ("first_task_classes",)

    def check(self, config: "RunConfig") -> None:
        super().check(config)
        if config.run.data in DATASET_NAMES and not config.run.train_list:
            raise ValueError(
                f"--scenario domain needs a folder of DOMAIN/CLASS/ or DOMAIN/SPLIT/CLASS/, and "
                f"{config.run.data} has no domains"
            )
        if issubclass(config.method.options, BiCOptions | ICaRLOptions):
            raise ValueError(
                f"The method {config.method.name} cannot learn by domain: it needs each class to "
                "come in one task only"
            )

    def count_tasks(self, config: "RunConfig", data: "ImageData") -> int:
        if config.run.tasks not in (None, count := len(data.domain_names)):
            raise ValueError(
                f"--tasks is {config.run.tasks}, but each of the {count} domains is a task. Leave "
                "it out, or choose domains with --domains."
            )
        return count

    def whole_tasks(self, config: "RunConfig", data: "ImageData") -> Any:
        from avl_prompts.data.benchmarks import domain_benchmark

        return domain_benchmark(data, shots=config.run.shots, **_order(config))


class Online(ClassIncremental):
    title = "online"
    has_boundaries = False
    single_pass = True
    defaults: ClassVar[Mapping[str, Any]] = {"epochs": 1}

    def _presented(self, experience: Any, batch_size: int, seed: int) -> Any:
        from avalanche.benchmarks import split_online_stream

        return split_online_stream([experience], _ONLINE_BATCHES * batch_size, seed=seed)


class TaskFree(ClassIncremental):
    title = "task-free"
    phase_name = "part"
    has_tasks = has_boundaries = False
    refused: tuple[str, ...] = ("domains", "first_task_classes", "shots")
    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": GAUSSIAN_EPOCHS,
        "contrast.weight": 1.0,  # As in the contrastive prompt's paper.
        "contrast.previous_weight": 1.0,
    }

    def benchmark(self, config: "RunConfig", data: "ImageData") -> Any:
        from avl_prompts.data.gaussian import gaussian_benchmark

        assert config.run.epochs is not None
        assert config.run.tasks is not None
        benchmark: Any = gaussian_benchmark(
            data.train,
            data.test,
            epochs=config.run.epochs,
            batch_size=config.options.get("train_mb_size"),
            test_groups=config.run.tasks,
            seed=config.run.seed,
            **_order(config),
        )
        if (episodes := len(benchmark.train_stream)) < config.run.tasks:
            raise ValueError(
                f"The stream has {episodes} episode(s), too few for {config.run.tasks} "
                "evaluations. Lower --tasks or --batch-size, or raise --epochs."
            )
        return benchmark

    def batch_size(self, benchmark: Any) -> int | None:
        return benchmark.batch_size

    def count_images(self, data: "ImageData", benchmark: Any) -> int:
        return len(data.train)

    def _phases(self, config: "RunConfig", benchmark: Any, strategy: "Strategy") -> list[Phase]:
        from avl_prompts.data.gaussian import EPISODE_BATCHES

        stream, parts, phases = benchmark.train_stream, len(benchmark.test_stream), []
        stride = max(config.run.save_every // EPISODE_BATCHES, 1)
        for part, (a, b) in enumerate(pairwise(i * len(stream) // parts for i in range(parts + 1))):
            pieces = [stream[i : min(i + stride, b)] for i in range(a, b, stride)]
            phases.append(Phase(pieces, (b - a) * EPISODE_BATCHES, benchmark.test_stream, part + 1))
        return phases


class SiBlurry(TaskFree):
    """Its five hidden tasks stay inside the benchmark, and `--tasks` counts the evaluations."""

    title = "Si-Blurry"
    single_pass = has_a_auc = True
    refused = (*TaskFree.refused, "class_order", "class_order_seed")
    defaults: ClassVar[Mapping[str, Any]] = {"epochs": 1, "batch_size": 64}

    def count_tasks(self, config: "RunConfig", data: "ImageData") -> int:
        if config.run.tasks not in (None, count := -(-len(data.train) // ANYTIME_IMAGES)):
            raise ValueError(
                f"Si-Blurry is evaluated after every {ANYTIME_IMAGES:,} images, which is {count} "
                f"time(s) here and not {config.run.tasks}. Leave out --tasks."
            )
        return count

    def whole_tasks(self, config: "RunConfig", data: "ImageData") -> Any:
        return super().whole_tasks(config.with_flags(tasks=1), data)

    def benchmark(self, config: "RunConfig", data: "ImageData") -> Any:
        from avl_prompts.data.blurry import si_blurry_benchmark

        return si_blurry_benchmark(data.train, data.test, seed=config.run.seed)

    def batch_size(self, benchmark: Any) -> None:
        return None

    def _phases(self, config: "RunConfig", benchmark: Any, strategy: "Strategy") -> list[Phase]:
        stream, phases, start = benchmark.train_stream, [], 0
        sizes = [len(experience.dataset) for experience in stream]
        for part, own in groupby(accumulate(sizes), lambda end: -(-end // ANYTIME_IMAGES)):
            pieces = slice(start, start := start + len([*own]))
            steps = sum(-(-size // strategy.train_mb_size) for size in sizes[pieces])
            phases.append(Phase([stream[pieces]], steps, benchmark.test_stream, part))
        return phases


def _order(config: "RunConfig") -> dict[str, Any]:
    return {"class_order": config.run.class_order, "class_order_seed": config.run.class_order_seed}


SCENARIOS = {
    "class": ClassIncremental(),
    "task": TaskIncremental(),
    "domain": DomainIncremental(),
    "online": Online(),
    "task-free": TaskFree(),
    "si-blurry": SiBlurry(),
}
