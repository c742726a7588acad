"""The datasets that have a name. Light to import, so that a wrong one is refused at once."""

from pathlib import Path

NAMES = ("digits", "cifar100", "imagenet-r", "tiny-imagenet", "cub200")


def check_source(source: str | Path, test_list: str | Path | None) -> None:
    if source not in NAMES and not Path(source).expanduser().is_dir():
        raise ValueError(f"The data {str(source)!r} is not a folder, or one of {', '.join(NAMES)}")
    if test_list is not None and source != "imagenet-r":
        raise ValueError("A test list is for imagenet-r, which has no split of its own")
    if test_list is not None and not Path(test_list).expanduser().is_file():
        raise ValueError(f"The test list {test_list} is not a file")
