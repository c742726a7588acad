"""Fill in what earlier releases did not record, where other runs of a report can tell it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import isclose
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avl_prompts.experiments.results import Results

_DIGITS = (178, 182, 177, 183, 181, 182, 181, 179, 174, 180)
CLASS_SIZES = {  # By label, the numbers of training and test images.
    "digits": [(count - round(count / 5), round(count / 5)) for count in _DIGITS],
    "cifar100": [(500, 100)] * 100,
    "tiny-imagenet": [(500, 50)] * 200,
}


def with_later_figures(runs: Mapping[Path, Results]) -> dict[Path, Results]:
    """Add final and average incremental accuracy, where the tasks' test sizes can be looked up."""
    found = dict(runs)
    for folder, run in runs.items():
        if run.task_test_images is None and (
            counts := _of_dataset(run)
            or _of_twin(run, found.values())
            or _of_checkpoint(run, folder)
        ):
            found[folder] = run.with_test_images(counts)
    return {folder: _completed(run, found.values()) for folder, run in found.items()}


def _completed(run: Results, runs: Iterable[Results]) -> Results:
    if run.task_test_images is not None:
        return run
    if counts := _of_twin(run, runs):
        return run.with_test_images(counts)
    has_tasks = run.settings["scenario"] != "task-free"
    if has_tasks and len(run.task_classes) > 1:
        return run
    average = run.average_accuracy  # It already weighs images equally.
    return replace(
        run, final_accuracy=average, average_incremental_accuracy=average if has_tasks else None
    )


def _of_dataset(run: Results) -> list[int] | None:
    settings = run.settings
    if (sizes := CLASS_SIZES.get(settings["data"])) is None:
        return None
    counts = [
        train - settings["train_per_class"] if settings.get("validation") else test
        for train, test in sizes
    ]
    most = settings.get("test_per_class") or max(counts)
    return [sum(min(counts[label], most) for label in task) for task in run.task_classes]


def _of_twin(run: Results, runs: Iterable[Results]) -> list[int] | None:
    """The test sizes of a run that was tested on the same images, in the same tasks."""
    images = run.settings.get("data_fingerprint")
    for other in runs if images else ():
        same_images = other.settings.get("data_fingerprint") == images
        if same_images and other.task_classes == run.task_classes and other.task_test_images:
            return other.task_test_images
    return None


def _of_checkpoint(run: Results, folder: Path) -> list[int] | None:
    """The test sizes in the checkpoint's metrics, if those are from the run's last evaluation."""
    if not (folder / "checkpoint").is_dir():
        return None
    from avl_prompts.storage.checkpoint import read_checkpoint  # It loads torch.

    with suppress(ValueError, OSError, KeyError):
        saved = read_checkpoint(folder)["metrics"]["metrics"]["PaperMetrics"]["counts"]["test"]
        last = [(saved[task], value) for task, value in enumerate(run.accuracy_matrix[-1])]
        if all(isclose(100 * correct / count, value or 0) for (correct, count), value in last):
            return [count for (_, count), _ in last]
    return None


def source_of(run: Results, runs: Iterable[Results]) -> str:
    """The same for runs on the same images, however their seeds divided those."""
    own = run.settings
    if own.get("source_fingerprint") or not own.get("data_fingerprint"):
        return own.get("source_fingerprint") or ""
    # It is from a release that recorded only the fingerprint of its own split.
    twins = [
        r.settings for r in runs if r.settings.get("data_fingerprint") == own["data_fingerprint"]
    ]
    for twin in twins:
        if twin.get("source_fingerprint"):
            return twin["source_fingerprint"]
    is_fixed = own["data"] in (*CLASS_SIZES, "imagenet-r", "cub200") or any(
        twin["seed"] != own["seed"] for twin in twins
    )
    return own["data_fingerprint"] if is_fixed else own["data"]
