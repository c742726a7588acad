"""Say when a backbone's own image size makes a run slow."""

import math
import warnings
from typing import Any

from avl_prompts import distributed

_USUAL_SIDE = 224
_NOTABLE_COST = 2


class SlowSizeWarning(UserWarning):
    pass


def warn_if_slow(vit: Any, image_size: int | None) -> None:
    """Silent if the user chose an `image_size`, which may be the backbone's own."""
    height, width = vit.patch_embed.img_size
    step = math.lcm(*vit.patch_embed.patch_size)
    side = max(round(_USUAL_SIDE / step), 1) * step
    cost = _operations(vit, height, width) / _operations(vit, side, side)
    if image_size is None and cost >= _NOTABLE_COST and distributed.rank() == 0:
        keep = f", or image_size={height} to keep the size without this warning"
        warnings.warn(
            f"The backbone's own image size, {height} x {width} pixels, takes about {cost:.1f} "
            f"times the computation of {side} x {side}. Pass image_size={side} "
            f"(--image-size {side}) for a faster run{keep if height == width else ''}.",
            SlowSizeWarning,
            stacklevel=2,
        )


def _operations(vit: Any, height: int, width: int) -> int:
    """A usual block's multiply-adds: those of its linear maps, and of attention."""
    patch = vit.patch_embed.patch_size
    tokens = vit.num_prefix_tokens + (height // patch[0]) * (width // patch[1])
    return tokens * vit.embed_dim * (12 * vit.embed_dim + 2 * tokens)
