"""Image transforms: the default augmentation, and preprocessing for plain timm models."""

import math
from dataclasses import dataclass

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from avl_prompts.backbones.preprocess import Preprocess
from avl_prompts.checks import check_fractions

_ATTEMPTS = 10
_MAX_LOG_RATIO = math.log(4 / 3)


@dataclass(frozen=True)
class CropAndFlip:
    """The default augmentation: a random resized crop and a random horizontal flip for each image.

    Crops have aspect ratios from 3:4 to 4:3, as in torchvision's `RandomResizedCrop`. If none of
    ten random crops fits an image, it is kept whole. It runs on a whole batch, on its device.

    Attributes:
        min_area: The smallest share of an image that a crop covers.
        flip: Whether to flip half of the images.
    """

    min_area: float = 0.05
    flip: bool = True

    def __post_init__(self) -> None:
        check_fractions(min_area=self.min_area)

    def __call__(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        flipped = torch.rand(len(x), 1, 1, device=x.device) < 0.5 if self.flip else None
        starts, lengths = self.boxes(x)
        if (x.shape[2], size[0]) == (x.shape[3], size[1]):  # Then both axes share each operation.
            columns, rows = _resampling_matrices(starts, lengths, x.shape[2], size[0])
        else:
            columns, rows = map(_resampling_matrices, starts, lengths, x.shape[:1:-1], size[::-1])
        if flipped is not None:
            columns = torch.where(flipped, columns.flip(-1), columns)
        return rows[:, None] @ (x.flatten(1, 2) @ columns.mT).unflatten(1, x.shape[1:3])

    def boxes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draw each crop's left and top, and its width and height, both as (2, images)."""
        count, _, height, width = x.shape
        whole = x.new_full((2, count, 1), height)
        whole[0].fill_(width)
        if self.min_area == 1:  # Draw nothing, so that any number of processes shuffle alike.
            return x.new_zeros(2, count), whole[..., 0]
        area = x.new_empty(count, _ATTEMPTS).uniform_(self.min_area, 1) * (height * width)
        ratio = x.new_empty(count, _ATTEMPTS).uniform_(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
        sides = torch.stack([area * ratio, area / ratio]).sqrt()
        fits, first = (sides <= whole).all(dim=0).max(dim=1, keepdim=True)
        lengths = torch.where(fits, sides.gather(2, first.expand(2, -1, -1)), whole)
        return (torch.rand_like(lengths) * (whole - lengths))[..., 0], lengths[..., 0]


def _resampling_matrices(start: Tensor, length: Tensor, pixels: int, size: int) -> Tensor:
    """For each span along one axis, build the (size, pixels) matrix that stretches it to `size`.

    Each output is the mean of enough evenly spaced linear samples to skip no pixel. torchvision's
    `roi_align` gives the same, but is unusably slow in CUDA's deterministic mode.
    """
    step = (length / size)[..., None, None]
    samples, most = step.ceil(), math.ceil(pixels / size)
    numbers = torch.arange(max(size, pixels), device=start.device, dtype=start.dtype)
    edges = torch.addcmul(start[..., None, None] - 0.5, numbers[:size, None], step)
    places = torch.addcmul(edges, numbers[:most] + 0.5, step / samples).clamp_(0, pixels - 1)
    shares = ((numbers[:most] < samples) / samples).expand_as(places)
    # A sample lies between two pixels, and each of them gets its part of the sample's share.
    left = places.long()
    right_share = shares * places.frac()
    weights = start.new_zeros(*start.shape, size, pixels + 1)
    weights.scatter_add_(-1, left, shares - right_share)
    weights[..., 1:].scatter_add_(-1, left, right_share)
    return weights[..., :pixels]


class TimmTransform:
    """Resizes and normalises one uint8 image as a timm model's weights expect.

    Pass it as the `transform` of `split_benchmark` to train one of Avalanche's own strategies. This
    library's strategies do not need it.

    Args:
        model: The timm model.
        image_size: The side to resize to. By default it is the size that the model was built for.
    """

    def __init__(self, model: nn.Module, image_size: int | None = None) -> None:
        config = resolve_model_data_config(model)
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        height, width = (image_size,) * 2 if image_size else size or config["input_size"][1:]
        self.preprocess = Preprocess((height, width), config["mean"], config["std"])

    def __call__(self, image: Tensor) -> Tensor:
        return self.preprocess(image[None])[0]
