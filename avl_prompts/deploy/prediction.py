"""Label image files with a trained model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from avl_prompts.data.decoding import read_file
from avl_prompts.data.files import FileFinder
from avl_prompts.deploy.classifier import Classifier

_BATCH_SIZE = 32


def find_images(paths: Iterable[Path], finder: FileFinder) -> list[Path]:
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not (images := finder.images(path) if path.is_dir() else [path]):
            raise ValueError(f"{path} holds no images")
        found += images
    return found


def predict(model: Classifier, files: list[Path]) -> Iterator[tuple[Path, str | ValueError]]:
    """Each file's class name, or why it could not be read."""
    for start in range(0, len(files), _BATCH_SIZE):
        batch, images = files[start : start + _BATCH_SIZE], {}
        answers: dict[Path, str | ValueError] = {}
        for path in batch:
            try:
                images[path] = read_file(path, model.fitting_shape, model.bit_depth)
            except ValueError as error:
                answers[path] = error
        if images:
            labels = model(list(images.values())).argmax(dim=1).tolist()
            answers |= {path: model.class_names[i] for path, i in zip(images, labels, strict=True)}
        yield from ((path, answers[path]) for path in batch)
