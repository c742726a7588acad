"""The library's Avalanche metrics: accuracy and forgetting, and per-epoch training figures."""

import time
from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name
from avalanche.training import JointTraining
from torch import Tensor

from avl_prompts.backbones.hardware import float64_device
from avl_prompts.data.experiences import is_online, origin_task, stream_length
from avl_prompts.evaluation.matrix import AccuracyMatrix, mean
from avl_prompts.view import StrategyView


class PaperMetrics(PluginMetric):
    """An Avalanche metric that gives the field's usual accuracies and forgetting after each `eval`.

    It works with any strategy, and its four figures are fractions. Unlike Avalanche's stream
    metrics, they cover only the tasks learned so far. A figure is left out if an evaluation that it
    needs is missing.

    | Figure | Meaning |
    |---|---|
    | `Average_Accuracy` | The mean of the tasks' accuracies |
    | `Final_Accuracy` | The accuracy over all the tasks' test images |
    | `Average_Incremental_Accuracy` | The mean of the final accuracy after each task |
    | `Average_Forgetting` | The mean drop from each earlier task's best earlier accuracy |

    Experience i of an evaluation stream must be the test of training experience i, so a stream of
    another length gets no figures. The exception is a single test set, as `ni_benchmark` has. It
    has no forgetting, and its accuracies cover its images of the classes seen so far.

    The sub-experiences of a `split_online_stream` count towards the task that they came from. A
    task-free stream has only the first two figures, which both cover the whole evaluation stream.

    Attributes:
        matrices (dict): The accuracy matrix of each evaluation stream, by the stream's name.
        benchmarks (dict): The benchmark that each of those streams came from.
        on_stream (bool): Whether the latest training was on an online stream.
        seconds (dict): The time spent in "train" and in "eval" since this metric was built.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds = {"train": 0.0, "eval": 0.0}
        self.is_resumed = self.on_stream = False
        self.reset()

    def reset(self) -> None:
        self.matrices: dict[str, AccuracyMatrix] = {}
        self.benchmarks: dict[str, Any] = {}
        self._tasks: list[int] = []
        self._classes: dict[int, list[int]] = {}  # Each task's, if the benchmark lists them.
        self._stream_length: int | None = None
        self._task_free = False
        # Each evaluation stream's (correct, count) by experience, since the last training step.
        self._counts: dict[str, dict[int, tuple[int, int]]] = {}
        self._evaluated: set[str] = set()
        self._single: set[str] = set()  # The streams that are one test set for all tasks.
        self._seen: Tensor | None = None  # While one of those is evaluated, the classes to score.
        self._correct: Tensor | int = 0
        self._count: Tensor | int = 0

    def __getstate__(self) -> dict[str, Any]:
        """A pickled strategy must not take the benchmark's images along."""
        return vars(self) | {"benchmarks": {}}

    def result(self) -> dict[str, float]:
        return {
            f"{name}/eval_phase/{stream}_stream": value
            for stream in sorted(self._evaluated)
            for name, value in self._figures(stream).items()
            if value is not None
        }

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
        self.is_resumed = True
        self._tasks, self._classes, self._counts = state["tasks"], state["classes"], state["counts"]
        self._stream_length, self._task_free = state["stream_length"], state["task_free"]
        self.matrices = {s: AccuracyMatrix(self._tasks, rows) for s, rows in state["rows"].items()}

    def before_training(self, strategy: StrategyView) -> None:
        self._began = time.perf_counter() - self.seconds["eval"]

    def after_training(self, strategy: StrategyView) -> None:
        """Evaluations in between do not count."""
        self.seconds["train"] += time.perf_counter() - self.seconds["eval"] - self._began

    def before_training_exp(self, strategy: StrategyView) -> None:
        task, self.on_stream = origin_task(strategy.experience), is_online(strategy.experience)
        if strategy.clock.train_exp_counter == 0 or (
            task is not None and self._is_from_other_benchmark(task)
        ):
            self.reset()  # For a new strategy, or a new benchmark, the tasks count from here.
        if task is None:
            self._task_free = True
        elif task is strategy.experience or self._tasks[-1:] != [task.current_experience]:
            # Joint training learns all its experiences as one.
            learned = strategy._experiences if isinstance(strategy, JointTraining) else [task]
            self._tasks.extend(experience.logging().current_experience for experience in learned)
            self._classes |= {e.logging().current_experience: _classes_of(e) for e in learned}
            self._stream_length = stream_length(task)

    def after_training_iteration(self, strategy: StrategyView) -> None:
        # Training has gone on, so any evaluation earlier in this experience is out of date.
        for matrix in self.matrices.values():
            matrix.rows.pop(len(self._tasks) - 1, None)
        self._counts, self._evaluated = {}, set()

    def before_eval(self, strategy: StrategyView) -> None:
        self._evaluated, self._eval_began = set(), time.perf_counter()

    def before_eval_exp(self, strategy: StrategyView) -> None:
        self._correct, self._count, self._seen = 0, 0, None
        if self._is_single_test_set(strategy.experience):
            seen = sorted(set().union(*self._classes.values()))
            self._seen = torch.tensor(seen, device=strategy.device)

    def after_eval_iteration(self, strategy: StrategyView) -> None:
        right = strategy.mb_output.argmax(dim=1) == strategy.mb_y
        if self._seen is None:
            self._count += len(right)
        else:
            scored = (strategy.mb_y[:, None] == self._seen).any(dim=1)
            right, self._count = right & scored, self._count + scored.sum()
        self._correct += right.sum()

    def after_eval_exp(self, strategy: StrategyView) -> None:
        experience = strategy.experience
        stream, length = experience.origin_stream.name, stream_length(experience)
        correct, count, single = int(self._correct), int(self._count), self._seen is not None
        # Neither a piece of a test stream nor another benchmark's experience is a task.
        if not count or is_online(experience) or self._is_from_other_benchmark(experience):
            return
        matches = single or len({self._stream_length, length} - {None}) < 2
        if not (matches or self._task_free):
            return
        counts = self._counts.setdefault(stream, {})
        self.benchmarks[stream] = getattr(experience.origin_stream, "benchmark", None)
        counts[experience.current_experience] = correct, count
        if self._task_free:
            if len(counts) == length:
                self._evaluated.add(stream)
        elif self._tasks:
            matrix = self.matrices.setdefault(stream, AccuracyMatrix(self._tasks))
            row = matrix.rows.setdefault(len(self._tasks) - 1, {})
            row[experience.current_experience] = correct / count
            self._evaluated.add(stream)
            self._single = self._single | {stream} if single else self._single - {stream}

    def after_eval(self, strategy: StrategyView) -> list[MetricValue]:
        step = strategy.clock.train_iterations
        self.seconds["eval"] += time.perf_counter() - self._eval_began
        return [MetricValue(self, name, value, step) for name, value in self.result().items()]

    def _figures(self, stream: str) -> dict[str, float | None]:
        counts = self._counts[stream]
        if self._task_free:
            correct, count = map(sum, zip(*counts.values(), strict=True))
            return dict.fromkeys(("Average_Accuracy", "Final_Accuracy"), correct / count)
        matrix = self.matrices[stream]
        if stream in self._single:
            stages = [matrix.rows.get(j, {}).get(0) for j in range(len(self._tasks))]
            average, forgetting = stages[-1], None
        else:
            stages = matrix.by_image({task: count for task, (_, count) in counts.items()})
            average, forgetting = matrix.average_accuracy(), matrix.forgetting()
        return {
            "Average_Accuracy": average,
            "Average_Forgetting": forgetting,
            "Final_Accuracy": stages[-1],
            "Average_Incremental_Accuracy": mean(stages),
        }

    def _is_single_test_set(self, experience: Any) -> bool:
        """Whether the experience tests all of its benchmark's tasks, whose classes are known."""
        stream = experience.origin_stream
        tasks = getattr(getattr(stream, "benchmark", None), "n_experiences", 1)
        return (
            stream.name == "test"
            and stream_length(experience) == 1 < tasks == self._stream_length
            and all(self._classes.get(task) for task in self._tasks)
            and not self._task_free
        )

    def _is_from_other_benchmark(self, experience: Any) -> bool:
        """Whether the learned task with the experience's index shares no class with it."""
        known, own = self._classes.get(experience.current_experience), _classes_of(experience)
        return bool(known and own and set(known).isdisjoint(own))


