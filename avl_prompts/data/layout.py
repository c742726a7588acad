"""Tell which of a user's folders are splits, and which are classes."""

import re
from pathlib import Path
from typing import NamedTuple

from avl_prompts.data.files import FileFinder, plain_name

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # In order of preference.


class Layout(NamedTuple):
    root: Path
    """The folder that holds the training classes."""
    train: dict[str, list[Path]]
    test: dict[str, list[Path]] | None
    notes: list[str]


def find_layout(root: Path, finder: FileFinder) -> Layout:
    folders = finder.folders(root)
    tests = [path for word in _TEST for path in folders if _is_named(path, word, finder)]
    trains = [path for word in _TRAIN for path in folders if _is_named(path, word, finder)]
    trains = [path for path in trains if _has_classes(path, finder)]
    others = [path for path in folders if path not in (*trains, *tests) and finder.images(path)]
    # "train" beside classes, without a test folder, is a class itself, as it is in CIFAR-100.
    if not trains or (not tests and others and _has_own_images(trains[0], finder)):
        return _without_splits(root, tests, finder)
    if not tests and others:
        raise ValueError(
            f"Cannot tell whether {trains[0]} is a class or holds the classes, beside "
            f"{others[0].name}. Pass that folder itself, or name the test folder test or val."
        )
    train = _classes(trains[0], finder)
    labelled = [path for path in tests if _is_labelled(path, train, finder)]
    notes = [_unlabelled(path) for path in tests if path not in labelled and finder.images(path)]
    notes += [f"Left out {path}." for path in (*trains[1:], *labelled[1:], *others)]
    if not labelled:
        return Layout(trains[0], train, None, notes)
    test = _classes(labelled[0], finder)
    if unknown := sorted(test.keys() - train.keys()):
        raise ValueError(f"{labelled[0]} has classes that training lacks: {unknown}")
    if missing := sorted(train.keys() - test.keys()):
        raise ValueError(f"{labelled[0]} lacks these training classes: {missing}")
    return Layout(trains[0], train, test, notes)


def _without_splits(root: Path, tests: list[Path], finder: FileFinder) -> Layout:
    for path in tests:
        if _has_classes(path, finder):
            raise ValueError(f"{path} holds test classes, but {root} has no train folder")
    classes = _classes(root, finder, leaving=tuple(tests))
    notes = [_unlabelled(path) for path in tests]
    inner = {
        tuple(p.name for p in finder.folders(f)) for f in finder.folders(root) if f not in tests
    }
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        notes.append(
            f"The classes are the folders in {root}, and not the sub-folders that all of them "
            f"have, such as {names[0]}."
        )
    return Layout(root, classes, None, notes)


def _classes(
    parent: Path, finder: FileFinder, leaving: tuple[Path, ...] = ()
) -> dict[str, list[Path]]:
    for folder in finder.folders(parent):
        inner = {path.name.lower() for path in finder.folders(folder)}
        if folder not in leaving and inner & set(_TRAIN) and inner & set(_TEST):
            raise ValueError(
                f"{folder} holds splits, so it is not one class. Pass that folder, or put the "
                "class folders inside train/ and test/."
            )
    return finder.classes(parent, leaving)


def _is_named(path: Path, word: str, finder: FileFinder) -> bool:
    """Such as `Testing`, or `seg_test` if it holds classes: `test tube` may be a class."""
    name = path.name.lower()
    if name == word:
        return True
    if word not in re.split(r"[\W_]+", name) or not _has_classes(path, finder):
        return False
    twins = {name.replace(word, other) for other in (_TEST if word in _TRAIN else _TRAIN)}
    return any(sibling.name.lower() in twins for sibling in finder.folders(path.parent))


def _has_classes(folder: Path, finder: FileFinder) -> bool:
    return sum(bool(finder.images(path)) for path in finder.folders(folder)) > 1


def _has_own_images(folder: Path, finder: FileFinder) -> bool:
    return any(path.parent == folder for path in finder.images(folder))


def _is_labelled(folder: Path, train: dict[str, list[Path]], finder: FileFinder) -> bool:
    """Unlabelled images lie in the folder itself, or in one such as `images`."""
    known = any(plain_name(path.name) in train for path in finder.folders(folder))
    return known or _has_classes(folder, finder)


def _unlabelled(folder: Path) -> str:
    return f"Left out {folder}, whose images have no labels. If it is a class, rename it."
