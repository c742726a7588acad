"""One image in any of its usual forms, as a tensor of pixels."""

from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from avl_prompts.data.decoding import Shape, fit, read_image


def channels_first(image: Any) -> Tensor | Image.Image:
    """An array or tensor as (channels, height, width). A PIL image stays as it is."""
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray) and (image.dtype == np.uint8 or image.dtype.kind == "f"):
        if image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 4 < len(image):
            return Image.fromarray(image)  # Its transparency is shown on white.
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor) or not (
        image.dtype == torch.uint8 or image.is_floating_point()
    ):
        kind = f"{type(image).__name__} {getattr(image, 'dtype', '')}".strip()
        raise ValueError(f"An image must be a PIL image, or hold uint8 or floats, got {kind}")
    if image.ndim not in (2, 3):
        raise ValueError(f"An image must have 2 or 3 dimensions, got {tuple(image.shape)}")
    if image.ndim == 2:
        return image[None]
    return image.permute(2, 0, 1) if image.shape[2] in (1, 3) and len(image) > 4 else image


def shape_of(image: Tensor | Image.Image) -> Shape:
    if isinstance(image, Tensor):
        return image.shape[-2], image.shape[-1]
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if on_its_side else (image.height, image.width)


def as_uint8(image: Tensor | Image.Image, shape: Shape, bit_depth: int | None = None) -> Tensor:
    """Cut and resized to `shape` as a file would be. Floats are pixels in [0, 1]."""
    if isinstance(image, Image.Image):
        return read_image(image, shape, bit_depth)
    if image.is_floating_point():
        image = (255 * image.detach().float()).round().clamp(0, 255).to(torch.uint8)
    if shape_of(image) == shape:
        return image
    channels = [fit(Image.fromarray(channel), shape) for channel in image.cpu().numpy()]
    return torch.from_numpy(np.stack([np.asarray(channel) for channel in channels]))
