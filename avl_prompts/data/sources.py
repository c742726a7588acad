"""Datasets by name or by folder."""

from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks.datasets import default_dataset_location
from sklearn.datasets import load_digits
from torchvision.datasets import CIFAR100

from avl_prompts.checks import check_counts
from avl_prompts.data.folder import load_folder
from avl_prompts.data.images import ImageData, Images


def load_images(
    source: str | Path,
    *,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
    download_dir: str | Path | None = None,
    max_side: int = 256,
    seed: int = 0,
) -> ImageData:
    """Load "digits", "cifar100" or a folder of class folders as uint8 images.

    Args:
        train_per_class: Keep only the first so many training images of each class.
        test_per_class: The same for test images.
        download_dir: Where CIFAR-100 is kept. By default, with Avalanche's datasets.
        max_side: A folder's larger images are shrunk to this side.
        seed: Splits a folder that has no test images of its own.
    """
    check_counts(train_per_class=train_per_class, test_per_class=test_per_class, max_side=max_side)
    if source == "digits":
        return _digits().first_per_class(train_per_class, test_per_class)
    if source == "cifar100":
        root = Path(download_dir or default_dataset_location("cifar100")).expanduser()
        return _cifar100(root).first_per_class(train_per_class, test_per_class)
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise ValueError(f"The data {str(source)!r} is not 'digits', 'cifar100' or a folder")
    return load_folder(folder, train_per_class, test_per_class, max_side, seed)


def _digits() -> ImageData:
    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    images = Images(list(pixels), digits.target.tolist(), torch.from_numpy)
    return ImageData(*images.split(seed=0), [str(name) for name in digits.target_names])


def _cifar100(root: Path) -> ImageData:
    try:
        train = CIFAR100(root, train=True, download=True)  # One archive holds both splits.
        test = CIFAR100(root, train=False)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Cannot get CIFAR-100 ({error}). Try again, or download {CIFAR100.url} into {root}."
        ) from error
    return ImageData(_cifar_images(train), _cifar_images(test), train.classes)


def _cifar_images(dataset: CIFAR100) -> Images:
    return Images(list(dataset.data.transpose(0, 3, 1, 2)), dataset.targets, torch.from_numpy)
