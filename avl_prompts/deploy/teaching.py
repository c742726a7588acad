"""Add classes or images to a trained model. Its prompts stay, so its features do not drift."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.deploy.classifier import Classifier
from avl_prompts.deploy.lessons import Lesson, read_lesson
from avl_prompts.deploy.loading import build_classifier
from avl_prompts.deploy.prediction import map_files
from avl_prompts.deploy.saved import SavedModel
from avl_prompts.heads.base import Head, as_head
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.statistics import ClassStatistics, check_memory
from avl_prompts.storage.files import sole_writer
from avl_prompts.storage.ownership import LOCK

_ROWS = 1024  # The random features of this many images are in memory at once.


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
        saved = SavedModel(folder)
        if not saved.has_learned:
            raise ValueError(f"The model in {folder} has learned nothing yet. Train it first.")
        lesson = read_lesson(Path(data).expanduser(), saved)
        new = {lesson.labels[name]: name for name in lesson.new}
        saved.add_classes(new)
        classifier = build_classifier(saved, method, backbone, device)
        if solve_head:
            _check_all_classes(saved, lesson)
            _start_solved_head(classifier, saved)
        head = as_head(classifier.model.head)
        if head.learns_from == "features":
            _add_images(classifier, lesson)
            head.solve(taught=list(new))
        else:
            _check_names_suffice(head, saved, lesson)
            lesson.notes.append("Zero-shot CLIP has learned the new names, and has used no image.")
        saved.write(out, classifier.model)
    return lesson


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


def _check_names_suffice(head: Head, saved: SavedModel, lesson: Lesson) -> None:
    if head.learns_from != "names" or saved.has_taken_steps:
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


def _check_all_classes(saved: SavedModel, lesson: Lesson) -> None:
    names, seen = saved.class_names, saved.seen_labels
    if missing := [names[label] for label in sorted(seen - {*lesson.labels.values()})]:
        raise ValueError(
            "--solve-head solves a new head from these images alone, so it needs every class. "
            f"{len(missing)} have no folder, such as {missing[:5]}."
        )


def _start_solved_head(classifier: Classifier, saved: SavedModel) -> None:
    """Empty the model's class statistics, or give it new ones with the default options."""
    head, device = classifier.model.head, classifier.seen.device
    if saved.has_solved_head:
        head.clear_statistics()
        return
    if not hasattr(head, "in_features"):
        raise ValueError("--solve-head needs a head that has the attribute in_features")
    options = StatisticsOptions.at_width(head.in_features, {})
    check_memory(options.size, device)
    shape = head.in_features, len(saved.class_names), options.size
    classifier.model.head = SolvedHead(head, ClassStatistics(*shape, options.seed).to(device))
    saved.add_statistics_plugin(options)
