"""The one decoder: a file, a PIL image or an array becomes upright pixels on a scale of 0 to 255."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from keras_vit._utils.checks import whole_number
from keras_vit._utils.extras import require
from keras_vit._utils.tensors import to_numpy
from keras_vit._utils.text import escaped
from keras_vit.data.images.depth import WhiteLevel
from keras_vit.storage.files import archive_kind

# A PIL image in mode L or RGB, or a (height, width, channels) array of uint8 or float32.
# Each step keeps the form it was given, because a conversion costs as much as a cheap transform.
Pixels = Image.Image | np.ndarray

# JPEG's own limit. Resizing a longer strip takes gigabytes, however few pixels it has.
MAX_SIDE = 65_535

# Pillow knows more formats, but some of them start other programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# A larger file is not copied, since it may hold far more than its first picture.
_MAX_BYTES_IN_MEMORY = 2**26
# A caller's PIL image decodes on first use, and two workers may hold the same one.
_SHARED_IMAGE_LOCK = threading.Lock()


class ImageError(ValueError):
    """An image that cannot be read. It is a `ValueError` whose message names the image and the cause.

    Example:

    ```python
    try:
        photo = kv.load_image("cat.jpg")
    except kv.data.ImageError as error:
        print(error)
    ```
    """


def load_image(source: Any, *, pixel_max: int | None = None) -> np.ndarray:
    """Read one image as upright RGB pixels.

    EXIF orientation is applied, 16-bit values are scaled and transparency is composited on white.

    Args:
        source: A path, an open binary file, encoded bytes or a PIL image.
        pixel_max: The value that is white in a picture of more than 8 bits, such as 4095 for 12 bits.

    Returns:
        A uint8 array, (height, width, 3).

    Raises:
        ImageError: If the image is missing, damaged or too large.

    Example:

    ```python
    photo = kv.load_image("cat.jpg")
    ```
    """
    pixel_max = None if pixel_max is None else whole_number("pixel_max", pixel_max)
    return np.array(to_uint8(decode(source, pixel_max=pixel_max)))


def decode(
    source: Any,
    channels: int = 3,
    *,
    min_side: int | None = None,
    name: str | None = None,
    pixel_max: int | None = None,
    warn: bool = True,
) -> Pixels:
    """Read any one image with `channels` channels, or raise an `ImageError` that names it.

    With `min_side`, a JPEG may be decoded at a smaller scale that keeps both sides at least that long.
    `pixel_max` is the model's; a caller that does not know it passes `warn=False`.
    """
    white = WhiteLevel(pixel_max)
    with _naming(source, name):
        pixels = _decode(source, channels, min_side, white)
    if warn and white.doubt:
        white.warn_once(name or name_of(source) or "an image")
    return pixels


@contextlib.contextmanager
def checked_file(source: Any) -> Iterator[IO[bytes]]:
    """An encoded image's file, at its start, once its header shows a known format within the limits."""
    with _naming(source), _binary_file(source) as file:
        _check_size(_open(file).size)
        file.seek(0)
        yield file


@contextlib.contextmanager
def snapshot(source: Any) -> Iterator[Any]:
    """A copy of an image for `decode`, under the same name. Of a very large file it is an open handle."""
    if not is_encoded(source):
        with _naming(source):
            yield _copy_of(source) if isinstance(source, Image.Image) else np.array(to_numpy(source))
        return
    with checked_file(source) as file:
        large = file.seek(0, os.SEEK_END) > _MAX_BYTES_IN_MEMORY
        file.seek(0)
        copy: Any = file
        if not large:
            copy = io.BytesIO(file.read())
            copy.name = name_of(source)
        yield copy


@contextlib.contextmanager
def _naming(source: Any, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ImageError):
        raise
    except Exception as error:  # Damaged files reach Pillow's callers as a dozen unrelated types.
        problem = f"Cannot read {name or name_of(source) or 'the image'}"
        if isinstance(error, ImportError):  # No fault of the file's, so it must not be skipped as one.
            raise ImportError(escaped(f"{problem}. {error}")) from error
        raise ImageError(escaped(f"{problem}: {_cause(error)}.")) from error


def _copy_of(source: Image.Image) -> Image.Image:
    with _SHARED_IMAGE_LOCK:
        _check_size(source.size)
        image = source.copy()
    image.format = source.format
    return image


def _decode(source: Any, channels: int, min_side: int | None, white: WhiteLevel) -> Pixels:
    if isinstance(source, Image.Image):
        return _from_pil(_copy_of(source), channels, white)
    if not is_encoded(source):
        return _from_array(to_numpy(source), channels, white)
    with _binary_file(source) as file:
        image = _open(file)
        _check_size(image.size)
        if min_side:
            image.draft(None, (min_side, min_side))
        if channels not in (1, 3) and image.format == "TIFF" and len(image.getbands()) == 1:
            return _from_pages(image, channels, white)
        return _from_pil(white.load(image, lambda: _open(file)), channels, white)


