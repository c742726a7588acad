"""`load_images`, and the datasets that it knows by name."""

import hashlib
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPException
from importlib.resources import files as package_files
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from avalanche.benchmarks.datasets import default_dataset_location
from sklearn.datasets import load_digits
from timm.data import ImageNetInfo
from torchvision.datasets import CIFAR100
from torchvision.datasets.utils import check_md5, download_url, extract_archive

from avl_prompts.checks import check_choice, check_counts, check_non_negative
from avl_prompts.data.cache import PixelCache
from avl_prompts.data.catalogue import CACHE_MB, DATASET_NAMES, Files, as_paths, check_source
from avl_prompts.data.decoding import BIT_DEPTHS
from avl_prompts.data.folder import Split, load_folder
from avl_prompts.data.images import ImageData, Images, held_out_count
from avl_prompts.data.layout import FileFinder, find_layout
from avl_prompts.data.lists import read_list
from avl_prompts.storage.files import sole_writer
from avl_prompts.text import read_text


@dataclass(frozen=True)
class Archive:
    """A dataset's download. The file at `url` unpacks to the single folder `folder`."""

    title: str
    url: str
    md5: str
    folder: str
    classes: int = 200

    def fetch(self, root: Path) -> Path:
        """Return the dataset's folder in `root`, downloading and unpacking it if necessary.

        The work is done in a hidden folder, and only complete results are renamed into place.
        """
        target = root if root.name == self.folder and _is_unpacked(root) else root / self.folder
        if not target.is_dir():
            with sole_writer(root, self.folder, wait=True):
                if not target.is_dir():
                    self._unpack(root, target)
        return target

    def _unpack(self, root: Path, target: Path) -> None:
        archive, scratch = root / self.url.rpartition("/")[2], root / f".{self.folder}.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            if not archive.exists():
                self._download(scratch, archive)
            elif not check_md5(archive, self.md5):
                raise ValueError(
                    f"{archive} is incomplete, or is not {self.title}: its MD5 should be "
                    f"{self.md5}. Move it away, and it will be downloaded again."
                )
            extract_archive(archive, scratch)
            (scratch / self.folder).rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _download(self, scratch: Path, archive: Path) -> None:
        try:
            download_url(self.url, scratch, archive.name, self.md5)
        except (OSError, RuntimeError, HTTPException) as error:
            raise OSError(
                f"Cannot get {self.title} ({error}). Try again, or download {self.url} into "
                f"{archive.parent}."
            ) from error
        (scratch / archive.name).rename(archive)


def _is_unpacked(folder: Path) -> bool:
    """Whether `folder` is the dataset itself, and not a download folder of the same name."""
    inside = [path.name for path in folder.glob("[!.]*")]
    return bool(inside) and not any(name.startswith(folder.name) for name in inside)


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
_AVALANCHE_FOLDERS = {"tiny-imagenet": "tinyimagenet", "cub200": "CUB_200_2011"}
_TINY_IMAGENET_SIDE = 64
_Files = Mapping[str, list[Path]]  # Each class's files, in label order.


