"""The one decoder: a file, a PIL image or an array becomes upright pixels on a scale of 0 to 255."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from keras_vit._utils.checks import check_positive
from keras_vit._utils.extras import require
from keras_vit._utils.tensors import to_numpy
from keras_vit._utils.text import escaped
from keras_vit.data.images import tiff
from keras_vit.data.images.depth import DoubtfulLevel, White, scaled
from keras_vit.data.images.kinds import HEIF_BRANDS, UNREADABLE, suffix_of
from keras_vit.data.images.raster import Raster, check_size, upright
from keras_vit.data.images.transparency import on_ground
from keras_vit.storage.files import archive_kind

# A PIL image in mode L or RGB, or a (height, width, channels) array of uint8 or float32.
# Each step keeps the form it was given, because a conversion costs as much as a cheap transform.
Pixels = Image.Image | np.ndarray

# Pillow knows more formats, but some of them start other programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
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


def load_image(source: Any, *, pixel_max: float | None = None) -> np.ndarray:
    """Read one image as upright RGB pixels.

    EXIF orientation is applied, 16-bit values are scaled, and a transparent picture gets a ground.

    Args:
        source: A path, an open binary file, encoded bytes or a PIL image.
        pixel_max: The value that is white in a picture of more than 8 bits, such as 4095 for 12 bits.

    Returns:
        A uint8 array, (height, width, 3).

    Raises:
        ImageError: If the image is missing, damaged or too large.
        ValueError: If it needs a `pixel_max`.

    Example:

    ```python
    photo = kv.load_image("cat.jpg")
    ```
    """
    if pixel_max is not None:
        check_positive("pixel_max", pixel_max)
    return np.array(to_uint8(decode(source, pixel_max=pixel_max)))


def decode(
    source: Any,
    channels: int | None = 3,
    *,
    min_side: int | None = None,
    name: str | None = None,
    pixel_max: White = None,
) -> Pixels:
    """Read any one image with `channels` channels, or raise an `ImageError` that names it.

    With `channels=None`, an array or a TIFF of other bands than a photo's keeps them.
    With `min_side`, a JPEG may be decoded at a smaller scale that keeps both sides at least that long.
    """
    with _naming(source, name):
        if not (is_encoded(source) or isinstance(source, Image.Image)):
            return _from_array(to_numpy(source), channels, pixel_max)
        with _stored(source, channels, min_side) as stored:
            if isinstance(stored, Raster):
                return _from_raster(stored, channels, pixel_max)
            return _from_pil(stored, channels)


def deep_values(source: Any, channels: int) -> np.ndarray | None:
    """The values of an image that a white level applies to, or else `None`."""
    with _naming(source):
        if not (is_encoded(source) or isinstance(source, Image.Image)):
            array = to_numpy(source)
            return _split_alpha(np.atleast_3d(array), channels).values if _is_uint16(array) else None
        with _stored(source, channels) as stored:
            is_deep = isinstance(stored, Raster) and stored.values.dtype != np.uint8
            return _finite(stored.values) if is_deep else None


@contextlib.contextmanager
def checked_file(source: Any) -> Iterator[IO[bytes]]:
    """An encoded image's file, at its start, once its header shows a known format within the limits."""
    with _naming(source), _binary_file(source) as file:
        (tiff.check_tiff if _is_tiff(file) else _open)(file)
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
        if isinstance(error, DoubtfulLevel):
            raise ValueError(escaped(f"{problem}: {error}.")) from None
        raise ImageError(escaped(f"{problem}: {_cause(error)}.")) from error


def _copy_of(source: Image.Image) -> Image.Image:
    with _SHARED_IMAGE_LOCK:
        check_size(*source.size)
        image = source.copy()
    image.format = source.format
    return image


@contextlib.contextmanager
def _stored(source: Any, channels: int | None, min_side: int | None = None) -> Iterator[Any]:
    """A `Raster`, or else an 8-bit PIL image that may not be decoded yet."""
    if isinstance(source, Image.Image):
        image = _copy_of(source)
        yield _deep_grey(image) or image
        return
    with _binary_file(source) as file:
        read = tiff.read_tiff(file, channels) if _is_tiff(file) else None
        if isinstance(read, Raster):
            yield read
            return
        image = _open(file, read)
        if min_side:
            image.draft(None, (min_side, min_side))
        yield _deep_grey(image) or _deep_colour(image, file, channels) or image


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
        # Many raw files would pass for a TIFF, of their thumbnail.
        if how := UNREADABLE.get(suffix_of(os.fsdecode(source)).lower()):
            raise ValueError(f"its format is not read; convert such {how}, to PNG or TIFF")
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


def _is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start in tiff.SIGNATURES


def _open(file: IO[bytes], known_as: str | None = None) -> Image.Image:
    try:
        image = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        if known_as:
            raise ValueError(f"it is a {known_as}, which is not read; save it as RGB or greyscale") from None
        image = _open_heic(file)
    check_size(*image.size)
    return image


