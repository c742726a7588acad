"""Random crops and flips for a whole batch, drawn and applied on its device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import roi_align

from avl_prompts.checks import check_fractions

_ATTEMPTS = 10
_MAX_LOG_RATIO = math.log(4 / 3)


@dataclass(frozen=True)
class CropAndFlip:
    """A random resized crop and a horizontal flip for each image.

    Crops cover between `min_area` and all of the image, at aspect ratios from 3:4 to 4:3, as in
    torchvision's `RandomResizedCrop`. An image that none of ten draws fits is kept whole.
    """

    min_area: float = 0.05
    flip: bool = True

    def __post_init__(self) -> None:
        check_fractions(min_area=self.min_area)

    def __call__(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        if self.flip:
            x = torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(-1), x)
        return roi_align(x, self.boxes(x), size, aligned=True)

    def boxes(self, x: Tensor) -> Tensor:
        """One row of (image index, left, top, right, bottom) per image."""
        count, _, height, width = x.shape
        index = torch.arange(count, device=x.device, dtype=x.dtype)[:, None]
        if self.min_area == 1:  # With nothing drawn, any number of processes shuffle alike.
            return torch.cat(
                [index, *(torch.full_like(index, edge) for edge in (0, 0, width, height))], dim=1
            )
        area = x.new_empty(count, _ATTEMPTS).uniform_(self.min_area, 1) * (height * width)
        ratio = x.new_empty(count, _ATTEMPTS).uniform_(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
        w, h = (area * ratio).sqrt(), (area / ratio).sqrt()
        fits, first = ((w <= width) & (h <= height)).max(dim=1, keepdim=True)
        w = torch.where(fits, w.gather(1, first), width)
        h = torch.where(fits, h.gather(1, first), height)
        left, top = torch.rand_like(w) * (width - w), torch.rand_like(h) * (height - h)
        return torch.cat([index, left, top, left + w, top + h], dim=1)


PAPERS_AUGMENT = CropAndFlip()
