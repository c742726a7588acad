"""Find the image files in a user's folder, and its domains, splits and classes."""

import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from avl_prompts.data.decoding import EXTENSIONS
from avl_prompts.storage.files import holds_our_output

# What file managers, network drives and archivers leave among a user's folders.
_CLUTTER = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "@recently-snapshot", "@__thumb"),
    *("#recycle", "#snapshot", "$recycle.bin", "system volume information", "lost+found"),
}
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")  # In order of preference.


class FileFinder:
    """Lists folders and image files, and records in `skipped` whatever is not data."""

    def __init__(self) -> None:
        self.skipped: set[Path] = set()
        self._outputs: set[Path] = set()
        self._images: dict[Path, list[Path]] = {}
        self._subfolders: dict[Path, list[Path]] = {}

    def folders(self, parent: Path) -> list[Path]:
        """List the sub-folders by name, except those that hold only this library's output."""
        if parent not in self._subfolders:
            self._subfolders[parent] = [path for path in self._entries(parent) if path.is_dir()]
        return [
            path
            for path in self._subfolders[parent]
            if self.images(path) or not any(path in output.parents for output in self._outputs)
        ]

    def images(self, folder: Path) -> list[Path]:
        """List the image files at any depth below `folder`, sorted by name."""
        if folder not in self._images:
            if folder.is_symlink() and any(folder.samefile(above) for above in folder.parents):
                raise ValueError(
                    f"{folder} is a link to a folder that contains it. Remove the link."
                )
            self._images[folder] = files = []
            self._subfolders[folder] = subfolders = []
            for path in self._entries(folder):
                if path.is_dir():
                    subfolders.append(path)
                    files += self.images(path)
                elif path.suffix.lower() in EXTENSIONS:
                    files.append(path)
                else:
                    self.skipped.add(path)
        return self._images[folder]

    def classes(self, parent: Path, leaving: tuple[Path, ...] = ()) -> dict[str, list[Path]]:
        """List the image files of each class folder, with classes and files sorted by name."""
        paths = [path for path in self.folders(parent) if path not in leaving]
        classes = {normalise_name(path.name): list(self.images(path)) for path in paths}
        if len(classes) < len(paths):
            raise ValueError(
                f"Two class folders in {parent} have names that differ only in how accents are "
                "stored. Merge them, or rename one."
            )
        if len(classes) < 2:
            raise ValueError(
                f"{parent} must hold two or more class folders, and has {len(classes)}"
            )
        if empty := [name for name, files in classes.items() if not files]:
            raise ValueError(f"These class folders in {parent} have no images: {empty}")
        return dict(sorted(classes.items()))

    def _entries(self, folder: Path) -> list[Path]:
        entries = []
        for path in sorted(folder.iterdir(), key=lambda path: path.name):
            if path.name.startswith(".") or path.name.lower() in _CLUTTER:
                self.skipped.add(path)
            elif not path.exists():
                raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist")
            elif path.is_dir() and holds_our_output(path):
                self.skipped.add(path)
                self._outputs.add(path)
            else:
                entries.append(path)
        return entries


def normalise_name(name: str) -> str:
    """Compose a name's accents, which macOS stores decomposed and other systems do not."""
    return unicodedata.normalize("NFC", name)


class Layout(NamedTuple):
    """The image files of each class. `test` is None if the folder has no labelled test split."""

    root: Path
    """The folder that holds the training classes."""
    train: dict[str, list[Path]]
    test: dict[str, list[Path]] | None
    notes: list[str]
    """Remarks for the summary, such as which folders were left out."""
    test_root: Path | None = None
    """The folder that holds the test classes."""


def find_layout(root: Path, finder: FileFinder) -> Layout:
    """Work out which folders in `root` are splits, and which are classes."""
    folders = finder.folders(root)
    tests, trains = (_split_folders(folders, words) for words in (TEST_FOLDERS, TRAIN_FOLDERS))
    flat = [path for path in trains if not _has_classes(_unwrap(path, finder), finder)]
    trains = [path for path in trains if path not in flat]
    others = [path for path in folders if path not in (*trains, *tests) and finder.images(path)]
    for path in flat if tests and not trains else ():
        # Among other classes, "train" and "train station" may be classes too.
        if others == [path] or not (path.name.lower() in TRAIN_FOLDERS or " " in path.name):
            raise ValueError(
                f"{path} holds training images without class folders, so they have no labels. "
                "Sort the images of each split into one folder for each class."
            )
    # "train" beside classes, without a test folder, is a class itself, as it is in CIFAR-100.
    if not trains or (not tests and others and _has_own_images(trains[0], finder)):
        return _layout_without_splits(
            root, [p for p in tests if p.name.lower() in TEST_FOLDERS], finder
        )
    tests, trains = ([_unwrap(path, finder) for path in own] for own in (tests, trains))
    if not tests and others:
        raise ValueError(
            f"Cannot tell whether {trains[0]} is one class beside {others[0].name}, or holds the "
            "training classes. If it holds them, pass it as the data, or name the test folder "
            "test or val."
        )
    train = _class_files(trains[0], finder)
    labelled = [path for path in tests if _is_labelled(path, train, finder)]
    notes = [
        _unlabelled_note(path) for path in tests if path not in labelled and finder.images(path)
    ]
    notes += [f"Left out {path}." for path in (*trains[1:], *labelled[1:], *others)]
    if not labelled:
        return Layout(trains[0], train, None, notes)
    test = _class_files(labelled[0], finder)
    if unknown := sorted(test.keys() - train.keys()):
        raise ValueError(f"{labelled[0]} has classes that the training folder lacks: {unknown}")
    if missing := sorted(train.keys() - test.keys()):
        raise ValueError(f"{labelled[0]} lacks these training classes: {missing}")
    return Layout(trains[0], train, test, notes, labelled[0])


