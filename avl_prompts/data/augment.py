"""Random crops and flips for a whole batch, drawn and applied on its device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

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
        _, left, top, right, bottom = self.boxes(x).unbind(dim=1)
        rows = _resampling(top, bottom, x.shape[2], size[0])
        columns = _resampling(left, right, x.shape[3], size[1])
        return rows[:, None] @ x @ columns[:, None].mT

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


def _resampling(start: Tensor, stop: Tensor, pixels: int, size: int) -> Tensor:
    """Per image, the (size, pixels) matrix that stretches its span along one axis to `size`.

    Each output is the mean of enough evenly spaced linear samples to skip no pixel. That is what
    torchvision's `roi_align` gives, which is unusably slow in CUDA's deterministic mode.
    """
    step = ((stop - start) / size)[:, None, None]
    samples = step.ceil()
    outputs, centres = (torch.arange(n, device=start.device) for n in (size, pixels))
    edges = start[:, None, None] - 0.5 + outputs[:, None] * step
    weights = start.new_zeros(len(start), size, pixels)
    for sample in range(math.ceil(pixels / size)):
        places = (edges + (sample + 0.5) * step / samples).clamp(0, pixels - 1)
        weights.addcmul_((1 - (places - centres).abs()).clamp(min=0), (sample < samples) / samples)
    return weights


PAPERS_AUGMENT = CropAndFlip()
