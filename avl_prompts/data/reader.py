"""Inspect a dataset, and decide how to convert its images for the backbone's preprocessing."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avl_prompts.backbones.preprocess import Preprocess
from avl_prompts.data.conversion import (
    PIXELS,
    Conversion,
    FloatImages,
    Scale,
    convert_dataset,
    scale_from_range,
    scale_from_transforms,
    stated_scale,
)
from avl_prompts.data.decoding import Shape, channels_first, shape_of
from avl_prompts.data.experiences import item_labels, read_item, with_dataset
from avl_prompts.data.images import Images
from avl_prompts.data.wrappers import base_datasets
from avl_prompts.snapshot import preserving_random_state

_SAMPLE_SIZE = 16
_MIN_SIDE = 256  # The default `max_side` of `load_images`.


@dataclass(frozen=True)
class Reading:
    """How to read one dataset. Without `conversions`, its items are used as they are."""

    conversions: dict[str, Conversion] = field(default_factory=dict)
    augmented: bool = False
    """Whether the dataset's own training transforms are random."""

    def of(self, experience: Any) -> Any:
        """Return a copy of the experience whose dataset is read in this way."""
        dataset = experience.dataset
        if self.conversions:
            dataset = convert_dataset(dataset, self.conversions)
        experience = with_dataset(experience, dataset)
        experience.is_augmented = self.augmented
        return experience


