"""The papers' average accuracy and forgetting, as an Avalanche metric."""

from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import JointTraining
from torch import Tensor

from avl_prompts.data.experiences import is_online, origin_task, stream_length
from avl_prompts.evaluation.matrix import AccuracyMatrix
from avl_prompts.view import StrategyView


class PaperMetrics(PluginMetric):
    """Average accuracy and forgetting after each `eval`, as fractions, for any strategy.

    Unlike Avalanche's stream metrics, they weigh tasks equally, leave out tasks yet to come, and
    measure forgetting from a task's best earlier accuracy. Experience i of an evaluation stream
    is the test of training experience i, so a stream of another length gets neither. A figure
    that lacks an evaluation it needs is not emitted.

    The pieces of a `split_online_stream` count towards the task that they were cut from. A
    task-free stream has no forgetting, and its accuracy is that of the whole evaluation stream.

    `matrices` holds the accuracy matrix of each evaluation stream, by the stream's name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.matrices: dict[str, AccuracyMatrix] = {}
        self._tasks: list[int] = []
        self._classes: dict[int, list[int]] = {}  # Of each task, where the benchmark lists them.
        self._stream_length: int | None = None
        self._task_free = False
        # Each evaluation stream's (correct, count) by experience, since the last training step.
        self._counts: dict[str, dict[int, tuple[int, int]]] = {}
        self._evaluated: set[str] = set()
        self._correct: Tensor | int = 0
        self._count = 0

    def result(self) -> dict[str, float]:
        values: dict[str, float | None] = {}
        for stream in sorted(self._evaluated):
            suffix = f"eval_phase/{stream}_stream"
            if self._task_free:
                correct, count = map(sum, zip(*self._counts[stream].values(), strict=True))
                values[f"Average_Accuracy/{suffix}"] = correct / count
            else:
                values[f"Average_Accuracy/{suffix}"] = self.matrices[stream].average_accuracy()
                values[f"Average_Forgetting/{suffix}"] = self.matrices[stream].forgetting()
        return {name: value for name, value in values.items() if value is not None}

    def accuracies(self, stream: str) -> dict[int, float]:
        """The accuracy on each experience of `stream` evaluated since the last training step."""
        return {i: correct / count for i, (correct, count) in self._counts.get(stream, {}).items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": {stream: matrix.rows for stream, matrix in self.matrices.items()},
            "tasks": self._tasks,
            "classes": self._classes,
            "stream_length": self._stream_length,
            "task_free": self._task_free,
            "counts": self._counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._tasks, self._classes, self._counts = state["tasks"], state["classes"], state["counts"]
        self._stream_length, self._task_free = state["stream_length"], state["task_free"]
        self.matrices = {s: AccuracyMatrix(self._tasks, rows) for s, rows in state["rows"].items()}

    def before_training_exp(self, strategy: StrategyView) -> None:
        task = origin_task(strategy.experience)
        if strategy.clock.train_exp_counter == 0 or (task is not None and self._is_foreign(task)):
            self.reset()  # For a new strategy, or a new benchmark, the tasks count from here.
        if task is None:
            self._task_free = True
        elif task is strategy.experience or self._tasks[-1:] != [task.current_experience]:
            # Joint training learns all its experiences as one.
            learned = strategy._experiences if isinstance(strategy, JointTraining) else [task]
            self._tasks.extend(experience.logging().current_experience for experience in learned)
            self._classes[task.current_experience] = _classes_of(task)
            self._stream_length = stream_length(task)

    def after_training_iteration(self, strategy: StrategyView) -> None:
        # An evaluation part-way through an experience is no checkpoint once training goes on.
        for matrix in self.matrices.values():
            matrix.rows.pop(len(self._tasks) - 1, None)
        self._counts, self._evaluated = {}, set()

    def before_eval(self, strategy: StrategyView) -> None:
        self._evaluated = set()

    def before_eval_exp(self, strategy: StrategyView) -> None:
        self._correct, self._count = 0, 0

    def after_eval_iteration(self, strategy: StrategyView) -> None:
        self._correct += (strategy.mb_output.argmax(dim=1) == strategy.mb_y).sum()
        self._count += len(strategy.mb_y)

    def after_eval_exp(self, strategy: StrategyView) -> None:
        experience = strategy.experience
        stream, length = experience.origin_stream.name, stream_length(experience)
        # A piece of a test stream is no task, and nor is another benchmark's experience.
        if not self._count or is_online(experience) or self._is_foreign(experience):
            return
        counts = self._counts.setdefault(stream, {})
        counts[experience.current_experience] = int(self._correct), self._count
        if self._task_free:
            if len(counts) == length:
                self._evaluated.add(stream)
        elif self._tasks and len({self._stream_length, length} - {None}) < 2:
            matrix = self.matrices.setdefault(stream, AccuracyMatrix(self._tasks))
            row = matrix.rows.setdefault(len(self._tasks) - 1, {})
            row[experience.current_experience] = int(self._correct) / self._count
            self._evaluated.add(stream)

    def after_eval(self, strategy: StrategyView) -> list[MetricValue]:
        step = strategy.clock.train_iterations
        return [MetricValue(self, name, value, step) for name, value in self.result().items()]

    def _is_foreign(self, experience: Any) -> bool:
        """Whether a task with its index was learned, and shares no class with it."""
        known, own = self._classes.get(experience.current_experience), _classes_of(experience)
        return bool(known and own and set(known).isdisjoint(own))


def _classes_of(experience: Any) -> list[int]:
    return sorted(map(int, getattr(experience, "classes_in_this_experience", None) or ()))
