"""CIFAR-100, ImageNet-R, TinyImageNet and CUB-200, each read from its own layout."""

import hashlib
import re
from collections.abc import Collection, Mapping
from importlib.resources import files as package_files
from pathlib import Path

import torch
from timm.data import ImageNetInfo
from torchvision.datasets import CIFAR100

from avl_prompts.data.decoding import read_file
from avl_prompts.data.download import Archive
from avl_prompts.data.files import FileFinder
from avl_prompts.data.images import ImageData, Images, held_out
from avl_prompts.data.layout import find_layout
from avl_prompts.text import read_text

ARCHIVES = {
    "cifar100": Archive("CIFAR-100", CIFAR100.url, CIFAR100.tgz_md5, CIFAR100.base_folder, 100),
    "imagenet-r": Archive(
        "ImageNet-R",
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "a61312130a589d0ca1a8fca1f2bd3337",
        "imagenet-r",
    ),
    "tiny-imagenet": Archive(
        "TinyImageNet",
        "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "tiny-imagenet-200",
    ),
    "cub200": Archive(
        "CUB-200",
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
    ),
}
TINY_SIDE = 64

_Files = Mapping[str, list[Path]]  # By class, in label order.


def cifar100(folder: Path) -> ImageData:
    try:
        train, test = (CIFAR100(folder.parent, train=train) for train in (True, False))
    except RuntimeError as error:
        raise ValueError(
            f"{folder} is an incomplete or damaged CIFAR-100. Move it away, and a new copy will "
            "be unpacked or downloaded."
        ) from error
    splits = (
        Images(list(split.data.transpose(0, 3, 1, 2)), split.targets, torch.from_numpy)
        for split in (train, test)
    )
    return ImageData(next(splits), next(splits), train.classes)


def imagenet_r(folder: Path, test_list: Path | None) -> ImageData:
    """Without a list or a test folder, a class's test images are those whose names hash lowest."""
    layout = find_layout(folder, FileFinder())
    own = package_files("timm.data").joinpath("_info/imagenet_r_synsets.txt").read_text("ascii")
    if strangers := sorted(layout.train.keys() - own.split()):
        raise ValueError(
            f"{layout.root} holds the folder {strangers[0]}, which is no class of ImageNet-R. "
            "Those have WordNet ids as their names, such as n01443537."
        )
    files = {c: paths + (layout.test or {}).get(c, []) for c, paths in layout.train.items()}
    if test_list is not None:
        tested = _listed(test_list, files)
    elif layout.test is not None:
        tested = {path for paths in layout.test.values() for path in paths}
    else:
        tested = {
            path
            for paths in files.values()
            for path in sorted(paths, key=_name_hash)[: held_out(len(paths))]
        }
    info = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    assert isinstance(info, dict)
    readme = folder / "README.txt"  # The archive's own names. Many copies have lost the file.
    names = info | dict(_pairs(readme) if readme.exists() else ())
    return _split(files, tested, [_first_name(names.get(wnid, wnid)) for wnid in files])


def tiny_imagenet(folder: Path) -> ImageData:
    """The test set is the labelled `val` images."""
    files = FileFinder().classes(folder / "train")
    tested = set()
    for name, rest in sorted(_pairs(folder / "val" / "val_annotations.txt")):
        if (wnid := rest.split()[0]) not in files:
            raise ValueError(f"{folder / 'train'} lacks the class {wnid} of the test image {name}")
        files[wnid].append(path := folder / "val" / "images" / name)
        tested.add(path)
    words = dict(_pairs(folder / "words.txt"))
    names = [_first_name(words.get(wnid, wnid)) for wnid in files]
    return _split(files, tested, names)


def cub200(folder: Path) -> ImageData:
    """Whole photographs, not the bounding boxes."""
    paths = {key: folder / "images" / name for key, name in _pairs(folder / "images.txt")}
    trains = dict(_pairs(folder / "train_test_split.txt"))
    if trains.keys() != paths.keys():
        raise ValueError(f"images.txt and train_test_split.txt in {folder} list different images")
    files: dict[str, list[Path]] = {}
    for path in sorted(paths.values(), key=lambda path: path.parts):
        files.setdefault(path.parent.name, []).append(path)
    names = [_first_name(name.partition(".")[2]) for name in files]
    return _split(files, {paths[key] for key in paths if trains[key] != "1"}, names)


def _split(files: _Files, tested: Collection[Path], names: list[str]) -> ImageData:
    """`load_images` gives these images their size and their cache."""
    labelled = [(path, label) for label, paths in enumerate(files.values()) for path in paths]
    if missing := [path for path, _ in labelled if not path.is_file()]:
        raise ValueError(f"The dataset lacks {len(missing)} image(s), such as {missing[0]}")
    splits = []
    for split in ("training", "test"):
        rows = [row for row in labelled if (row[0] in tested) == (split == "test")]
        labels = [label for _, label in rows]
        if empty := sorted(set(range(len(files))) - set(labels)):
            raise ValueError(f"The class {list(files)[empty[0]]} has no {split} image")
        splits.append(Images([path for path, _ in rows], labels, read_file))  # type: ignore[arg-type]
    return ImageData(splits[0], splits[1], names)


def _listed(test_list: Path, files: _Files) -> set[Path]:
    """A line names an image by a path that ends in CLASS/FILE, and may go on with a label."""
    known = {f"{wnid}/{path.name}": path for wnid, paths in files.items() for path in paths}
    tested = set()
    for number, line in enumerate(_lines(test_list), start=1):
        if line:
            path = re.sub(r"[\s,]+\d+$", "", line).replace("\\", "/")
            if (name := "/".join(path.split("/")[-2:])) not in known:
                raise ValueError(f"Line {number} of {test_list} names no image: {line!r}")
            tested.add(known[name])
    return tested


def _pairs(path: Path) -> list[tuple[str, str]]:
    """Each line's first word, and the rest of it."""
    rows = (line.split(maxsplit=1) for line in _lines(path))
    return [(row[0], row[1]) for row in rows if len(row) == 2]


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]


def _first_name(synonyms: str) -> str:
    return synonyms.split(",")[0].replace("_", " ")


def _name_hash(path: Path) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode()).digest()