def is_encoded(source: Any) -> bool:
    """Whether `source` is a path, a file or a file's bytes, as opposed to pixels."""
    return isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")


def name_of(source: Any) -> str | None:
    """The path that an image came from, if it knows one."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "filename", None) if isinstance(source, Image.Image) else None
    if hasattr(source, "read"):
        name = getattr(source, "name", None)
    return os.fsdecode(name) if name and isinstance(name, str | os.PathLike) else None


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Height and width."""
    return pixels.size[::-1] if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


def to_array(pixels: Pixels) -> np.ndarray:
    """(height, width, channels), possibly read-only."""
    return np.atleast_3d(np.asarray(pixels))


def to_uint8(pixels: Pixels) -> np.ndarray:
    array = to_array(pixels)
    return array if array.dtype == np.uint8 else np.rint(array).clip(0, 255).astype(np.uint8)


def to_pil(pixels: Pixels) -> Image.Image:
    """Pixels of one or three channels in mode L or RGB."""
    if isinstance(pixels, Image.Image):
        return pixels
    array = to_uint8(pixels)
    return Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)


@contextlib.contextmanager
def _binary_file(source: Any) -> Iterator[IO[bytes]]:
    if isinstance(source, str | os.PathLike):
        if "://" in os.fsdecode(source):
            raise ValueError("only local files are read; download it first")
        with open(os.path.expanduser(source), "rb") as file:
            yield file
    elif isinstance(source, bytes | bytearray):
        yield io.BytesIO(source)
    else:
        yield source if getattr(source, "seekable", bool)() else io.BytesIO(source.read())


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        file.seek(0)
        header = file.read(262)
    if not header:
        raise ValueError("the file is empty")
    if archive_kind(header):
        raise ValueError("it is an archive; unpack it and pass the folder")
    if header[4:8] != b"ftyp" or header[8:12] not in HEIF_BRANDS:
        raise ValueError(f"it is damaged, or not an image in a known format ({', '.join(_formats())}, HEIC)")
    file.seek(0)
    return require("pillow_heif", "heic", "A HEIC photo").HeifImageFile(file)


def _check_size(size: tuple[int, int]) -> None:
    if not 0 < min(size) <= max(size) <= MAX_SIDE:
        raise ValueError(f"it is {size[0]}x{size[1]} pixels, and each side must be 1 to {MAX_SIDE:,}")
    if Image.MAX_IMAGE_PIXELS and size[0] * size[1] > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return (
            f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; shrink it or, "
            "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return detail if type(error) is ValueError else f"it is truncated or damaged ({detail})"


def _from_pil(image: Image.Image, channels: int, white: WhiteLevel) -> Pixels:
    # In place, so that the picture is upright even if Pillow then fails to rewrite a damaged EXIF block.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        image = white.grey_to_8_bits(image)
    if channels not in (1, 3):
        return _from_array(np.asarray(image), channels, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _from_pages(image: Image.Image, channels: int, white: WhiteLevel) -> Pixels:
    """A TIFF with one greyscale page per channel, as microscopes write them."""
    if (pages := getattr(image, "n_frames", 1)) != channels:
        raise ValueError(f"it has {pages} greyscale page(s) and the model takes {channels} channels")
    planes = []
    for page in ImageSequence.Iterator(image):
        _check_size(page.size)
        page.load()
        planes.append(np.array(_from_pil(page, 1, white)))
    return np.stack(planes, axis=-1)


def _from_array(array: np.ndarray, channels: int, white: WhiteLevel) -> Pixels:
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"its shape is {array.shape}, and one image is (height, width, channels)")
    array = _on_byte_scale(np.atleast_3d(array), white)
    found = array.shape[-1]
    if found == channels:
        return array
    if channels not in (1, 3) or found > 4:
        hint = "; move the channels to the last axis" if array.shape[0] in (1, 3, channels) else ""
        raise ValueError(f"its shape is {array.shape} and the model takes {channels} channel(s){hint}")
    if array.dtype == np.uint8:
        return _from_pil(Image.fromarray(array[..., 0] if found == 1 else array), channels, white)
    if found in (2, 4):
        opacity = array[..., -1:] / 255
        array = array[..., :-1] * opacity + 255 * (1 - opacity)
    if array.shape[-1] == 3 and channels == 1:
        return array @ np.array([[0.299], [0.587], [0.114]], np.float32)  # Pillow's luma
    return np.broadcast_to(array, (*array.shape[:2], channels))


def _on_byte_scale(array: np.ndarray, white: WhiteLevel) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array * np.uint8(255)
    if array.dtype.kind == "u" and array.itemsize == 2:
        return white.scale(array)
    if array.dtype.kind in "iu":
        if array.min() < 0 or array.max() > 255:
            raise ValueError(
                f"its {array.dtype} values run from {array.min()} to {array.max()}; "
                "pass 0..255, or uint16 for 16-bit pixels"
            )
        return array.astype(np.uint8)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise ValueError(f"it holds {array.dtype} values; pass a path, a PIL image or an array of numbers")
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinite values; replace them first")
    return array
