"""A trained model that takes images as users hold them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from avl_prompts.checks import check_counts
from avl_prompts.data.decoding import Shape
from avl_prompts.data.pixels import as_uint8, channels_first, shape_of
from avl_prompts.heads.calibration import Calibration, calibration_of
from avl_prompts.models.prompt_model import PromptModel

_ROUNDING = 1e-3


class Guess(NamedTuple):
    name: str
    probability: float


class Classifier(nn.Module):
    """Maps images to logits, with -inf for the classes that training never met.

    It takes one image, or a batch or list of them. An image is a PIL image, or a tensor or NumPy
    array of uint8 or of floats in [0, 1], with its channels first or last. One whose shape is not
    among `shapes`, those of the training images, is first cut and resized to the largest of them.
    `class_names[i]` names label i. A solved head's logits only rank the classes, so take
    `probabilities` in place of their softmax.
    """

    seen: Tensor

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
        return self.model.head(self.features(images)).masked_fill(~self.seen, -torch.inf)

    @cached_property
    def calibration(self) -> Calibration:
        return calibration_of(self.model.head, self.seen)

    def probabilities(self, images: Any) -> Tensor:
        """As (images, classes), in the order of the logits. A class never met has 0."""
        return self.calibration(self(images), self.seen)

    def top_k(self, images: Any, k: int = 1) -> list[list[Guess]]:
        """Each image's `k` most probable classes, best first, and at most all that it knows."""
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
        return self.model.features(self.preprocess(images))

    def preprocess(self, images: Any) -> Tensor:
        """The normalised batch that `self.model` reads."""
        is_batch = isinstance(images, Tensor | np.ndarray) and images.ndim == 4
        if not (is_batch or isinstance(images, list | tuple)):
            images = [images]
        if not len(images):
            raise ValueError("There are no images")
        # One at a time, so that only one is ever held as floats at its full size.
        pixels = (self._pixels(channels_first(image))[None] for image in images)
        return torch.cat([self.model.backbone.preprocess.from_pixels(x) for x in pixels])

    def fitting_shape(self, shape: Shape) -> Shape:
        """Where the checkpoint records no shape, it is the image's central square."""
        return shape if shape in self.shapes else max(self.shapes, default=(min(shape),) * 2)

    def _pixels(self, image: Any) -> Tensor:
        """As floats in [0, 255], on the device."""
        shape = self.fitting_shape(shape_of(image))
        if isinstance(image, Tensor) and image.is_floating_point():
            low, high = image.detach().aminmax()
            if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
                raise ValueError(
                    f"Float images must be pixels in [0, 1], and one runs from {low:g} to "
                    f"{high:g}. Pass them without any normalisation, or as uint8."
                )
            if shape == shape_of(image):  # Not rounded, so gradients reach it.
                return 255 * image.to(self.seen.device, torch.float32)
        return as_uint8(image, shape, self.bit_depth).to(self.seen.device).float()