def _classes_of(experience: Any) -> list[int]:
    return sorted(map(int, getattr(experience, "classes_in_this_experience", None) or ()))


class EpochMetrics(PluginMetric):
    """Avalanche's `Loss_Epoch` and `Top1_Acc_Epoch`, summed on the device so that no step waits."""

    replayable = True

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._sums: Tensor | None = None
        self._count = 0

    def result(self) -> dict[str, float]:
        if self._sums is None or not self._count:
            return {}
        loss, accuracy = (self._sums / self._count).tolist()
        return {"Loss_Epoch": loss, "Top1_Acc_Epoch": accuracy}

    def before_training(self, strategy: StrategyView) -> None:
        self.reset()

    def before_training_epoch(self, strategy: StrategyView) -> None:
        # A recorded step goes on adding to the same tensor.
        self._sums, self._count = None if self._sums is None else self._sums.zero_(), 0

    def after_update(self, strategy: StrategyView) -> None:
        labels = strategy.mb_y
        correct = (strategy.mb_output.argmax(dim=1) == labels).sum()
        sums = torch.stack([strategy.loss.detach().sum() * len(labels), correct])
        sums = sums.double() if float64_device(sums.device) == sums.device else sums
        self._sums = sums if self._sums is None else self._sums.add_(sums)

    def after_training_iteration(self, strategy: StrategyView) -> None:
        self._count += len(strategy.mb_y)

    def after_training_epoch(self, strategy: StrategyView) -> list[MetricValue]:
        step = strategy.clock.train_iterations
        return [
            MetricValue(self, get_metric_name(name, strategy), value, step)
            for name, value in self.result().items()
        ]
