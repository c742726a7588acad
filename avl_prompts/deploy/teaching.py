"""Add classes or images to a trained model. Its prompts stay, so its features do not drift."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.deploy.classifier import Classifier
from avl_prompts.deploy.lessons import Lesson, read_lesson
from avl_prompts.deploy.loading import class_names_in, classifier_of
from avl_prompts.deploy.prediction import map_files
from avl_prompts.heads.cosine import ClassMeans
from avl_prompts.heads.solved import SolvedHead, solution_of
from avl_prompts.heads.statistics import ClassStatistics, check_memory
from avl_prompts.heads.text import TextHead
from avl_prompts.storage.checkpoint import read_trained, write_checkpoint
from avl_prompts.storage.files import sole_writer
from avl_prompts.storage.ownership import LOCK

_ROWS = 1024  # So many images' random features are in memory at once.


def teach(
    folder: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    solve_head: bool = False,
    method: str | type | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Lesson:
    """Add new classes or images to a trained model without gradient steps, and save it as a copy.

    Args:
        folder: A checkpoint's folder, or a run's. It is left unchanged.
        data: A folder with one subfolder of images for each class, new or known.
        out: A new or empty folder for the copy.
        solve_head: Replace the head with one that is solved from `data` alone, which must then hold
            every class. A model whose head was trained by gradients needs this once.
        method: As for `load_model`.
        backbone: As for `load_model`.
        device: The device that computes the features.

    Returns:
        What was added. Print it for a summary.
    """
    out = Path(out).expanduser()
    taken = FileExistsError(f"{out} is not a new or empty folder. Choose another --out.")
    if out.is_file():
        raise taken
    with sole_writer(out):
        if any(path.name != LOCK for path in out.iterdir()):
            raise taken
        state = read_trained(folder)
        if not (state["classes"]["history"] or state["classes"]["batches"]):
            raise ValueError(f"The model in {folder} has learned nothing yet. Train it first.")
        lesson = read_lesson(Path(data).expanduser(), state)
        _add_classes(state, lesson)
        model = _taught(classifier_of(state, method, backbone, device), state, lesson, solve_head)
        write_checkpoint(out, state | {"weights": model.state_dict()} | solution_of(model.head))
    return lesson


def _taught(classifier: Classifier, state: dict[str, Any], lesson: Lesson, solve_head: bool) -> Any:
    model = classifier.model
    if solve_head:
        _check_all_classes(state, lesson)
        model.head = _empty_solved_head(model.head, state, classifier.seen.device)
    if isinstance(model.head, SolvedHead | ClassMeans):
        _add_images(classifier, lesson)
    else:
        _check_names_suffice(model.head, state, lesson)
        lesson.notes.append("Zero-shot CLIP has learned the new names, and has used no image.")
    if isinstance(model.head, SolvedHead):
        model.head.statistics.taught[[lesson.labels[name] for name in lesson.new]] = True
        model.head.statistics.solve()
    return model


def _add_classes(state: dict[str, Any], lesson: Lesson) -> None:
    """The new classes join the latest task, since each experience may own a part of the model."""
    classes, labels = state["classes"], [lesson.labels[name] for name in lesson.new]
    count = max([state["num_classes"], *(label + 1 for label in labels)])
    names = list(state["class_names"] or ())
    names += [None] * (max(labels, default=-1) + 1 - len(names))
    for name, label in zip(lesson.new, labels, strict=True):
        names[label] = name if names[label] is None else names[label]
        if state["found_names"]:
            state["found_names"][label] = name
    classes["seen"] = F.pad(classes["seen"], (0, count - state["num_classes"]))
    classes["seen"][labels] = True
    if history := classes["history"]:
        history[-1] += [[label, history[-1][-1][1]] for label in labels]
    else:  # An online stream, on which they count as met before its first minibatch.
        classes["last_batch"] = F.pad(classes["last_batch"], (0, count - state["num_classes"]))
        classes["last_batch"][labels] = 0
    state |= {"num_classes": count, "class_names": names or None}


def _add_images(classifier: Classifier, lesson: Lesson) -> None:
    files = {file: lesson.labels[name] for name, own in lesson.files.items() for file in own}
    rows: list[Any] = [row for _, row in map_files(classifier, [*files], classifier.features)]
    if unreadable := [str(row) for row in rows if isinstance(row, ValueError)]:
        raise ValueError("\n".join([*unreadable, "Nothing was taught."]))
    features = torch.stack(rows)
    if not features.isfinite().all():
        raise FloatingPointError("The images' features are not finite. Nothing was taught.")
    labels = torch.tensor([*files.values()], device=features.device)
    for part in zip(features.split(_ROWS), labels.split(_ROWS), strict=True):
        classifier.model.head.update(*part)


def _check_names_suffice(head: nn.Module, state: dict[str, Any], lesson: Lesson) -> None:
    if not isinstance(head, TextHead) or state["clock"]["train_iterations"]:
        raise ValueError(
            "This model's head was trained by gradients and keeps nothing of its training images, "
            "so new images cannot be weighed against them. Add images of every known class to "
            "the folder, such as the training images, and pass --solve-head (solve_head=True). "
            "Or train with the method best, or with --statistics.enabled True."
        )
    if not lesson.new:
        raise ValueError(
            "Zero-shot CLIP learns from names alone, and it knows all of these. To learn from "
            "images, give it some of every class and pass --solve-head (solve_head=True)."
        )


def _check_all_classes(state: dict[str, Any], lesson: Lesson) -> None:
    names, seen = class_names_in(state), state["classes"]["seen"].nonzero()[:, 0].tolist()
    if missing := [names[label] for label in sorted({*seen} - {*lesson.labels.values()})]:
        raise ValueError(
            "--solve-head solves a new head from these images alone, so it needs every class. "
            f"{len(missing)} have no folder, such as {missing[:5]}."
        )


def _empty_solved_head(head: Any, state: dict[str, Any], device: torch.device) -> SolvedHead:
    """The checkpoint becomes that of a strategy with a default `ClassStatisticsPlugin`."""
    if isinstance(head, SolvedHead):
        head.statistics.clear()
        return head
    if not hasattr(head, "in_features"):
        raise ValueError("--solve-head needs a head that has the attribute in_features")

    def renamed(name: str) -> str:
        return re.sub(r"^head\.", "head.trained.", name)

    options = StatisticsOptions.at_width(head.in_features, {})
    check_memory(options.size, device)
    state["plugins"]["ClassStatisticsPlugin"] = {}
    state["settings"]["plugins"]["ClassStatisticsPlugin"] = options.values()
    state["frozen"] = list(map(renamed, state["frozen"]))
    for group in state["optimizer"]:
        group["state"] = [[renamed(name), own] for name, own in group["state"]]
    size = head.in_features, state["num_classes"], options.size
    return SolvedHead(head, ClassStatistics(*size, options.seed).to(device))
