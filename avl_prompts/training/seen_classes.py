"""Which classes the loss and the predictions cover. Those classes are said to compete."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avl_prompts.config.training import TrainingOptions
from avl_prompts.data.experiences import item_labels, stream_length, whole_number

Labels = set[tuple[int, int]]
_NEVER = -(2**62)


class Origin(NamedTuple):
    """An experience's index in its stream, and that stream's length if it is known."""

    number: int
    stream_length: int | None


class SeenClasses:
    """The classes and tasks met so far, with masks on the device so that steps read nothing."""

    def __init__(self, num_classes: int, options: TrainingOptions, device: torch.device) -> None:
        self.num_classes = num_classes
        self.limit = f"num_classes={num_classes}"  # What the user set, for error messages.
        self.scenario = options.scenario
        self.recent_batches = getattr(options, "recent_batches", 1)
        self.device = device
        self.history: list[Labels] = []  # The (class, task) pairs of each experience.
        self.origins: list[Origin] = []
        self._batches = 0  # Of online streams. `_last_batch` has each class's latest.
        self._last_batch = torch.full((num_classes,), _NEVER, device=device)
        self._update_masks()

    def check_evaluation(self, experiences: Iterable[Any]) -> None:
        known = set().union(*self.history)
        for experience in experiences:
            self._read(experience, known)

    def check_training(self, experiences: Iterable[Any]) -> list[Labels]:
        """Each experience's labels, checked as if those before it had been learned."""
        known = set().union(*self.history)
        found = []
        for experience in experiences:
            labels = self._read(experience, known)
            if self.scenario == "task":
                _check_new_task_for_new_classes(known, labels)
            known |= labels
            found.append(labels)
        return found

    def add(self, labels: Labels, experience: Any) -> None:
        self.history.append(labels)
        self.origins.append(origin_of(experience))
        self._update_masks()

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": [sorted(labels) for labels in self.history],
            "origins": self.origins,
            "batches": self._batches,
            "last_batch": self._last_batch,
            "seen": self.evaluation_mask(None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [{(label, task) for label, task in labels} for labels in state["history"]]
        self.origins = [Origin(*origin) for origin in state["origins"]]
        self._batches, saved = state["batches"], state["last_batch"]
        self._last_batch.fill_(_NEVER)[: len(saved)] = saved
        self._update_masks()

    def check_batch(self, labels: Tensor) -> None:
        """Check an online minibatch's labels, while they are still on the host."""
        self._check_range("A minibatch", {whole_number(label) for label in labels.tolist()})

    def add_batch(self, labels: Tensor) -> None:
        """Without boundaries, the classes of the latest minibatches stand for the task's."""
        self._batches += 1
        self._last_batch.index_fill_(0, labels, self._batches)
        # A lone class needs a negative: the class before it, or for the very first, all others.
        runner_up = self._last_batch.topk(min(2, self.num_classes)).values[-1]
        since = runner_up.clamp(max=self._batches - self.recent_batches + 1)
        torch.ge(self._last_batch, since, out=self._current)  # Every step reads the same tensor.

    def experience_of(self, tasks: Tensor) -> Tensor:
        """For each task label, the latest experience that taught it, or -1."""
        return self._experiences[self._rows(tasks)]

    def evaluation_mask(self, tasks: Tensor | None) -> Tensor:
        """The classes of each given task. Without a known task, all classes seen."""
        if tasks is not None:
            return self._masks[self._rows(tasks)]
        if not self._batches:
            return self._masks[0]
        streamed = self._last_batch != _NEVER
        return streamed | self._masks[0] if self.history else streamed

    def training_mask(self, labels: Tensor) -> Tensor:
        """The current experience's classes, and any replayed labels."""
        return self._current.index_fill(0, labels, True)

    def _read(self, experience: Any, known: Labels) -> Labels:
        """The experience's (class, task) pairs, checked against the head and `known` ones."""
        name = f"Experience {experience.logging().current_experience}"
        if len(experience.dataset) == 0:
            raise ValueError(f"{name} is empty")
        labels = set(item_labels(experience.dataset, with_tasks=self.scenario == "task"))
        self._check_range(name, {label for label, _ in labels})
        if self.scenario == "task":
            _check_one_task_per_label(known | labels)
        return labels

    def _check_range(self, holder: str, labels: set[int]) -> None:
        if bad := sorted(label for label in labels if not 0 <= label < self.num_classes):
            raise ValueError(
                f"{holder} has the labels {bad}, but {self.limit} allows "
                f"0 to {self.num_classes - 1}"
            )

    def _rows(self, tasks: Tensor) -> Tensor:
        """Rows of the tables: 0 for an unknown task, then one per known task."""
        rows = torch.arange(1, len(self._tasks) + 1, device=self.device)
        return ((tasks[:, None] == self._tasks) * rows).sum(dim=1)

    def _update_masks(self) -> None:
        pairs = set().union(*self.history)
        latest = {task: i for i, labels in enumerate(self.history) for _, task in labels}
        per_task = [{label for label, t in pairs if t == task} for task in latest]
        everything = set(range(self.num_classes))
        seen = {label for label, _ in pairs} or everything
        self._tasks = torch.tensor(list(latest), dtype=torch.long, device=self.device)
        self._experiences = torch.tensor([-1, *latest.values()], device=self.device)
        self._masks = torch.stack([self._mask(classes) for classes in (seen, *per_task)])
        current = {label for label, _ in self.history[-1]} if self.history else everything
        # A class with no other to compete with has zero loss and would never be learned.
        self._current = self._mask(current if len(current) > 1 else everything)

    def _mask(self, classes: set[int]) -> Tensor:
        mask = torch.zeros(self.num_classes, dtype=torch.bool)
        mask[list(classes)] = True
        return mask.to(self.device)


class TaskLoss:
    """Cross-entropy over the classes that compete in training. MIR sets `reduction`."""

    def __init__(self, classes: SeenClasses) -> None:
        self.classes = classes
        self.reduction = "mean"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        mask = self.classes.training_mask(labels.long())
        return masked_cross_entropy(logits, labels.long(), mask, self.reduction)


def masked_cross_entropy(
    logits: Tensor, labels: Tensor, mask: Tensor, reduction: str = "mean"
) -> Tensor:
    return F.cross_entropy(logits.masked_fill(~mask, -torch.inf), labels, reduction=reduction)


def origin_of(experience: Any) -> Origin:
    return Origin(experience.logging().current_experience, stream_length(experience))


def _check_one_task_per_label(labels: Labels) -> None:
    owners: dict[int, int] = {}
    for label, task in sorted(labels):
        if owners.setdefault(label, task) != task:
            raise ValueError(
                f"Label {label} belongs to both task {owners[label]} and task {task}, which would "
                "share one output of the head. Give every class a label of its own "
                "(class_ids_from_zero_in_each_exp=False)."
            )


def _check_new_task_for_new_classes(earlier: Labels, labels: Labels) -> None:
    known = {task for _, task in earlier}
    if reused := sorted({task for _, task in labels - earlier if task in known}):
        raise ValueError(
            "scenario='task' needs a new task label for new classes, but the task label "
            f"{reused[0]} was already used for other classes. Build the stream with "
            "task_labels=True (return_task_id=True for the classic benchmarks)."
        )