def _open_heic(file: IO[bytes]) -> Any:
    file.seek(0)
    if not (header := file.read(262)):
        raise ValueError("the file is empty")
    if archive_kind(header):
        raise ValueError("it is an archive; unpack it and pass the folder")
    if header[4:8] != b"ftyp" or header[8:12] not in HEIF_BRANDS:
        raise ValueError(f"it is damaged, or not an image in a known format ({', '.join(_formats())}, HEIC)")
    file.seek(0)
    return require("pillow_heif", "heic", "A HEIC photo").HeifImageFile(file)


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return (
            f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; shrink it or, "
            "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    is_plain = type(error) in (ValueError, NotImplementedError)
    return detail if is_plain else f"it is truncated or damaged ({detail})"


def _turned(image: Image.Image) -> Image.Image:
    image.load()
    # In place, so that the picture is upright even if Pillow then fails to rewrite a damaged EXIF block.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _deep_grey(image: Image.Image) -> Raster | None:
    """Pillow's `convert` would clip these to white."""
    if not image.mode.startswith(("I", "F")):
        return None
    # Pillow stretches a PGM that states a smaller range.
    is_stretched = image.format == "PPM" and any(tile[0] != "raw" for tile in getattr(image, "tile", ()))
    values = np.atleast_3d(np.asarray(_turned(image)))
    if image.format == "PPM" and image.mode == "I":
        values = np.rint(values / 257).astype(np.uint8) if is_stretched else values.astype(np.uint16)
    clear = image.info.get("transparency")
    return Raster(values, None if clear is None else values[..., 0] != clear)


def _deep_colour(image: Any, file: IO[bytes], channels: int | None) -> Raster | None:
    """Of 16-bit colour Pillow keeps only the high bytes."""
    if image.format == "PNG" and ";16" in image.tile[0].args:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        file.seek(0)
        return _split_alpha(upright(imagecodecs.png_decode(file.read()), orientation), channels)
    if image.format == "PPM" and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65_535)):
        file.seek(image.tile[0].offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return Raster(values.reshape(image.height, image.width, 3))
    return None


def _from_pil(image: Image.Image, channels: int | None) -> Pixels:
    image = _turned(image)
    if channels not in (None, 1, 3):
        return _from_array(np.asarray(image), channels, None)
    if image.has_transparency_data:
        array = np.asarray(image.convert("RGBA"))
        image = Image.fromarray(on_ground(array[..., :3], array[..., 3]))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _from_raster(raster: Raster, channels: int | None, white: White) -> Pixels:
    values = raster.values
    if channels not in (None, 1, 3, found := values.shape[-1]):
        raise ValueError(f"it has {found} band(s) and the model takes {channels} channels")
    if values.dtype != np.uint8:
        values = np.rint(scaled(_finite(values), white)).astype(np.uint8)
    return _with_channels(255 - values if raster.inverted else values, raster.alpha, channels, relative=True)


def _from_array(array: np.ndarray, channels: int | None, white: White) -> Pixels:
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"its shape is {array.shape}, and one image is (height, width, channels)")
    array = np.atleast_3d(array)
    if channels not in (None, found := array.shape[-1]) and (channels not in (1, 3) or found > 4):
        hint = "; move the channels to the last axis" if array.shape[0] in (1, 3, channels) else ""
        raise ValueError(f"its shape is {array.shape} and the model takes {channels} channel(s){hint}")
    is_deep, channels = _is_uint16(array), channels or found
    values, alpha, _ = _split_alpha(array if is_deep else _on_byte_scale(array), channels)
    values = scaled(values, white) if is_deep else values
    return values if found == channels else _with_channels(values, alpha, channels, relative=is_deep)


def _split_alpha(values: np.ndarray, channels: int | None) -> Raster:
    has_alpha = values.shape[-1] in (2, 4) and channels in (None, 1, 3)
    return Raster(values[..., :-1], values[..., -1]) if has_alpha else Raster(values)


def _with_channels(values: np.ndarray, alpha: Any, channels: int | None, relative: bool) -> Pixels:
    """`values` are 0..255. So is `alpha`, unless it is `relative` to its largest value."""
    if alpha is not None:
        values = on_ground(values, alpha / (alpha.max() or 1) * 255 if relative else alpha)
    if (found := values.shape[-1]) not in (1, 3):
        return values
    if values.dtype == np.uint8:
        return _from_pil(to_pil(values), channels)
    if found == 3 and channels == 1:
        return values @ np.array([[0.299], [0.587], [0.114]], np.float32)  # Pillow's luma
    return np.broadcast_to(values, (*values.shape[:2], channels or found))


def _is_uint16(array: np.ndarray) -> bool:
    return array.dtype.kind == "u" and array.itemsize == 2


def _on_byte_scale(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array * np.uint8(255)
    if array.dtype.kind in "iu":
        if array.min() < 0 or array.max() > 255:
            raise ValueError(
                f"its {array.dtype} values run from {array.min()} to {array.max()}; "
                "pass 0..255, or uint16 for 16-bit pixels"
            )
        return array.astype(np.uint8)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise ValueError(f"it holds {array.dtype} values; pass a path, a PIL image or an array of numbers")
    return _finite(array.astype(np.float32, copy=False))


def _finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        raise ValueError("it holds complex numbers; save their magnitudes")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values; replace them first")
    return values
