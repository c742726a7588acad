"""Turn an image file, PIL image, array or tensor into the sRGB pixels that a viewer would show."""

import io
import re
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import ExifTags, Image, ImageCms, ImageOps, JpegImagePlugin
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

Shape = tuple[int, int]
"""Height and width."""

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 400_000_000
_LIMIT_LOCK = threading.Lock()
BIT_DEPTHS = (8, 10, 12, 14, 16)
_JPEG_SIDE = 2048  # A large JPEG is decoded at a reduced size, whose sides are at least this.

Image.init()
# Pillow only recognises the first five, and hands EPS to another program.
_FORMATS = [f for f in Image.ID if f not in ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS")]
EXTENSIONS = {e for e, f in Image.registered_extensions().items() if f in (*_FORMATS, "MPO")}
EXTENSIONS |= {".heic", ".heics", ".heif", ".heifs", ".hif"}


class ImageFacts(NamedTuple):
    """What `inspect_file` finds out about an image."""

    shorter_side: int
    bit_depth: int | None
    """The depth that the values need, if the file stores more than 8 bits."""
    digest: int
    """A hash of the pixels."""
    square: Tensor | None = None
    """The pixels as `read_file` would return them, if a side was asked for."""


def inspect_file(path: Path, side: int | None = None) -> ImageFacts:
    """Decode a whole file, so that a broken one is found before training.

    The result has a `square` only for an 8-bit image whose sides are at least `side`. How other
    images are read depends on the rest of their dataset.
    """
    image, values = _decode(path)
    depth = None if values is None else _bit_depth(values)
    content = image.convert("RGBA").tobytes() if values is None else values.tobytes()
    digest = xxhash.xxh3_64_intdigest(content, seed=image.width)
    if side is None or depth is not None or min(image.size) < side:
        return ImageFacts(min(image.size), depth, digest)
    return ImageFacts(min(image.size), depth, digest, _to_pixels(image, (side, side)))


def read_file(
    path: Path, shape: Shape | Callable[[Shape], Shape], bit_depth: int | None = None
) -> Tensor:
    """Like `read_image`, for a file. `shape` may be a function of the image's own shape."""
    image, values = _decode(path)
    shape = shape((image.height, image.width)) if callable(shape) else shape
    return _to_pixels(_to_8_bits(image, values, bit_depth, path), shape)


def read_image(image: Image.Image, shape: Shape, bit_depth: int | None = None) -> Tensor:
    """Crop an image to the proportions of `shape` and resize it, as uint8 (3, height, width).

    `bit_depth` is the real depth of 16-bit values. By default it is the least that holds them.
    """
    image = ImageOps.exif_transpose(image)
    return _to_pixels(
        _to_8_bits(image, _grey_16_bit_values(image, "An image"), bit_depth, "An image"), shape
    )


def _crop_and_resize(image: Image.Image, shape: Shape) -> Image.Image:
    return ImageOps.fit(image, shape[::-1], Image.Resampling.BICUBIC)


def _decode(path: Path) -> tuple[Image.Image, np.ndarray | None]:
    """Return a file's image, and its values if they are stored with more than 8 bits."""
    try:
        with _open(path) as file:
            low_bytes = _low_byte_tiles(file)
            image = ImageOps.exif_transpose(file)
        if low_bytes:
            with _open(path) as file:
                file.tile = low_bytes
                low = np.asarray(ImageOps.exif_transpose(file))
    except Image.DecompressionBombError:
        raise ValueError(
            f"{path} has more than {MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG. "
            "Shrink it."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    if low_bytes:
        return image, np.asarray(image).astype(np.uint16) << 8 | low
    return image, _grey_16_bit_values(image, path)


def _open(path: Path) -> Any:
    try:
        file, limit = _open_jpeg(path), MAX_JPEG_PIXELS
    except SyntaxError:
        file, limit = _open_other(path), MAX_PIXELS
    if file.width * file.height > limit:
        file.close()
        raise Image.DecompressionBombError
    if file.format == "JPEG":
        file.draft(None, (_JPEG_SIDE, _JPEG_SIDE))
    return file


def _open_jpeg(path: Path) -> Any:
    """Pillow has one global limit, below a phone's photographs. Ours holds for the header."""
    with _LIMIT_LOCK:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
        try:
            return JpegImagePlugin.JpegImageFile(path)
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _open_other(path: Path) -> Any:
    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"ftyp":  # HEIC's signature. The file's name may be wrong.
                raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError("HEIC needs one more package: pip install pillow-heif") from None
    return HeifImageFile(path)


def _low_byte_tiles(file: Any) -> list[Any]:
    """Return tiles that make Pillow decode the low bytes of a 16-bit colour file.

    Pillow keeps only the high bytes, so these tiles claim the opposite byte order.
    """
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in file.tile if file.format in ("PNG", "TIFF") else ():
        mode, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        if found := re.fullmatch(r"(RGB[AX]?;16)([BLN])", mode):
            mode = found[1] + other[found[2]]
            tiles.append(tile._replace(args=(mode, *rest) if rest else mode))
    return tiles


def _grey_16_bit_values(image: Image.Image, name: Path | str) -> np.ndarray | None:
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise ValueError(f"{name} has 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    return values.astype(np.uint16)


def _bit_depth(values: np.ndarray) -> int:
    peak = np.atleast_3d(values)[..., :3].max()
    return next(depth for depth in BIT_DEPTHS if peak < 2**depth)


def _to_8_bits(
    image: Image.Image, values: np.ndarray | None, depth: int | None, name: Path | str
) -> Image.Image:
    if values is None:
        return image
    if (needed := _bit_depth(values)) > (depth := depth or needed):
        raise ValueError(
            f"{name} has {needed}-bit values, which do not fit the bit depth of {depth} that is "
            "in use. Scale its values down, or train with a larger bit_depth."
        )
    pixels = values >> depth - 8
    if image.mode == "RGBA":
        pixels[..., 3] = values[..., 3] >> _bit_depth(values[..., 3]) - 8
    shallow = Image.fromarray(pixels.astype(np.uint8))
    shallow.info["icc_profile"] = image.info.get("icc_profile")
    return shallow


def _to_pixels(image: Image.Image, shape: Shape) -> Tensor:
    profile = image.info.get("icc_profile")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile and (transform := _to_srgb(profile, mode)):
        return pil_to_tensor(transform.apply(_crop_and_resize(image.convert(mode), shape)))
    return pil_to_tensor(_crop_and_resize(image.convert("RGB"), shape))


@lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None  # Viewers also ignore a profile that is damaged or is for another mode.


def channels_first(image: Any) -> Tensor | Image.Image:
    """Convert an array or tensor to (channels, height, width). A PIL image stays as it is."""
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray) and (image.dtype == np.uint8 or image.dtype.kind == "f"):
        if image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 4 < len(image):
            return Image.fromarray(image)  # So that transparent areas become white.
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor) or not (
        image.dtype == torch.uint8 or image.is_floating_point()
    ):
        kind = f"{type(image).__name__} {getattr(image, 'dtype', '')}".strip()
        raise ValueError(f"An image must be a PIL image, or hold uint8 or floats, got {kind}")
    if image.ndim not in (2, 3):
        raise ValueError(f"An image must have 2 or 3 dimensions, got {tuple(image.shape)}")
    if image.ndim == 2:
        return image[None]
    return image.permute(2, 0, 1) if image.shape[2] in (1, 3) and len(image) > 4 else image


def shape_of(image: Tensor | Image.Image) -> Shape:
    if isinstance(image, Tensor):
        return image.shape[-2], image.shape[-1]
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if on_its_side else (image.height, image.width)


def as_uint8(image: Tensor | Image.Image, shape: Shape, bit_depth: int | None = None) -> Tensor:
    """Crop and resize an image to `shape`, as `read_file` does. Floats are pixels in [0, 1]."""
    if isinstance(image, Image.Image):
        return read_image(image, shape, bit_depth)
    if image.is_floating_point():
        image = (255 * image.detach().float()).round().clamp(0, 255).to(torch.uint8)
    if shape_of(image) == shape:
        return image
    channels = [
        _crop_and_resize(Image.fromarray(channel), shape) for channel in image.cpu().numpy()
    ]
    return torch.from_numpy(np.stack([np.asarray(channel) for channel in channels]))
