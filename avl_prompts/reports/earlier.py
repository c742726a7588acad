"""Final and average incremental accuracy for runs that were recorded without them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import isclose
from pathlib import Path

from avl_prompts.data.catalogue import CLASS_SIZES
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.scenarios import SCENARIOS


def with_later_figures(runs: Mapping[Path, Results]) -> dict[Path, Results]:
    """They need each task's number of test images, which is looked up and never guessed."""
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
    has_tasks = SCENARIOS[run.settings["scenario"]].has_tasks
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
    """From a run that was tested on the same images, in the same tasks."""
    images = run.settings.get("data_fingerprint")
    for other in runs if images else ():
        same_images = other.settings.get("data_fingerprint") == images
        if same_images and other.task_classes == run.task_classes and other.task_test_images:
            return other.task_test_images
    return None


def _of_checkpoint(run: Results, folder: Path) -> list[int] | None:
    """Its metric kept the counts of the last evaluation, which must be the run's last."""
    if not (folder / "checkpoint").is_dir():
        return None
    from avl_prompts.storage.checkpoint import read_checkpoint  # It loads torch.

    with suppress(ValueError, OSError, KeyError):
        saved = read_checkpoint(folder)["metrics"]["metrics"]["PaperMetrics"]["counts"]["test"]
        last = [(saved[task], value) for task, value in enumerate(run.accuracy_matrix[-1])]
        if all(isclose(100 * correct / count, value or 0) for (correct, count), value in last):
            return [count for (_, count), _ in last]
    return None
