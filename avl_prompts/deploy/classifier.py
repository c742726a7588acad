"""A trained model that takes images as users hold them, in memory or as files."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from avl_prompts.checks import check_counts
from avl_prompts.data.decoding import Shape, as_uint8, channels_first, read_file, shape_of
from avl_prompts.data.layout import FileFinder
from avl_prompts.heads.base import Calibration, as_head
from avl_prompts.models.prompt_model import PromptModel

_ROUNDING = 1e-3
_BATCH_SIZE = 32
T = TypeVar("T")


class Guess(NamedTuple):
    """A class's `name` with its `probability`, as `Classifier.top_k` returns them."""

    name: str
    probability: float


class Classifier(nn.Module):
    """A trained model for inference, as `load_model` returns it. Calling it gives logits.

    It takes one image, or a batch or list of them. An image is a PIL image, or a tensor or NumPy
    array of uint8 or of floats in [0, 1], with its channels first or last. An image whose shape did
    not occur in training is first cropped and resized to the largest shape that did.

    The logits of classes that were never trained on, or belong to another task, are -inf. Those of
    a solved head only rank the classes, so use `probabilities` instead of their softmax.

    Attributes:
        class_names (list[str]): The name of each label.
        model (PromptModel): The method's own model.
        task (int | None): The task whose classes alone it ranks, if it was loaded for one.
    """

    seen: Tensor
    task: int | None = None
    experience: int | None = None
    """The index of the experience that taught `task`."""

    def __init__(
        self,
        model: PromptModel,
        seen: Tensor,
        class_names: list[str],
        shapes: list[Shape],
        bit_depth: int | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.class_names = class_names
        self.shapes = shapes
        self.bit_depth = bit_depth
        self.register_buffer("seen", seen)

    def forward(self, images: Any) -> Tensor:
        return self.model.head(self.head_input(images)).masked_fill(~self.seen, -torch.inf)

    @cached_property
    def calibration(self) -> Calibration:
        return as_head(self.model.head).calibration(self.seen)

    def probabilities(self, images: Any) -> Tensor:
        """The probability of each label, as (images, classes). A class never trained on has 0."""
        return self.calibration(self(images), self.seen)

    def top_k(self, images: Any, k: int = 1) -> list[list[Guess]]:
        """Each image's `k` most probable classes, best first, or all known ones if there are
        fewer."""
        check_counts(k=k)
        logits = self(images)
        labels = logits.argsort(dim=1, descending=True, stable=True)
        labels = labels[:, : min(k, int(self.seen.sum()))]
        chances = self.calibration(logits, self.seen).gather(1, labels)
        return [
            [Guess(self.class_names[label], chance) for label, chance in zip(*row, strict=True)]
            for row in zip(labels.tolist(), chances.tolist(), strict=True)
        ]

    def features(self, images: Any) -> Tensor:
        """The pooled features, as (images, width)."""
        return as_head(self.model.head).last_layer(self.head_input(images))

    def head_input(self, images: Any) -> Tensor:
        """The pooled features, followed by those of any inner layers that the head reads."""
        x = self.preprocess(images)
        return self.model.head_input(x, *self.experiences(x))

    def experiences(self, x: Tensor) -> list[Tensor]:
        """Return the arguments that the model's `features` takes after the batch `x`."""
        known = self.experience
        return [] if known is None else [x.new_full(x.shape[:1], known, dtype=torch.long)]

    def preprocess(self, images: Any) -> Tensor:
        """The normalised batch that `self.model` reads."""
        is_batch = isinstance(images, Tensor | np.ndarray) and images.ndim == 4
        if not (is_batch or isinstance(images, list | tuple)):
            images = [images]
        if not len(images):
            raise ValueError("There are no images")
        # Convert one image at a time, so that only one is held as floats at its full size.
        pixels = (self._pixels(channels_first(image))[None] for image in images)
        return torch.cat([self.model.backbone.preprocess.from_pixels(x) for x in pixels])

    def fitting_shape(self, shape: Shape) -> Shape:
        """Return the shape to crop and resize to. Without known shapes, it is a square."""
        return shape if shape in self.shapes else max(self.shapes, default=(min(shape),) * 2)

    def _pixels(self, image: Any) -> Tensor:
        """Return the image as floats in [0, 255] on the model's device."""
        shape = self.fitting_shape(shape_of(image))
        if isinstance(image, Tensor) and image.is_floating_point():
            low, high = image.detach().aminmax()
            if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
                raise ValueError(
                    f"Float images must be pixels in [0, 1], and one runs from {low:g} to "
                    f"{high:g}. Pass them without any normalisation, or as uint8."
                )
            if shape == shape_of(image):  # Skip the rounding, so that gradients reach it.
                return 255 * image.to(self.seen.device, torch.float32)
        return as_uint8(image, shape, self.bit_depth).to(self.seen.device).float()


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
