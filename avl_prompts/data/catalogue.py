"""The datasets that have a name. Imports no torch, so that a wrong one is refused at once."""

from os import PathLike
from pathlib import Path

NAMES = ("digits", "cifar100", "imagenet-r", "tiny-imagenet", "cub200")
_DIGITS = (178, 182, 177, 183, 181, 182, 181, 179, 174, 180)
CLASS_SIZES = {
    "digits": [(count - round(count / 5), round(count / 5)) for count in _DIGITS],
    "cifar100": [(500, 100)] * 100,
    "tiny-imagenet": [(500, 50)] * 200,
}
"""By label, the numbers of training and test images."""
PAPERS_EPOCHS = 2.56
"""The contrastive prompt's stream: 1,000 batches of 128, from CIFAR-100's 50,000 images."""
CACHE_MB = 8192
"""The default limit of the cache of decoded images."""


def not_images(data: object) -> str:
    """What to do with an object such as a Hugging Face dataset."""
    return (
        f"For a {type(data).__name__}, save its images in one folder for each class, or build an "
        "Avalanche benchmark from it, as docs/guides/own-images.md shows."
    )


def check_source(source: str | Path, test_list: str | Path | None) -> None:
    if not isinstance(source, str | PathLike):
        raise TypeError(f"The data must be a dataset's name or a folder. {not_images(source)}")
    if source not in NAMES and not Path(source).expanduser().is_dir():
        raise ValueError(f"The data {str(source)!r} is not a folder, or one of {', '.join(NAMES)}")
    if test_list is not None and source != "imagenet-r":
        raise ValueError(
            "A test list can be given only for imagenet-r, which has no official split"
        )
    if test_list is not None and not Path(test_list).expanduser().is_file():
        raise ValueError(f"The test list {test_list} is not a file")
