"""Turn a batch of images into what a backbone's weights expect."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from avl_prompts.backbones.hardware import to_device
from avl_prompts.checks import check_fractions
from avl_prompts.config.training import TrainingOptions

Augment = Callable[[Tensor, tuple[int, int]], Tensor]
"""Maps float pixels in [0, 255] and the backbone's (height, width) to pixels in the same range."""


class Preprocess(nn.Module):
    """Resizes and normalises uint8 pixels. A float batch is only resized.

    By default, floats that go in or come out are normalised for the backbone. If a dataset
    normalises differently, `set_float_scale` switches both to the dataset's scale, so that the
    model takes one kind of float. `normalised` always returns the backbone's scale.

    `test_crop` is the central fraction of each side that unaugmented uint8 images keep.
    """

    mean: Tensor
    std: Tensor
    float_scale: Tensor | None
    interpolation = "bilinear"

    def __init__(
        self,
        size: tuple[int, int],
        mean: Sequence[float],
        std: Sequence[float],
        test_crop: float = 1.0,
    ) -> None:
        super().__init__()
        check_fractions(test_crop=test_crop)
        self.size = size
        self.test_crop = test_crop
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.register_buffer("float_scale", None, persistent=False)

    def follow(self, options: TrainingOptions) -> None:
        """Apply the options' interpolation, and their pixel mean and deviation if they are set."""
        self.interpolation = options.interpolation
        for own, values in ((self.mean, options.pixel_mean), (self.std, options.pixel_std)):
            if values is not None:
                if len(values) not in (1, len(own)):
                    raise ValueError(
                        f"{values} needs one number, or one for each of {len(own)} channels"
                    )
                own.copy_(255 * torch.tensor(values).view(-1, 1, 1))

    def set_float_scale(self, scale: tuple[Sequence[float], Sequence[float]] | None) -> None:
        """Set the floats' mean and deviation, for pixels in [0, 1]. None means the backbone's."""
        self.float_scale = None
        if scale is not None:
            values = torch.broadcast_tensors(*map(torch.tensor, scale))
            self.float_scale = 255 * torch.stack(values)[..., None, None].to(self.mean)

    def forward(self, x: Tensor, augment: Augment | None = None) -> Tensor:
        self._check(x)
        x = to_device(x, self.mean.device)
        if x.dtype == torch.uint8:
            return self.from_pixels(x.float(), augment)
        if self.float_scale is not None and x.shape[2:] != self.size:
            x = self._centre_crop(x)
        return _resize(x, self.size).expand(-1, len(self.mean), -1, -1)

    def from_pixels(self, x: Tensor, augment: Augment | None = None) -> Tensor:
        """Augment or crop float pixels in [0, 255], then normalise and resize them."""
        self._check(x)
        mean, std = (self.mean, self.std) if self.float_scale is None else self.float_scale
        x = self._centre_crop(x, self.interpolation) if augment is None else augment(x, self.size)
        return _resize((x - mean).div_(std), self.size).expand(-1, len(self.mean), -1, -1)

    def normalised(self, x: Tensor) -> Tensor:
        x = self(x)
        if self.float_scale is None:
            return x
        mean, std = self.float_scale
        return (x * std + (mean - self.mean)) / self.std

    def _centre_crop(self, x: Tensor, mode: str = "bilinear") -> Tensor:
        if self.test_crop == 1 and mode == "bilinear":
            return x
        height, width = self.size
        x = _resize(x, (round(height / self.test_crop), round(width / self.test_crop)), mode)
        top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
        return x[:, :, top : top + height, left : left + width]

    def _check(self, x: Tensor) -> None:
        channels = sorted({1, len(self.mean)})
        if x.ndim != 4 or x.shape[1] not in channels:
            raise ValueError(
                "Images must be (batch, channels, height, width) with "
                f"{' or '.join(map(str, channels))} channels, got {tuple(x.shape)}"
            )
        if x.dtype != torch.uint8 and not x.is_floating_point():
            raise ValueError(f"Images must be uint8 pixels or prepared floats, got {x.dtype}")


def preprocess_for(vit: Any, test_crop: float) -> Preprocess:
    """Build a timm ViT's preprocessing. timm lists RGB statistics for any number of channels."""
    config = resolve_model_data_config(vit)
    channels = vit.patch_embed.proj.in_channels
    mean, std = (
        list(values) if len(values) == channels else [fmean(values)] * channels
        for values in (config["mean"], config["std"])
    )
    return Preprocess(tuple(vit.patch_embed.img_size), mean, std, test_crop)


def _resize(x: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    if x.shape[2:] == size:
        return x
    if mode == "bicubic":  # Used for pixels only. torch matches Pillow only with `antialias`.
        return F.interpolate(x, size, mode=mode, antialias=True).clamp(0, 255)
    shrinks = x.shape[2] > size[0] or x.shape[3] > size[1]
    return F.interpolate(x.float(), size, mode="bilinear", antialias=shrinks)
