"""Put image files through a trained model."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from avl_prompts.data.decoding import read_file
from avl_prompts.data.files import FileFinder
from avl_prompts.deploy.classifier import Classifier, Guess

_BATCH_SIZE = 32
T = TypeVar("T")


def find_images(paths: Iterable[Path], finder: FileFinder) -> list[Path]:
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not (images := finder.images(path) if path.is_dir() else [path]):
            raise ValueError(f"{path} holds no images")
        found += images
    return found


def predict(
    model: Classifier, files: list[Path], top_k: int = 1
) -> Iterator[tuple[Path, list[Guess] | ValueError]]:
    """Yield each file's most probable classes, or why it could not be read."""
    return map_files(model, files, partial(model.top_k, k=top_k))


def map_files(
    model: Classifier, files: list[Path], compute: Callable[[list[Tensor]], Iterable[T]]
) -> Iterator[tuple[Path, T | ValueError]]:
    """Read each file as training does, and yield what `compute` makes of it, or its error."""
    for start in range(0, len(files), _BATCH_SIZE):
        batch, images = files[start : start + _BATCH_SIZE], {}
        answers: dict[Path, T | ValueError] = {}
        for path in batch:
            try:
                images[path] = read_file(path, model.fitting_shape, model.bit_depth)
            except ValueError as error:
                answers[path] = error
        if images:
            answers.update(zip(images, compute(list(images.values())), strict=True))
        yield from ((path, answers[path]) for path in batch)
