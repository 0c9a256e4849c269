"""Reading TIFF files: which of their pages and bands make one image."""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from keras_vit.data.images.raster import Raster, check_size, upright

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# The axes that tifffile gives to pages of which the file says nothing.
_UNDECLARED = "IQ"
_MOST_BANDS_IN_A_ROW = 32


def check_tiff(file: IO[bytes]) -> None:
    with _open(file) as tiff:
        _first_page(tiff)


def read_tiff(file: IO[bytes], channels: int | None) -> Raster | str:
    """The image for a model of `channels` or, if Pillow is to convert its colours, the name of its kind."""
    with _open(file) as tiff:
        page = _first_page(tiff)
        if _is_for_pillow(page):
            kind = (getattr(each, "name", each) for each in (page.photometric, page.compression))
            return "{}-bit {} TIFF with the compression {}".format(page.bitspersample, *kind)
        values = _bands(tiff, channels)
        orientation = page.tags.valueof("Orientation")
        if values.itemsize > 1 and "GDAL_NODATA" in page.tags:
            values[np.isnan(values) if np.isnan(page.nodata) else values == page.nodata] = 0
    if values.dtype.kind in "ub" and page.bitspersample not in (8, 16, 32, 64):  # These state their white.
        values = np.rint(values * np.float32(255 / (2**page.bitspersample - 1))).astype(np.uint8)
    raster = Raster(upright(values, orientation), inverted=page.photometric == PHOTOMETRIC.MINISWHITE)
    return raster if channels not in (None, 1, 3) else _as_picture(raster, page, channels)


def _open(file: IO[bytes]) -> tifffile.TiffFile:
    # OME metadata can name other files, which are no part of this image.
    return tifffile.TiffFile(file, name="image.tif", offset=0, _multifile=False)


def _first_page(tiff: tifffile.TiffFile) -> tifffile.TiffPage:
    if not tiff.pages:
        raise EOFError("it has no page")
    page = tiff.pages.first
    check_size(page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
    if page.is_tiled:
        check_size(page.tilewidth, page.tilelength, page.samplesperpixel * page.tiledepth)
    return page


def _is_for_pillow(page: Any) -> bool:
    if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.compression == COMPRESSION.OJPEG:
        return True
    if page.photometric == PHOTOMETRIC.PALETTE:  # Of deep values, it is only a way to display them.
        return page.bitspersample <= 8
    if page.photometric == PHOTOMETRIC.YCBCR:  # The JPEG decoder gives RGB.
        return page.compression != COMPRESSION.JPEG
    return (
        page.photometric not in (*_GREY, PHOTOMETRIC.RGB) or page.bitspersample == page.samplesperpixel == 1
    )


def _bands(tiff: Any, channels: int | None) -> np.ndarray:
    """(height, width, bands) of the first frame and slice."""
    series = tiff.series[0]
    page, shape, axes = series.keyframe, series.shape, series.axes
    # Told nothing, tifffile writes an array with its bands last as one page for each row.
    is_bare = axes == "QYX" and channels != shape[0]
    is_short = shape[-1] == channels or shape[-1] < min(*shape[:2], _MOST_BANDS_IN_A_ROW)
    if axes == "YXC" or (is_bare and is_short):
        check_size(shape[1], shape[0], shape[2])
        return series.asarray()
    pages, places, is_undeclared = series, range(1), axes[0] in _UNDECLARED or len(axes) == 2
    if page.samplesperpixel == 1 and "C" in axes:
        step = math.prod(shape[axes.index("C") + 1 :]) // page.size
        places = range(0, shape[axes.index("C")] * step, step)
    elif page.samplesperpixel == 1 and (channels != 3 or is_undeclared):
        pages = series if len(axes) > 2 else [each for each in tiff.pages if each.shape == page.shape]
        if is_undeclared and channels and len(pages) not in (1, channels):
            raise ValueError(
                f"it has {len(pages)} pages and the model takes {channels} channel(s); save the page that "
                f"you mean, or build the model with input_shape=(height, width, {len(pages)})"
            )
        places = range(len(pages) if len(pages) == channels else 1)
    check_size(page.imagewidth, page.imagelength, len(places) * page.samplesperpixel * page.imagedepth)
    if len(places) > 1 and series.is_truncated:
        raise ValueError("it is a stack with one header for all its pages; save it as OME-TIFF")
    return np.concatenate([_samples(pages[place]) for place in places], axis=-1)


def _samples(page: Any) -> np.ndarray:
    if page is None:
        raise ValueError("some of its channels are in other files; save them as one")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise EOFError("it ends before its pixels do")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
    return np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)


def _as_picture(raster: Raster, page: Any, channels: int | None) -> Raster:
    """Its colours, and its alpha if that is transparency."""
    values, extra = raster.values, (*page.extrasamples, None)[0]
    count = 3 if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) else values.shape[-1]
    if page.photometric in _GREY and count in (2, 4) and page.extrasamples:
        extra = page.extrasamples[-1]
        count -= extra in _ALPHA
    if channels and count not in (1, 3):
        raise ValueError(
            f"it has {values.shape[-1]} bands and the model takes {channels} channel(s); build it with "
            f"input_shape=(height, width, {values.shape[-1]}), or save the three bands that matter"
        )
    colours, rest = values[..., :count], values[..., count:]
    if not rest.size or extra not in _ALPHA or not _is_transparency(alpha := rest[..., 0], colours):
        return raster._replace(values=colours)
    if extra == EXTRASAMPLE.ASSOCALPHA:
        opacity = np.where(alpha > 0, alpha / (alpha.max() or 1), 1)[..., None]
        colours = (colours / opacity).clip(max=max(alpha.max(), colours.max())).astype(colours.dtype)
    return raster._replace(values=colours, alpha=alpha)


def _is_transparency(alpha: np.ndarray, colours: np.ndarray) -> bool:
    """GDAL tags any fourth band as alpha. A real one is mostly opaque where it shows, or is the picture."""
    is_mask = 2 * np.count_nonzero(alpha == alpha.max()) >= np.count_nonzero(alpha)
    return bool(is_mask or (colours == colours[0, 0]).all())
