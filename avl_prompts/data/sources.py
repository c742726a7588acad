"""Datasets by name or by folder."""

from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks.datasets import default_dataset_location
from sklearn.datasets import load_digits

from avl_prompts.checks import check_counts
from avl_prompts.data import papers
from avl_prompts.data.catalogue import NAMES, check_source
from avl_prompts.data.folder import load_folder
from avl_prompts.data.images import ImageData, Images


def load_images(
    source: str | Path,
    *,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
    download_dir: str | Path | None = None,
    test_list: str | Path | None = None,
    max_side: int = 256,
    seed: int = 0,
) -> ImageData:
    """Load a named dataset or a folder of class folders as uint8 images.

    Args:
        source: "digits", "cifar100", "imagenet-r", "tiny-imagenet", "cub200", or a folder.
        train_per_class: Keep only the first so many training images of each class.
        test_per_class: The same for test images.
        download_dir: Where a named dataset is kept, or found. By default, with Avalanche's.
        test_list: A file that lists ImageNet-R's test images, to match another paper's split.
        max_side: Larger images are shrunk to this side.
        seed: Splits a folder that has no test images of its own.
    """
    check_counts(train_per_class=train_per_class, test_per_class=test_per_class, max_side=max_side)
    check_source(source, test_list)
    if source not in NAMES:
        folder = Path(source).expanduser()
        return load_folder(folder, train_per_class, test_per_class, max_side, seed)
    if source == "digits":
        return _digits().first_per_class(train_per_class, test_per_class)
    avalanches = {"tiny-imagenet": "tinyimagenet", "cub200": "CUB_200_2011"}.get(source, source)
    root = Path(download_dir or default_dataset_location(avalanches)).expanduser()
    folder = papers.ARCHIVES[source].fetch(root)
    if source == "cifar100":
        data = papers.cifar100(folder)
    elif source == "imagenet-r":
        listed = None if test_list is None else Path(test_list).expanduser()
        data = papers.imagenet_r(folder, max_side, listed)
    else:
        data = (papers.cub200 if source == "cub200" else papers.tiny_imagenet)(folder, max_side)
    return data.first_per_class(train_per_class, test_per_class)


def _digits() -> ImageData:
    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    images = Images(list(pixels), digits.target.tolist(), torch.from_numpy)
    return ImageData(*images.split(seed=0), [str(name) for name in digits.target_names])
