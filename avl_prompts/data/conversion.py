"""Convert a dataset's items to uint8 images of one shape, undoing any normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from torch import Tensor

from avl_prompts.data.decoding import Shape, as_uint8, channels_first
from avl_prompts.data.experiences import read_item, whole_number
from avl_prompts.data.wrappers import base_datasets

_SLACK = 0.25  # Bicubic resizing overshoots the range of the pixels.
_MAX_NORMALISED = 16  # Normalised values stay far below this, and pixels in [0, 255] rarely do.


class Scale(NamedTuple):
    """How floats relate to pixels: `value * std + mean` is a pixel in [0, 1].

    `mean` and `std` each have one entry, or one for each channel.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Scale":
        return cls(
            *(tuple(torch.as_tensor(v).flatten().cpu().double().tolist()) for v in (mean, std))
        )

    def to_pixels(self, image: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in self)
        return image.float() * std + mean

    def matches(self, other: "Scale") -> bool:
        pairs = ((torch.tensor(a), torch.tensor(b)) for a, b in zip(self, other, strict=True))
        return all(torch.allclose(a, b, atol=1e-5) for a, b in pairs)


PIXELS = Scale((0.0,), (1.0,))
BYTES = Scale((0.0,), (1 / 255,))
FloatImages = Literal["auto", "pixels", "prepared"] | Any
"""Besides those words, anything with a `mean` and a `std`, such as torchvision's `Normalize`."""


def stated_scale(float_images: Any, prepared: Scale) -> Scale | None:
    """Return the scale that the `float_images` option names, or None for "auto"."""
    if hasattr(float_images, "mean") and hasattr(float_images, "std"):
        return Scale.of(float_images.mean, float_images.std)
    if float_images not in ("auto", "pixels", "prepared"):
        raise ValueError(
            "float_images must be 'auto', 'pixels', 'prepared' or the Normalize that the images "
            f"went through, got {float_images!r}"
        )
    return {"pixels": PIXELS, "prepared": prepared}.get(float_images)


def scale_from_transforms(dataset: Any, group: str, sample: Sequence[Tensor]) -> Scale | None:
    """Return the scale of the last `Normalize` among a dataset's transforms, if there is one."""
    found = set()
    for _, transforms in base_datasets(dataset, group):
        steps = [step for step in transforms if type(step).__name__ == "Normalize"]
        found.add(Scale.of(steps[-1].mean, steps[-1].std) if steps else None)
    if len(found) > 1:
        raise ValueError(
            "The parts of one experience are normalised in different ways. Give them one "
            "Normalize, or none."
        )
    if (scale := found.pop()) is None:
        return None
    if (
        max(scale.to_pixels(image).median() for image in sample) > 1 + _SLACK
    ):  # Its input was in [0, 255].
        return Scale.of(*([value / 255 for value in values] for values in scale))
    return scale


def scale_from_range(sample: Sequence[Tensor], prepared: Scale) -> Scale:
    """Guess the scale from the range of the values: [0, 1], normalised, or [0, 255]."""
    values = torch.cat([image.flatten().float() for image in sample])
    low, high = values.nan_to_num(0.5, 0.5, 0.5).aminmax()
    if is_pixel_range(low, high):
        return PIXELS
    if max(-low, high) <= _MAX_NORMALISED:
        return prepared
    if is_pixel_range(low / 255, high / 255):
        return BYTES
    raise ValueError(
        f"The float images run from {low:g} to {high:g}, so they are neither pixels nor "
        "normalised. Scale them to [0, 1], or pass float_images=Normalize(mean, std)."
    )


def is_pixel_range(low: Any, high: Any) -> bool:
    return bool(low >= -_SLACK and high <= 1 + _SLACK)


@dataclass(frozen=True)
class Conversion:
    """Converts one image to uint8 of `shape`.

    Without a `scale`, floats count as prepared for the backbone, and are left as they are.
    """

    shape: Shape
    scale: Scale | None = None
    checks_range: bool = False

    def __call__(self, image: Any) -> Tensor:
        image = channels_first(image)
        if isinstance(image, Tensor) and image.is_floating_point():
            if self.scale is None:
                return image
            image = self.scale.to_pixels(image)
            low, high = image.aminmax()
            if not (low + high).isfinite():
                raise FloatingPointError("An image holds non-finite values")
            if self.checks_range and not is_pixel_range(low, high):
                raise ValueError(
                    "This run takes float images as pixels in [0, 1], but one has values from "
                    f"{low:g} to {high:g} on that scale. Pass float_images='prepared', or the "
                    "Normalize that the images went through."
                )
        return as_uint8(image, self.shape)


def convert_dataset(dataset: Any, conversions: Mapping[str, Conversion]) -> AvalancheDataset:
    """Wrap a dataset so that its images are converted, by one conversion per transform group."""
    attributes = [
        DataAttribute(list(getattr(dataset, name)), name)
        for name in ("targets", "targets_task_labels")
        if hasattr(dataset, name)
    ]
    return AvalancheDataset(
        [range(len(dataset))],
        data_attributes=attributes,
        frozen_transform_groups=_ConvertingTransform(dataset, conversions),
    )


class _ConvertingTransform(TransformGroups):
    """Turns an index into its converted item.

    Avalanche tells only a transform which group is in use, so this cannot be a dataset.
    """

    def __init__(self, dataset: Any, conversions: Mapping[str, Conversion]) -> None:
        super().__init__({})
        self.views = {group: dataset.with_transforms(group) for group in conversions}
        self.conversions = conversions

    def __call__(self, index: int, group_name: str) -> list[Any]:
        image, label, *rest = read_item(self.views[group_name], index)
        return [self.conversions[group_name](image), whole_number(label), *rest]
