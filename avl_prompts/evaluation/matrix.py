"""The accuracy matrix, and the papers' two summaries of it."""

from dataclasses import dataclass, field
from statistics import fmean


@dataclass
class AccuracyMatrix:
    """`tasks[j]` was learned at checkpoint j, when task i had the accuracy `rows[j][i]`.

    A summary that needs a missing entry is None.
    """

    tasks: list[int]
    rows: dict[int, dict[int, float]] = field(default_factory=dict)

    def average_accuracy(self) -> float | None:
        """The mean over the tasks learned so far of their latest accuracy."""
        final = self.rows.get(len(self.tasks) - 1, {})
        if not self.tasks or any(task not in final for task in self.tasks):
            return None
        return fmean(final[task] for task in set(self.tasks))

    def forgetting(self) -> float | None:
        """The mean, over all tasks but the last, of best earlier accuracy minus the latest."""
        drops = []
        for task in set(self.tasks) - set(self.tasks[-1:]):
            checkpoints = range(self.tasks.index(task), len(self.tasks))
            if any(task not in self.rows.get(j, {}) for j in checkpoints):
                return None
            *earlier, latest = (self.rows[j][task] for j in checkpoints)
            drops.append(max(earlier) - latest)
        return fmean(drops) if drops else None