def load_images(
    source: str | Path,
    *,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
    download_dir: str | Path | None = None,
    train_list: Files = None,
    test_list: Files = None,
    max_side: int = 256,
    seed: int = 0,
    split: Split | None = None,
    bit_depth: int | None = None,
    cache_mb: float = CACHE_MB,
    domains: bool | Sequence[str] = False,
    with_test: bool = True,
    verbose: bool = True,
) -> ImageData:
    """Load a named dataset or a folder of class folders as uint8 images.

    Args:
        source: "digits", "cifar100", "imagenet-r", "tiny-imagenet", "cub200", or a folder.
        train_per_class: Keep only this many training images of each class, starting from the first.
        test_per_class: The same for test images.
        download_dir: Where a named dataset is stored. The default is Avalanche's dataset folder.
        train_list: One or several files that list the training images with their labels, as lines
            of `path label`, as CSV, or as YAML with the lists `data` and `targets`.
        test_list: The same for the test images. Without it, the training list is split as a folder
            is. For "imagenet-r" it may stand alone, and all other images are then for training.
        max_side: Larger images are shrunk to this side, in pixels.
        seed: The seed that splits a folder without test images of its own.
        split: How such a folder is split. "stable", the default, tests about a fifth of each class,
            and keeps an image in its set when other files are added or removed. "exact" tests
            exactly a fifth.
        bit_depth: The real depth of a folder's 16-bit files. The default is the smallest depth that
            holds all their values.
        cache_mb: The most MiB of decoded images to keep in a temporary file while they are in use.
            0 decodes each file at every use.
        domains: Read a folder of domains, for `domain_benchmark`. True reads all of them, and a
            list of names sets their order. The counts per class then apply to each domain.
        with_test: False leaves the test set empty and undecoded, for `ImageData.validation`.
        verbose: Print what was found in a folder and what was left out. The result's `summary`
            holds the same text.

    Returns:
        The training and test images, with their class names.
    """
    check_counts(train_per_class=train_per_class, test_per_class=test_per_class, max_side=max_side)
    check_non_negative(cache_mb=cache_mb)
    check_source(source, train_list, test_list)
    check_choice("split", split or "stable", get_args(Split))
    if bit_depth not in (None, *BIT_DEPTHS):
        raise ValueError(f"bit_depth must be one of {BIT_DEPTHS}, got {bit_depth!r}")
    if isinstance(domains, str):
        raise ValueError(f"domains must be True or a list of names, got {domains!r}")
    lists = as_paths(train_list), as_paths(test_list)
    if domains and source in DATASET_NAMES and not train_list:
        raise ValueError(f"{source} has no domains. Pass a folder of DOMAIN/CLASS/ folders.")
    test_per_class = test_per_class if with_test else 0
    if source not in DATASET_NAMES or train_list:
        root = (
            _fetch(source, download_dir) if source in DATASET_NAMES else Path(source).expanduser()
        )
        data = load_folder(
            root / "images" if source == "cub200" else root,
            train_per_class,
            test_per_class,
            max_side=max_side,
            seed=seed,
            split=split,
            bit_depth=bit_depth,
            cache_mb=cache_mb,
            domains=domains,
            lists=lists,
        )
        if source in DATASET_NAMES:
            data = replace(data, class_names=_readable_names(source, root, data.class_names))
        if verbose:
            print(data.summary, file=sys.stderr)
        return replace(data, source=str(source))
    data = replace(_named_dataset(source, download_dir, lists[1]), source=source)
    data = data.first_per_class(train_per_class, test_per_class)
    if source in ("digits", "cifar100"):  # Their pixels are in memory.
        return data
    side = min(max_side, _TINY_IMAGENET_SIDE) if source == "tiny-imagenet" else max_side
    cache = PixelCache([*data.train.items, *data.test.items], side, cache_mb)
    return replace(data, train=replace(data.train, read=cache), test=replace(data.test, read=cache))


def _fetch(name: str, download_dir: str | Path | None) -> Path:
    root = download_dir or default_dataset_location(_AVALANCHE_FOLDERS.get(name, name))
    return ARCHIVES[name].fetch(Path(root).expanduser())


def _named_dataset(name: str, download_dir: str | Path | None, test_lists: list[Path]) -> ImageData:
    if name == "digits":
        return _digits()
    archive, folder = ARCHIVES[name], _fetch(name, download_dir)
    if name == "cifar100":
        return cifar100(folder)
    if name == "imagenet-r":
        data = imagenet_r(folder, test_lists)
    else:
        data = cub200(folder) if name == "cub200" else tiny_imagenet(folder)
    if len(data.class_names) != archive.classes:
        raise ValueError(
            f"{folder} has {len(data.class_names)} classes, and {archive.title} has "
            f"{archive.classes}. Move it away to get a whole copy, or name it as a plain folder."
        )
    return data


def _digits() -> ImageData:
    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    images = Images(list(pixels), digits.target.tolist(), torch.from_numpy)
    return ImageData(*images.split(seed=0), [str(name) for name in digits.target_names])


def cifar100(folder: Path) -> ImageData:
    try:
        train, test = (CIFAR100(folder.parent, train=train) for train in (True, False))
    except RuntimeError as error:
        raise ValueError(
            f"{folder} is an incomplete or damaged CIFAR-100. Move it away, and a new copy will "
            "be unpacked or downloaded."
        ) from error
    train_images, test_images = (
        Images(list(split.data.transpose(0, 3, 1, 2)), split.targets, torch.from_numpy)
        for split in (train, test)
    )
    return ImageData(train_images, test_images, train.classes)


