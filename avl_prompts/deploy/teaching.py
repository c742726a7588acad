"""Add classes or images to a trained model. Its prompts stay, so its features do not drift."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.data.layout import (
    TEST_FOLDERS,
    TRAIN_FOLDERS,
    FileFinder,
    find_layout,
    normalise_name,
)
from avl_prompts.deploy.classifier import Classifier, map_files
from avl_prompts.deploy.loading import build_classifier
from avl_prompts.deploy.saved import SavedModel
from avl_prompts.heads.base import Head, as_head
from avl_prompts.models.prompt_model import solved_head
from avl_prompts.storage.files import LOCK, sole_writer
from avl_prompts.text import printable

_ROWS = 1024  # The random features of this many images are in memory at once.


@dataclass(frozen=True)
class Lesson:
    """What `teach` has added to a model. Printing it gives a summary."""

    files: dict[str, list[Path]]
    """The image files of each class, by its name."""
    labels: dict[str, int]
    """The label of each class, by its name."""
    new: list[str]
    """The classes that the model had not learned before."""
    notes: list[str]
    """Remarks for the user, which the summary ends with."""

    def __str__(self) -> str:
        counts = [
            f"{name}: {'new' if name in self.new else 'known'} class, {len(files)} image(s)"
            for name, files in self.files.items()
        ]
        return "\n".join(map(printable, [*counts, *self.notes]))


def teach(
    folder: str | Path,
    data: str | Path | None,
    out: str | Path,
    *,
    names: Sequence[str] = (),
    solve_head: bool = False,
    method: str | type | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Lesson:
    """Add new classes or images to a trained model without gradient steps, and save it as a copy.

    Args:
        folder: A checkpoint's folder, or a run's. It is left unchanged.
        data: A folder with one subfolder of images for each class, new or known. With `names`
            it may be None.
        out: A new or empty folder for the copy.
        names: New classes to add without images, which only CLIP can do.
        solve_head: Replace the head with one that is solved from `data` alone, which must then hold
            every class. A model whose head was trained by gradients needs this once.
        method: As for `load_model`.
        backbone: As for `load_model`.
        device: The device that computes the features.

    Returns:
        What was added. Print it for a summary.
    """
    if isinstance(names, str) or (data is None and not names):
        raise ValueError("teach needs --data, or a list of class names as --names")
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
        lesson = read_lesson(data, names, saved)
        new = {lesson.labels[name]: name for name in lesson.new}
        saved.add_classes(new)
        classifier = build_classifier(saved, method, backbone, device)
        if solve_head:
            _check_all_classes(saved, lesson)
            _start_solved_head(classifier, saved)
        head = as_head(classifier.model.head)
        if names and not head.reads_names:
            raise ValueError(
                "This model cannot learn a class from its name alone. That needs zero-shot, or "
                'clip with class statistics whose features are "all".'
            )
        if head.learns_from == "features":
            _add_images(classifier, lesson)
            head.solve(taught=list(new))
        else:
            _check_names_suffice(head, saved, lesson)
            lesson.notes.append("Zero-shot CLIP has learned the new names, and has used no image.")
        saved.write(out, classifier.model)
    return lesson


def read_lesson(root: str | Path | None, names: Sequence[str], saved: SavedModel) -> Lesson:
    """Give each class folder in `root`, and each of `names`, a known label or a new one."""
    known, seen = _labels_by_name(saved), saved.seen_labels
    finder = FileFinder()
    files, notes = ({}, []) if root is None else _class_files(Path(root).expanduser(), finder)
    for name in map(normalise_name, names):
        if name not in files and seen & known.get(name, set()):
            raise ValueError(f"The model knows {name!r}, so the name alone teaches it nothing")
        files.setdefault(name, [])
    for name, paths in files.items():
        if len(known.get(name, ())) > 1:
            raise ValueError(f"The model has several classes named {name!r}")
        if name not in known and (inner := [p for p in paths if _is_in_known(p, name, known)]):
            raise ValueError(
                f"{name!r} would be a new class, but it holds a folder of a known one: "
                f"{inner[0].parent}. Pass the folder that holds the class folders themselves."
            )
    added = [name for name in files if name not in known]
    labels = {name: min(known[name]) for name in files if name in known}
    labels |= {name: label for label, name in enumerate(added, len(saved.class_names))}
    by_case = {name.casefold(): name for name in known}
    notes += [
        f"{name!r} differs only in case from {by_case[name.casefold()]!r}, and is another class."
        for name in added
        if name.casefold() in by_case
    ]
    if skipped := finder.skipped:
        notes.append(f"Skipped {len(skipped)} other file(s) or folder(s), such as {min(skipped)}.")
    return Lesson(files, labels, [name for name in files if labels[name] not in seen], notes)


def _labels_by_name(saved: SavedModel) -> dict[str, set[int]]:
    """A name that the model prints takes precedence over that of a training folder."""
    printed: dict[str, set[int]] = defaultdict(set)
    found: dict[str, set[int]] = defaultdict(set)
    for table, names in (
        (printed, enumerate(saved.class_names)),
        (found, saved.folder_names.items()),
    ):
        for label, name in names:
            table[normalise_name(str(name))].add(label)
    return {**found, **printed}


def _is_in_known(file: Path, name: str, known: dict[str, set[int]]) -> bool:
    return (folder := normalise_name(file.parent.name)) != name and folder in known


def _class_files(root: Path, finder: FileFinder) -> tuple[dict[str, list[Path]], list[str]]:
    """Find files as training does, but accept one class and set no image aside for testing."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    folders = finder.folders(root)
    if loose := [file for file in finder.images(root) if file.parent == root]:
        raise ValueError(
            f"{loose[0]} has no class. Put each image in a folder that is named after its class, "
            f"such as {root / 'CLASS'}, or pass the folder above."
        )
    if not finder.images(root):
        raise ValueError(f"{root} holds no images")
    rest = [folder for folder in folders if folder.name.lower() not in TEST_FOLDERS]
    if len(rest) == 1 and rest[0].name.lower() in TRAIN_FOLDERS and finder.folders(rest[0]):
        files, notes = _class_files(rest[0], finder)
        return files, notes + [f"Left out {other}." for other in folders if other not in rest]
    if len(folders) == 1:
        return {normalise_name(folders[0].name): finder.images(folders[0])}, []
    layout = find_layout(root, finder)
    tests = [f"Left out {layout.test_root}."] if layout.test_root else []
    return layout.train, layout.notes + tests


def _add_images(classifier: Classifier, lesson: Lesson) -> None:
    files = {file: lesson.labels[name] for name, own in lesson.files.items() for file in own}
    if not files:
        return
    rows: list[Any] = [row for _, row in map_files(classifier, [*files], classifier.head_input)]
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
    if saved.statistics_options is not None:
        head.clear_statistics()
        return
    if not hasattr(head, "in_features"):
        raise ValueError("--solve-head needs a head that has the attribute in_features")
    options = StatisticsOptions.at_width(head.in_features, {})
    shape = head.in_features, len(saved.class_names)
    solved = classifier.model.head = solved_head(classifier.model, head, shape, options, device)
    saved.add_statistics_plugin(replace(options, inner_layers=solved.layers))
