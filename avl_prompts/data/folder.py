"""A user's folder of class folders."""

import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from avl_prompts.data.decoding import read_square, shorter_side
from avl_prompts.data.images import ImageData, Images

_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".ppm", ".pgm"),
}
_DECODERS = 8  # How many images are in memory at once while they are checked.
_CHUNK = 64
_TEST_FOLDERS = ("test", "val", "valid", "validation")


def load_folder(
    root: Path, train_per_class: int | None, test_per_class: int | None, max_side: int, seed: int
) -> ImageData:
    """Index `root`, and check that every image in use can be read. Files are read on demand.

    All images become squares of one size: the longest shorter side among them, up to `max_side`.
    """
    folders = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    test_folder = next((folders[name] for name in _TEST_FOLDERS if name in folders), None)
    # "train" beside classes, without a test folder, is a class itself, as it is in CIFAR-100.
    has_splits = "train" in folders and (test_folder is not None or len(folders) == 1)
    files = class_files(folders["train"] if has_splits else root)
    names = list(files)
    if has_splits and test_folder is not None:
        test_files = class_files(test_folder)
        if unknown := sorted(test_files.keys() - files.keys()):
            raise ValueError(f"{test_folder} has classes that training lacks: {unknown}")
        if missing := sorted(files.keys() - test_files.keys()):
            raise ValueError(f"{test_folder} lacks these training classes: {missing}")
        train, test = _images(files, names, max_side), _images(test_files, names, max_side)
    else:
        if lone := [name for name in names if len(files[name]) < 2]:
            raise ValueError(f"These classes need a second image, to have one for testing: {lone}")
        train, test = _images(files, names, max_side).split(seed)
    data = ImageData(train, test, names).first_per_class(train_per_class, test_per_class)
    with ThreadPoolExecutor(_DECODERS) as pool:
        paths = [*data.train.items, *data.test.items]
        chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
        side = max(pool.map(lambda chunk: max(map(shorter_side, chunk)), chunks))
    read = partial(read_square, side=min(side, max_side))
    return ImageData(replace(data.train, read=read), replace(data.test, read=read), names)


def _images(files: dict[str, list[Path]], names: list[str], side: int) -> Images:
    paths = [path for name in names for path in files[name]]
    targets = [label for label, name in enumerate(names) for _ in files[name]]
    return Images(paths, targets, partial(read_square, side=side))


def class_files(folder: Path) -> dict[str, list[Path]]:
    """The image files of each class folder, with both sorted by name."""
    paths = [path for path in _visible(folder) if path.is_dir()]
    # macOS stores accented names decomposed, and other systems do not.
    classes = {unicodedata.normalize("NFC", path.name): image_files(path) for path in paths}
    if len(classes) < len(paths):
        raise ValueError(f"Two class folders in {folder} differ only in how accents are stored")
    for path, files in zip(paths, classes.values(), strict=True):
        parents = {file.parent for file in files}
        if len(parents) > 1 and path not in parents:
            raise ValueError(
                f"{path} holds folders of images, so it is not one class. Use class folders "
                "alone, or inside train/ and test/ (or val/)."
            )
    if len(classes) < 2:
        raise ValueError(f"{folder} must hold two or more class folders, and has {len(classes)}")
    if empty := [name for name, files in classes.items() if not files]:
        raise ValueError(f"These class folders in {folder} have no images: {empty}")
    return dict(sorted(classes.items()))


def image_files(folder: Path) -> list[Path]:
    files = []
    for path in _visible(folder):
        if path.is_dir():
            files += image_files(path)
        elif path.suffix.lower() in _EXTENSIONS:
            files.append(path)
    return files


def _visible(folder: Path) -> list[Path]:
    paths = (p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")
    return sorted(paths, key=lambda path: path.name)