def find_domains(root: Path, finder: FileFinder, chosen: Sequence[str]) -> dict[str, Layout]:
    """Find the layout of each `chosen` folder in `root`, or of every folder, sorted by name."""
    found = {normalise_name(path.name): path for path in finder.folders(root)}
    names = sorted(map(normalise_name, chosen or found))
    if unknown := [name for name in names if name not in found]:
        raise ValueError(f"{root} has no domain {unknown[0]!r}. It has {', '.join(found)}.")
    if not len(set(names)) == len(names) > 1:
        raise ValueError(f"There must be two or more domains, each named once. Got {names}.")
    for path in map(found.__getitem__, names):
        is_split = path in _split_folders([*found.values()], (*TRAIN_FOLDERS, *TEST_FOLDERS))
        if is_split or not finder.folders(path):
            raise ValueError(
                f"{path} {'is a split' if is_split else 'has no class folders'}, so it is not a "
                "domain. The layout must be DOMAIN/CLASS/ or DOMAIN/SPLIT/CLASS/."
            )
    layouts = {name: find_layout(found[name], finder) for name in names}
    for name, layout in layouts.items():
        others = {c for other in layouts.values() if other is not layout for c in other.train}
        if others.isdisjoint(layout.train):
            raise ValueError(f"{found[name]} shares no class with the other domains")
        if lacking := sorted(others - layout.train.keys()):
            layout.notes.append(f"{name} lacks {len(lacking)} class(es), such as {lacking[0]}.")
    return layouts


def _layout_without_splits(root: Path, tests: list[Path], finder: FileFinder) -> Layout:
    for path in tests:
        if _has_classes(_unwrap(path, finder), finder):
            raise ValueError(f"{path} holds test classes, but {root} has no train folder")
    classes = _class_files(root, finder, leaving=tuple(tests))
    notes = [_unlabelled_note(path) for path in tests]
    inner = {
        tuple(p.name for p in finder.folders(f)) for f in finder.folders(root) if f not in tests
    }
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        notes.append(
            f"The classes are the folders in {root}, and not the sub-folders that all of them "
            f"have, such as {names[0]}. If they are domains, use --scenario domain."
        )
    return Layout(root, classes, None, notes)


def _class_files(
    parent: Path, finder: FileFinder, leaving: tuple[Path, ...] = ()
) -> dict[str, list[Path]]:
    for folder in finder.folders(parent):
        inner = {path.name.lower() for path in finder.folders(folder)}
        if folder not in leaving and inner & set(TRAIN_FOLDERS) and inner & set(TEST_FOLDERS):
            raise ValueError(
                f"{folder} holds train and test folders, so it is not one class. Pass that folder "
                "as the data, or put the class folders inside train/ and test/. If it is a "
                "domain, use --scenario domain, or domains=True in load_images."
            )
    return finder.classes(parent, leaving)


def _split_folders(folders: list[Path], words: Sequence[str]) -> list[Path]:
    """Find the folders such as `Testing`, or `seg_test` beside `seg_train`, in `words`' order."""
    names, found = {path.name.lower() for path in folders}, []
    for word, path in product(words, folders):
        name = path.name.lower()
        twins = {
            name.replace(word, other)
            for other in (TEST_FOLDERS if word in TRAIN_FOLDERS else TRAIN_FOLDERS)
        }
        if path not in found and (name == word or names & twins - {name}):
            found.append(path)
    return found


def _unwrap(split: Path, finder: FileFinder) -> Path:
    """Step into a split's only sub-folder if it holds the classes, as after unzipping."""
    inner = finder.folders(split)
    is_wrapped = len(inner) == 1 and _has_classes(inner[0], finder)
    return inner[0] if is_wrapped and not _has_own_images(split, finder) else split


def _has_classes(folder: Path, finder: FileFinder) -> bool:
    return sum(bool(finder.images(path)) for path in finder.folders(folder)) > 1


def _has_own_images(folder: Path, finder: FileFinder) -> bool:
    return any(path.parent == folder for path in finder.images(folder))


def _is_labelled(folder: Path, train: dict[str, list[Path]], finder: FileFinder) -> bool:
    """Whether a test folder has class folders. A single one such as `images` does not count."""
    known = any(normalise_name(path.name) in train for path in finder.folders(folder))
    return known or _has_classes(folder, finder)


def _unlabelled_note(folder: Path) -> str:
    return f"Left out {folder}, whose images have no labels. If it is a class, rename it."
