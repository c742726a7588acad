"""What is known before any data is loaded: dataset names, defaults and class orders.

Imports no torch, so that the command line refuses a wrong value at once.
"""

import random
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, TypeVar

from avl_prompts.checks import check_choice

DATASET_NAMES = ("digits", "cifar100", "imagenet-r", "tiny-imagenet", "cub200")
GAUSSIAN_EPOCHS = 2.56
"""The default length of a Gaussian stream. On CIFAR-100 it gives 1,000 batches of 128."""
ANYTIME_IMAGES = 1000
"""A_AUC has one accuracy for every so many training images."""
CACHE_MB = 8192
"""The default limit of the cache of decoded images."""
ClassOrder = Literal["numpy"] | Sequence[int]
Files = str | Path | Sequence[str | Path] | None
ICARL_SEED = 1993
"""With NumPy's legacy generator, this gives the class order of iCaRL and most later papers."""
_Item = TypeVar("_Item")


def unsupported_data_hint(data: object) -> str:
    """Advice for a user who passed an object such as a Hugging Face dataset."""
    return (
        f"For a {type(data).__name__}, save its images in one folder for each class, or build an "
        "Avalanche benchmark from it, as docs/guides/own-images.md shows."
    )


def as_paths(files: Files) -> list[Path]:
    return [
        Path(own).expanduser()
        for own in ([files] if isinstance(files, str | PathLike) else files or ())
    ]


def check_source(source: str | Path, train_list: Files = None, test_list: Files = None) -> None:
    if not isinstance(source, str | PathLike):
        raise TypeError(
            f"The data must be a dataset's name or a folder. {unsupported_data_hint(source)}"
        )
    if source not in DATASET_NAMES and not Path(source).expanduser().is_dir():
        raise ValueError(
            f"The data {str(source)!r} is not a folder, or one of {', '.join(DATASET_NAMES)}"
        )
    for file in (*as_paths(train_list), *as_paths(test_list)):
        if source in ("digits", "cifar100"):
            raise ValueError(
                f"{source} has no image files for a list to name. Give it as a folder."
            )
        if not file.is_file():
            raise ValueError(f"The list {file} is not a file")
    if test_list and not train_list and source != "imagenet-r":
        raise ValueError("A test list needs a train list, except for imagenet-r")


def order_seed(seed: int | None, class_order: ClassOrder | None) -> int | None:
    """Check the seed, and return the one that `shuffled` will use."""
    if not isinstance(class_order, str | None):
        if seed is not None:
            raise ValueError("Give a list as class_order, or a class_order_seed, and not both")
        return None
    check_choice("class_order", class_order, (None, "numpy"))
    if class_order and seed is not None and not 0 <= seed < 2**32:
        raise ValueError(f"NumPy's order needs a class_order_seed from 0 to 2**32 - 1, got {seed}")
    return ICARL_SEED if class_order and seed is None else seed


def shuffled(
    items: Iterable[_Item], seed: int | None, class_order: ClassOrder | None
) -> list[_Item]:
    """Shuffle with NumPy's legacy generator if `class_order` is "numpy", or else with Python's.

    A list gives the items' indices in their order. With neither that nor a seed, the order is kept.
    """
    order, seed = list(items), order_seed(seed, class_order)
    if not isinstance(class_order, str | None):
        if sorted(indices := list(map(int, class_order))) != list(range(len(order))):
            wrong = min(
                {*indices} ^ {*range(len(order))} or [i for i in indices if indices.count(i) > 1]
            )
            raise ValueError(
                f"class_order must have each number from 0 to {len(order) - 1} once, and has "
                f"{wrong} {indices.count(wrong)} time(s)"
            )
        return [order[index] for index in indices]
    if class_order:
        from numpy.random import RandomState

        return [order[index] for index in RandomState(seed).permutation(len(order))]
    if seed is not None:
        random.Random(seed).shuffle(order)
    return order
