"""Read an image as the sRGB pixels that a viewer would show."""

import io
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageCms, ImageOps, JpegImagePlugin
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

Shape = tuple[int, int]
"""Height and width."""

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 400_000_000
BIT_DEPTHS = (8, 10, 12, 14, 16)
_JPEG_SIDE = 2048  # A JPEG is decoded at the smallest of its reduced sizes that keeps so much.

Image.init()
# Pillow only recognises the first five, and hands EPS to another program.
_FORMATS = [f for f in Image.ID if f not in ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS")]
EXTENSIONS = {e for e, f in Image.registered_extensions().items() if f in (*_FORMATS, "MPO")}
EXTENSIONS |= {".heic", ".heics", ".heif", ".heifs", ".hif"}


class Facts(NamedTuple):
    shorter_side: int
    bit_depth: int | None
    """The depth that its values need, if it is stored with more than 8 bits."""
    digest: int
    """Of its pixels."""
    square: Tensor | None = None
    """What `read_file` gives for the side that was asked for."""


def inspect_file(path: Path, side: int | None = None) -> Facts:
    """Decodes the whole file, so that a broken one is found before training.

    Only an 8-bit image that fills a square of `side` gets one. How the others are read depends on
    the rest of their dataset.
    """
    image, values = _decode(path)
    depth = None if values is None else _depth_of(values)
    content = image.convert("RGBA").tobytes() if values is None else values.tobytes()
    digest = xxhash.xxh3_64_intdigest(content, seed=image.width)
    if side is None or depth is not None or min(image.size) < side:
        return Facts(min(image.size), depth, digest)
    return Facts(min(image.size), depth, digest, _fitted(image, (side, side)))


def read_file(
    path: Path, shape: Shape | Callable[[Shape], Shape], bit_depth: int | None = None
) -> Tensor:
    """As `read_image`. `shape` may be a function of the image's own."""
    image, values = _decode(path)
    shape = shape((image.height, image.width)) if callable(shape) else shape
    return _fitted(_with_8_bits(image, values, bit_depth, path), shape)


def read_image(image: Image.Image, shape: Shape, bit_depth: int | None = None) -> Tensor:
    """The image's largest central part of that shape, as uint8 (3, height, width).

    `bit_depth` is the real depth of 16-bit values. By default it is the least that holds them.
    """
    image = ImageOps.exif_transpose(image)
    return _fitted(_with_8_bits(image, _deep_grey(image, "An image"), bit_depth, "An image"), shape)


def fit(image: Image.Image, shape: Shape) -> Image.Image:
    return ImageOps.fit(image, shape[::-1], Image.Resampling.BICUBIC)


def _decode(path: Path) -> tuple[Image.Image, np.ndarray | None]:
    """The image, and its values if they are stored with more than 8 bits."""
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
    return image, _deep_grey(image, path)


def _open(path: Path) -> Any:
    try:  # `Image.open` has one global limit, which is below a phone's photographs.
        file, limit = JpegImagePlugin.JpegImageFile(path), MAX_JPEG_PIXELS
    except SyntaxError:
        file, limit = _open_other(path), MAX_PIXELS
    if file.width * file.height > limit:
        file.close()
        raise Image.DecompressionBombError
    if file.format == "JPEG":
        file.draft(None, (_JPEG_SIDE, _JPEG_SIDE))
    return file


def _open_other(path: Path) -> Any:
    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"ftyp":  # How HEIC begins, whatever the file's name.
                raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError("HEIC needs one more package: pip install pillow-heif") from None
    return HeifImageFile(path)


def _low_byte_tiles(file: Any) -> list[Any]:
    """Of 16-bit colour, Pillow keeps the high bytes. The other byte order gives the low ones."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in file.tile if file.format in ("PNG", "TIFF") else ():
        mode, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        if found := re.fullmatch(r"(RGB[AX]?;16)([BLN])", mode):
            mode = found[1] + other[found[2]]
            tiles.append(tile._replace(args=(mode, *rest) if rest else mode))
    return tiles


def _deep_grey(image: Image.Image, name: Path | str) -> np.ndarray | None:
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise ValueError(f"{name} has 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    return values.astype(np.uint16)


def _depth_of(values: np.ndarray) -> int:
    peak = np.atleast_3d(values)[..., :3].max()
    return next(depth for depth in BIT_DEPTHS if peak < 2**depth)


def _with_8_bits(
    image: Image.Image, values: np.ndarray | None, depth: int | None, name: Path | str
) -> Image.Image:
    if values is None:
        return image
    if (own := _depth_of(values)) > (depth := depth or own):
        raise ValueError(
            f"{name} has {own}-bit values, which do not fit the bit depth of {depth} that is in "
            "use. Scale its values down, or train with a larger bit_depth."
        )
    pixels = values >> depth - 8
    if image.mode == "RGBA":
        pixels[..., 3] = values[..., 3] >> _depth_of(values[..., 3]) - 8
    shallow = Image.fromarray(pixels.astype(np.uint8))
    shallow.info["icc_profile"] = image.info.get("icc_profile")
    return shallow


def _fitted(image: Image.Image, shape: Shape) -> Tensor:
    profile = image.info.get("icc_profile")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile and (transform := _to_srgb(profile, mode)):
        return pil_to_tensor(transform.apply(fit(image.convert(mode), shape)))
    return pil_to_tensor(fit(image.convert("RGB"), shape))


@lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None  # Viewers too ignore a profile that is damaged or is for another mode.
