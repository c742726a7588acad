"""A dataset whose items are converted to uint8 images of one shape, with plain labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from torch import Tensor
from torch.utils.data import default_collate

from avl_prompts.data.decoding import Shape
from avl_prompts.data.experiences import whole_number
from avl_prompts.data.floats import Scale, is_pixel_range
from avl_prompts.data.pixels import as_uint8, channels_first


@dataclass(frozen=True)
class Conversion:
    """Without a `scale`, floats are prepared for the backbone and stay as they are."""

    shape: Shape
    scale: Scale | None = None
    checks_range: bool = False

    def __call__(self, image: Any) -> Tensor:
        image = channels_first(image)
        if isinstance(image, Tensor) and image.is_floating_point():
            if self.scale is None:
                return image
            image = self.scale.pixels(image)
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


def read_item(dataset: Any, index: int) -> Sequence[Any]:
    """(image, label, ...) as the dataset's own `collate_fn` would put it into a minibatch."""
    item = dataset[index]
    if dataset.collate_fn is not default_collate:
        batch = dataset.collate_fn([item])
        item = batch if isinstance(batch, Mapping) else [column[0] for column in batch]
    if not isinstance(item, list | tuple) or len(item) < 2:
        raise ValueError(
            f"The dataset's items must be (image, label), and are {type(item).__name__}. For "
            "others, give it a collate_fn that returns (images, labels)."
        )
    return item


def converted(dataset: Any, conversions: Mapping[str, Conversion]) -> AvalancheDataset:
    """`conversions` has one for the "train" transforms and one for the "eval" ones."""
    attributes = [
        DataAttribute(list(getattr(dataset, name)), name)
        for name in ("targets", "targets_task_labels")
        if hasattr(dataset, name)
    ]
    return AvalancheDataset(
        [range(len(dataset))],
        data_attributes=attributes,
        frozen_transform_groups=_Reading(dataset, conversions),
    )


class _Reading(TransformGroups):
    """Turns an index into its item. As a transform, it learns whether this is for training."""

    def __init__(self, dataset: Any, conversions: Mapping[str, Conversion]) -> None:
        super().__init__({})
        self.views = {group: dataset.with_transforms(group) for group in conversions}
        self.conversions = conversions

    def __call__(self, index: int, group_name: str) -> list[Any]:
        image, label, *rest = read_item(self.views[group_name], index)
        return [self.conversions[group_name](image), whole_number(label), *rest]
