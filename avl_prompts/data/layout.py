"""Tell which of a user's folders are domains, which are splits, and which are classes."""

from collections.abc import Sequence
from itertools import product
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
    test_root: Path | None = None


def find_layout(root: Path, finder: FileFinder) -> Layout:
    folders = finder.folders(root)
    tests, trains = (_named(folders, words) for words in (_TEST, _TRAIN))
    flat = [path for path in trains if not _has_classes(_unwrapped(path, finder), finder)]
    trains = [path for path in trains if path not in flat]
    others = [path for path in folders if path not in (*trains, *tests) and finder.images(path)]
    for path in flat if tests and not trains else ():
        # Among other classes, "train" and "train station" may be classes too.
        if others == [path] or not (path.name.lower() in _TRAIN or " " in path.name):
            raise ValueError(
                f"{path} holds training images without class folders, so they have no labels. "
                "Sort the images of each split into one folder for each class."
            )
    # "train" beside classes, without a test folder, is a class itself, as it is in CIFAR-100.
    if not trains or (not tests and others and _has_own_images(trains[0], finder)):
        return _without_splits(root, [p for p in tests if p.name.lower() in _TEST], finder)
    tests, trains = ([_unwrapped(path, finder) for path in own] for own in (tests, trains))
    if not tests and others:
        raise ValueError(
            f"Cannot tell whether {trains[0]} is one class beside {others[0].name}, or holds the "
            "training classes. If it holds them, pass it as the data, or name the test folder "
            "test or val."
        )
    train = _classes(trains[0], finder)
    labelled = [path for path in tests if _is_labelled(path, train, finder)]
    notes = [_unlabelled(path) for path in tests if path not in labelled and finder.images(path)]
    notes += [f"Left out {path}." for path in (*trains[1:], *labelled[1:], *others)]
    if not labelled:
        return Layout(trains[0], train, None, notes)
    test = _classes(labelled[0], finder)
    if unknown := sorted(test.keys() - train.keys()):
        raise ValueError(f"{labelled[0]} has classes that the training folder lacks: {unknown}")
    if missing := sorted(train.keys() - test.keys()):
        raise ValueError(f"{labelled[0]} lacks these training classes: {missing}")
    return Layout(trains[0], train, test, notes, labelled[0])


def find_domains(root: Path, finder: FileFinder, chosen: Sequence[str]) -> dict[str, Layout]:
    """The layout of each `chosen` folder in `root`, or of them all, sorted by name."""
    found = {plain_name(path.name): path for path in finder.folders(root)}
    names = sorted(map(plain_name, chosen or found))
    if unknown := [name for name in names if name not in found]:
        raise ValueError(f"{root} has no domain {unknown[0]!r}. It has {', '.join(found)}.")
    if not len(set(names)) == len(names) > 1:
        raise ValueError(f"There must be two or more domains, each named once. Got {names}.")
    for path in map(found.__getitem__, names):
        is_split = path in _named([*found.values()], (*_TRAIN, *_TEST))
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


def _without_splits(root: Path, tests: list[Path], finder: FileFinder) -> Layout:
    for path in tests:
        if _has_classes(_unwrapped(path, finder), finder):
            raise ValueError(f"{path} holds test classes, but {root} has no train folder")
    classes = _classes(root, finder, leaving=tuple(tests))
    notes = [_unlabelled(path) for path in tests]
    inner = {
        tuple(p.name for p in finder.folders(f)) for f in finder.folders(root) if f not in tests
    }
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        notes.append(
            f"The classes are the folders in {root}, and not the sub-folders that all of them "
            f"have, such as {names[0]}. If they are domains, use --scenario domain."
        )
    return Layout(root, classes, None, notes)


def _classes(
    parent: Path, finder: FileFinder, leaving: tuple[Path, ...] = ()
) -> dict[str, list[Path]]:
    for folder in finder.folders(parent):
        inner = {path.name.lower() for path in finder.folders(folder)}
        if folder not in leaving and inner & set(_TRAIN) and inner & set(_TEST):
            raise ValueError(
                f"{folder} holds train and test folders, so it is not one class. Pass that folder "
                "as the data, or put the class folders inside train/ and test/. If it is a "
                "domain, use --scenario domain, or domains=True in load_images."
            )
    return finder.classes(parent, leaving)


def _named(folders: list[Path], words: Sequence[str]) -> list[Path]:
    """Those such as `Testing`, or `seg_test` beside `seg_train`, in the order of `words`."""
    names, found = {path.name.lower() for path in folders}, []
    for word, path in product(words, folders):
        name = path.name.lower()
        twins = {name.replace(word, other) for other in (_TEST if word in _TRAIN else _TRAIN)}
        if path not in found and (name == word or names & twins - {name}):
            found.append(path)
    return found


def _unwrapped(split: Path, finder: FileFinder) -> Path:
    """Unpacking an archive into a folder often leaves its classes one level further down."""
    inner = finder.folders(split)
    is_wrapped = len(inner) == 1 and _has_classes(inner[0], finder)
    return inner[0] if is_wrapped and not _has_own_images(split, finder) else split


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
