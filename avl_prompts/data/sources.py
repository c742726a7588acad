"""Datasets by name or by folder."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from avalanche.benchmarks.datasets import default_dataset_location
from sklearn.datasets import load_digits

from avl_prompts.checks import check_choice, check_counts, check_non_negative
from avl_prompts.data import papers
from avl_prompts.data.cache import PixelCache
from avl_prompts.data.catalogue import CACHE_MB, NAMES, check_source
from avl_prompts.data.decoding import BIT_DEPTHS
from avl_prompts.data.folder import Split, load_folder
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
        test_list: A file that lists ImageNet-R's test images, to match another paper's split.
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
    check_source(source, test_list)
    check_choice("split", split or "stable", get_args(Split))
    if bit_depth not in (None, *BIT_DEPTHS):
        raise ValueError(f"bit_depth must be one of {BIT_DEPTHS}, got {bit_depth!r}")
    if isinstance(domains, str):
        raise ValueError(f"domains must be True or a list of names, got {domains!r}")
    if domains and source in NAMES:
        raise ValueError(f"{source} has no domains. Pass a folder of DOMAIN/CLASS/ folders.")
    test_per_class = test_per_class if with_test else 0
    if source not in NAMES:
        options: Any = {"max_side": max_side, "seed": seed, "split": split, "bit_depth": bit_depth}
        root = Path(source).expanduser()
        options |= {"cache_mb": cache_mb, "domains": domains}
        data = load_folder(root, train_per_class, test_per_class, **options)
        if verbose:
            print(data.summary, file=sys.stderr)
        return data
    if source == "digits":
        return _digits().first_per_class(train_per_class, test_per_class)
    avalanches = {"tiny-imagenet": "tinyimagenet", "cub200": "CUB_200_2011"}.get(source, source)
    root = Path(download_dir or default_dataset_location(avalanches)).expanduser()
    folder = (archive := papers.ARCHIVES[source]).fetch(root)
    if source == "cifar100":
        return papers.cifar100(folder).first_per_class(train_per_class, test_per_class)
    if source == "imagenet-r":
        listed = None if test_list is None else Path(test_list).expanduser()
        data = papers.imagenet_r(folder, listed)
    elif source == "cub200":
        data = papers.cub200(folder)
    else:
        data, max_side = papers.tiny_imagenet(folder), min(max_side, papers.TINY_SIDE)
    if len(data.class_names) != archive.classes:
        raise ValueError(
            f"{folder} has {len(data.class_names)} classes, and {archive.title} has "
            f"{archive.classes}. Move it away to get a whole copy, or name it as a plain folder."
        )
    data = data.first_per_class(train_per_class, test_per_class)
    cache = PixelCache([*data.train.items, *data.test.items], max_side, cache_mb)
    return replace(data, train=replace(data.train, read=cache), test=replace(data.test, read=cache))


def _digits() -> ImageData:
    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    images = Images(list(pixels), digits.target.tolist(), torch.from_numpy)
    return ImageData(*images.split(seed=0), [str(name) for name in digits.target_names])