class ImageReader:
    """Decides how to read each dataset, and records what inference needs to read alike."""

    def __init__(self, preprocess: Preprocess, float_images: FloatImages) -> None:
        self.preprocess = preprocess
        self.prepared = Scale.of(preprocess.mean / 255, preprocess.std / 255)
        self.stated = stated_scale(float_images, self.prepared)
        self._stated_by_user = self.stated is not None
        self.guessed: Scale | None = None
        """The scale of float images that have no `Normalize`. The first such dataset decides."""
        self.model_scale: Scale | None = None
        """The scale of the floats that the model takes, which is that of the first dataset."""
        self.shapes: list[Shape] = []
        """The shapes of the training images before augmentation."""
        self.bit_depth: int | None = None
        self.exactly_split: list[int] = []
        """The labels that were learned while "exact" was the only way to split a folder."""
        if self.stated is not None:
            self._set_model_scale(self.stated)

    def state_dict(self) -> dict[str, Any]:
        names = ("stated", "guessed", "model_scale", "shapes", "bit_depth", "exactly_split")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def scale(saved: Any) -> Scale | None:
            return self.prepared if saved == "prepared" else saved and Scale.of(*saved)

        self.shapes = [(height, width) for height, width in state["shapes"]]
        self.bit_depth, self.exactly_split = state["bit_depth"], state["exactly_split"]
        if not self._stated_by_user:
            self.stated, self.guessed = scale(state["stated"]), scale(state["guessed"])
            self._set_model_scale(scale(state["model_scale"]))

    def plan(self, dataset: Any, training: bool) -> Reading:
        """Decide how to read a dataset from a sample of it, without changing the random state."""
        if not len(dataset):
            return Reading()
        found = list(base_datasets(dataset, "train")) + list(base_datasets(dataset, "eval"))
        self._check_bit_depth({getattr(source, "bit_depth", None) for source, _ in found}, training)
        if not training and any(getattr(source, "split_by_default", 0) for source, _ in found):
            self._check_split(dataset)
        ours = all(isinstance(source, Images) and not steps for source, steps in found)
        count = 1 if ours and len({id(source) for source, _ in found}) == 1 else _SAMPLE_SIZE
        indices = np.unique(np.linspace(0, len(dataset) - 1, count).astype(int)).tolist()
        with preserving_random_state():
            return self._plan(dataset, indices, training, may_be_random=not ours)

    def _plan(
        self, dataset: Any, indices: list[int], training: bool, may_be_random: bool
    ) -> Reading:
        conversions: dict[str, Conversion] = {}
        is_needed = augmented = False
        for group in ("eval", "train") if training else ("eval",):
            view = dataset.with_transforms(group)
            items = [read_item(view, index) for index in indices]
            images = [channels_first(item[0]) for item in items]
            scale, checks_range = self._scale(view, group, images)
            shapes = {shape_of(image) for image in images}
            if group == "eval":
                shape = self._shape(shapes, training)
            elif len(shapes) == 1:
                (shape,) = shapes
            conversion = conversions[group] = Conversion(shape, scale, checks_range)
            is_needed |= not isinstance(view[0], list | tuple)
            is_needed |= not all(_needs_no_conversion(item, conversion) for item in items)
            if group == "train" and may_be_random:
                repeats = (indices * _SAMPLE_SIZE)[:_SAMPLE_SIZE]
                draws = ([conversion(read_item(view, i)[0]) for _ in range(2)] for i in repeats)
                augmented = not all(torch.equal(*pair) for pair in draws)
        conversions.setdefault("train", conversions["eval"])
        return Reading(conversions if is_needed else {}, augmented)

    def _scale(self, dataset: Any, group: str, images: list[Any]) -> tuple[Scale | None, bool]:
        """Return the scale of a sample's floats, and whether to check each image against it.

        The scale is None if the images need no rescaling.
        """
        sample = [x for x in images if isinstance(x, Tensor) and x.is_floating_point()]
        scale, is_sure = self.prepared, False
        if sample and self.stated is not None:
            scale = self.stated
        elif sample and (shown := scale_from_transforms(dataset, group, sample)) is not None:
            scale, is_sure = shown, True
        elif sample:
            scale = self.guessed = self.guessed or scale_from_range(sample, self.prepared)
        if self.model_scale is None:
            self._set_model_scale(scale)
        is_prepared = scale.matches(self.prepared) and self.preprocess.float_scale is None
        # Pixels are augmented as such, even for a model that takes them as they are.
        is_prepared &= scale is self.prepared or not scale.matches(PIXELS)
        return None if is_prepared or not sample else scale, not is_sure

    def _set_model_scale(self, scale: Scale | None) -> None:
        self.model_scale = scale
        own = scale is not None and not scale.matches(self.prepared)
        self.preprocess.set_float_scale(scale if own else None)

    def _shape(self, shapes: set[Shape], training: bool) -> Shape:
        """Choose the shape that unaugmented images are cropped and resized to."""
        if len(shapes) == 1 and (training or not self.shapes or shapes <= set(self.shapes)):
            (shape,) = shapes
        else:
            side = max(_MIN_SIDE, round(max(self.preprocess.size) / self.preprocess.test_crop))
            shape = max(self.shapes, default=(side, side))
        if training and shape not in self.shapes:
            self.shapes.append(shape)
        return shape

    def _check_split(self, dataset: Any) -> None:
        labels = (label for label, _ in item_labels(dataset, False)) if self.exactly_split else ()
        if set(self.exactly_split).intersection(labels):
            raise ValueError(
                "This model learned these classes under an earlier release, which split a folder "
                "in another way, so its training images may be among these test images. Pass "
                "load_images(..., split='exact') for that split, or split='stable' if it did not "
                "learn from this folder."
            )

    def _check_bit_depth(self, depths: set[int | None], training: bool) -> None:
        for depth in depths - {None}:
            if self.bit_depth not in (None, depth):
                raise ValueError(
                    f"The model has read 16-bit files as {self.bit_depth}-bit values, and these "
                    f"are read as {depth}-bit. Load them with bit_depth={self.bit_depth}."
                )
            self.bit_depth = depth if training else self.bit_depth


def prepare_for_eval(strategy: Any, experience: Any) -> Any:
    """Convert an experience as `strategy.eval` would. Avalanche's strategies convert nothing."""
    if (reader := getattr(strategy, "reader", None)) is None:
        return experience
    return reader.plan(experience.dataset, training=False).of(experience)


def _needs_no_conversion(item: Any, conversion: Conversion) -> bool:
    image, label = item[:2]
    if not isinstance(image, Tensor) or channels_first(image) is not image or np.ndim(label):
        return False
    if image.is_floating_point():
        return conversion.scale is None
    return shape_of(image) == conversion.shape