def imagenet_r(folder: Path, test_lists: Sequence[Path] = ()) -> ImageData:
    """Load ImageNet-R. Without a test list or folder, test on the names that hash lowest."""
    layout = find_layout(folder, FileFinder())
    wnids = package_files("timm.data").joinpath("_info/imagenet_r_synsets.txt").read_text("ascii")
    if unknown := sorted(layout.train.keys() - wnids.split()):
        raise ValueError(
            f"{layout.root} holds the folder {unknown[0]}, which is no class of ImageNet-R. "
            "Those have WordNet ids as their names, such as n01443537."
        )
    files = {c: paths + (layout.test or {}).get(c, []) for c, paths in layout.train.items()}
    if test_lists:
        tested = _read_test_lists(test_lists, files)
    elif layout.test is not None:
        tested = {path for paths in layout.test.values() for path in paths}
    else:
        tested = {
            path
            for paths in files.values()
            for path in sorted(paths, key=_name_hash)[: held_out_count(len(paths))]
        }
    return _split_files(files, tested, _readable_names("imagenet-r", folder, [*files]))


def tiny_imagenet(folder: Path) -> ImageData:
    """Load TinyImageNet, with the labelled `val` images as the test set."""
    files = FileFinder().classes(folder / "train")
    tested = set()
    for name, rest in sorted(_read_pairs(folder / "val" / "val_annotations.txt")):
        if (wnid := rest.split()[0]) not in files:
            raise ValueError(f"{folder / 'train'} lacks the class {wnid} of the test image {name}")
        files[wnid].append(path := folder / "val" / "images" / name)
        tested.add(path)
    return _split_files(files, tested, _readable_names("tiny-imagenet", folder, [*files]))


def cub200(folder: Path) -> ImageData:
    """Load CUB-200's whole photographs, without cropping them to their bounding boxes."""
    paths = {key: folder / "images" / name for key, name in _read_pairs(folder / "images.txt")}
    trains = dict(_read_pairs(folder / "train_test_split.txt"))
    if trains.keys() != paths.keys():
        raise ValueError(f"images.txt and train_test_split.txt in {folder} list different images")
    files: dict[str, list[Path]] = {}
    for path in sorted(paths.values(), key=lambda path: path.parts):
        files.setdefault(path.parent.name, []).append(path)
    names = _readable_names("cub200", folder, [*files])
    return _split_files(files, {paths[key] for key in paths if trains[key] != "1"}, names)


def _split_files(files: _Files, tested: Collection[Path], names: list[str]) -> ImageData:
    """Put the `tested` files in the test set, and the others in the training set."""
    images = Images.from_files(files, list(files))
    if missing := [path for path in images.items if not path.is_file()]:
        raise ValueError(f"The dataset lacks {len(missing)} image(s), such as {missing[0]}")
    train, test = images.partition({i for i, path in enumerate(images.items) if path in tested})
    for split, part in (("training", train), ("test", test)):
        if empty := sorted(set(range(len(files))) - set(part.targets)):
            raise ValueError(f"The class {list(files)[empty[0]]} has no {split} image")
    return ImageData(train, test, names)


def _read_test_lists(lists: Sequence[Path], files: _Files) -> set[Path]:
    """Find the listed files, whose paths end in CLASS/FILE. Their folders are their labels."""
    known = {f"{wnid}/{path.name}": path for wnid, paths in files.items() for path in paths}
    tested = set()
    for entry in (entry for file in lists for entry in read_list(file)):
        if (name := "/".join(entry.path.replace("\\", "/").split("/")[-2:])) not in known:
            raise ValueError(f"ImageNet-R has no image {entry.path!r}, which {entry.place} names")
        tested.add(known[name])
    return tested


def _readable_names(dataset: str, folder: Path, classes: list[str]) -> list[str]:
    """The names of a dataset's class folders in words."""
    if dataset == "cub200":
        return [_first_synonym(name.partition(".")[2] or name) for name in classes]
    if dataset == "tiny-imagenet":
        words = dict(_read_pairs(folder / "words.txt"))
    else:
        info = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
        assert isinstance(info, dict)
        readme = folder / "README.txt"  # The archive's own names. Many copies have lost the file.
        words = info | dict(_read_pairs(readme) if readme.exists() else ())
    return [_first_synonym(words.get(name, name)) for name in classes]


def _read_pairs(path: Path) -> list[tuple[str, str]]:
    """Split each line of a file into its first word and the rest."""
    rows = (line.strip().split(maxsplit=1) for line in read_text(path).splitlines())
    return [(row[0], row[1]) for row in rows if len(row) == 2]


def _first_synonym(synonyms: str) -> str:
    return synonyms.split(",")[0].replace("_", " ")


def _name_hash(path: Path) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode()).digest()
