"""What the values of a float image mean."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from avl_prompts.data.wrappers import sources

_SLACK = 0.25  # Bicubic resizing overshoots the range of the pixels.
_MOST_NORMALISED = 16  # Normalised pixels stay far below it, and pixels up to 255 hardly ever.


class Scale(NamedTuple):
    """`value * std + mean` is a pixel in [0, 1]. Each has one entry, or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Scale":
        return cls(
            *(tuple(torch.as_tensor(v).flatten().cpu().double().tolist()) for v in (mean, std))
        )

    def pixels(self, image: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in self)
        return image.float() * std + mean

    def matches(self, other: "Scale") -> bool:
        pairs = ((torch.tensor(a), torch.tensor(b)) for a, b in zip(self, other, strict=True))
        return all(torch.allclose(a, b, atol=1e-5) for a, b in pairs)


PIXELS = Scale((0.0,), (1.0,))
BYTES = Scale((0.0,), (1 / 255,))
FloatImages = Literal["auto", "pixels", "prepared"] | Any
"""The third kind is anything with a `mean` and a `std`, such as torchvision's `Normalize`."""


def stated_scale(float_images: Any, prepared: Scale) -> Scale | None:
    if hasattr(float_images, "mean") and hasattr(float_images, "std"):
        return Scale.of(float_images.mean, float_images.std)
    if float_images not in ("auto", "pixels", "prepared"):
        raise ValueError(
            "float_images must be 'auto', 'pixels', 'prepared' or the Normalize that the images "
            f"went through, got {float_images!r}"
        )
    return {"pixels": PIXELS, "prepared": prepared}.get(float_images)


def normalisation_of(dataset: Any, group: str, sample: Sequence[Tensor]) -> Scale | None:
    """From the last `Normalize` among the dataset's transforms, if it has one."""
    found = set()
    for _, transforms in sources(dataset, group):
        steps = [step for step in transforms if type(step).__name__ == "Normalize"]
        found.add(Scale.of(steps[-1].mean, steps[-1].std) if steps else None)
    if len(found) > 1:
        raise ValueError(
            "The parts of one experience are normalised in different ways. Give them one "
            "Normalize, or none."
        )
    if (scale := found.pop()) is None:
        return None
    if max(scale.pixels(image).median() for image in sample) > 1 + _SLACK:  # It was given bytes.
        return Scale.of(*([value / 255 for value in values] for values in scale))
    return scale


def scale_by_range(sample: Sequence[Tensor], prepared: Scale) -> Scale:
    """Floats outside the range of pixels can only have been normalised already."""
    values = torch.cat([image.flatten().float() for image in sample])
    low, high = values.nan_to_num(0.5, 0.5, 0.5).aminmax()
    if is_pixel_range(low, high):
        return PIXELS
    if max(-low, high) <= _MOST_NORMALISED:
        return prepared
    if is_pixel_range(low / 255, high / 255):
        return BYTES
    raise ValueError(
        f"The float images run from {low:g} to {high:g}, so they are neither pixels nor "
        "normalised. Scale them to [0, 1], or pass float_images=Normalize(mean, std)."
    )


def is_pixel_range(low: Any, high: Any) -> bool:
    return bool(low >= -_SLACK and high <= 1 + _SLACK)
