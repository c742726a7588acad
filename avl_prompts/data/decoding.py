"""Read an image file as the RGB pixels that a viewer would show."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

MAX_PIXELS = 80_000_000


def shorter_side(path: Path) -> int:
    """Decodes the whole file, so that a broken one is found before training."""
    return min(_decode(path).size)


def read_square(path: Path, side: int) -> Tensor:
    """The image's central square as uint8 (3, side, side)."""
    return pil_to_tensor(ImageOps.fit(_decode(path), (side, side), Image.Resampling.BICUBIC))


def _decode(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    if image.mode in ("I", "F"):
        raise ValueError(f"{path} has 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
