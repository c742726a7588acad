"""The accuracy matrix and its summaries. Imports no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean


@dataclass
class AccuracyMatrix:
    """The accuracy on each task after each stage of training.

    Stage j learned `tasks[j]`, after which task i had the accuracy `rows[j][i]`. A summary that
    needs a missing entry is None.
    """

    tasks: list[int]
    rows: dict[int, dict[int, float]] = field(default_factory=dict)

    def average_accuracy(self) -> float | None:
        """The mean over the tasks learned so far of their latest accuracy."""
        final = self.rows.get(len(self.tasks) - 1, {})
        if not self.tasks or any(task not in final for task in self.tasks):
            return None
        return fmean(final[task] for task in set(self.tasks))

    def by_image(self, sizes: Mapping[int, int]) -> list[float | None]:
        """After each stage, the accuracy over all test images of the tasks learned by then."""
        return [
            weighted(self.rows.get(j, {}), sizes, set(self.tasks[: j + 1]))
            for j in range(len(self.tasks))
        ]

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


def weighted(row: Mapping[int, float], sizes: Mapping[int, int], tasks: set[int]) -> float | None:
    """The accuracy over all images of `tasks`, if each has an accuracy and a number of images."""
    if not tasks <= row.keys() & sizes.keys():
        return None
    return fmean([row[task] for task in tasks], [sizes[task] for task in tasks])


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if there are no values or any is None."""
    known = all_known(values)
    return fmean(known) if known else None


def all_known(values: Iterable[float | None]) -> list[float]:
    """Return the values, or an empty list if any is None."""
    values = list(values)
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []


def percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
