"""The images that a model is to be taught, and the labels of their classes."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from avl_prompts.data.files import FileFinder, plain_name
from avl_prompts.data.layout import _TEST, _TRAIN, find_layout
from avl_prompts.deploy.saved import SavedModel
from avl_prompts.text import printable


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


def read_lesson(root: Path, saved: SavedModel) -> Lesson:
    """Find the class folders in `root`, and give each a known label or a new one."""
    known, seen = _labels_by_name(saved), saved.seen_labels
    finder = FileFinder()
    files, notes = _class_files(root, finder)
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
            table[plain_name(str(name))].add(label)
    return {**found, **printed}


def _is_in_known(file: Path, name: str, known: dict[str, set[int]]) -> bool:
    return (folder := plain_name(file.parent.name)) != name and folder in known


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
    rest = [folder for folder in folders if folder.name.lower() not in _TEST]
    if len(rest) == 1 and rest[0].name.lower() in _TRAIN and finder.folders(rest[0]):
        files, notes = _class_files(rest[0], finder)
        return files, notes + [f"Left out {other}." for other in folders if other not in rest]
    if len(folders) == 1:
        return {plain_name(folders[0].name): finder.images(folders[0])}, []
    layout = find_layout(root, finder)
    tests = [f"Left out {layout.test_root}."] if layout.test_root else []
    return layout.train, layout.notes + tests
