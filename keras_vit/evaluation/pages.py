"""What the pages of all reports share: their pictures, and the filling of a template."""

from __future__ import annotations

import base64
import functools
import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from keras_vit._utils.text import as_number, escaped, percent
from keras_vit.data import Dataset, ImageError, InputSpec
from keras_vit.data.images.decode import decode, to_pil, to_uint8
from keras_vit.data.images.preprocess import seen_part

_SMALLEST, _LARGEST, _MOST_BYTES = 224, 1280, 150_000
_LONGEST_TEXT, _LONGEST_PATH = 600, 4096


class Pictures:
    """A data set's images for a page. A frame marks what the model saw, and `cropped` says if any has one."""

    def __init__(self, data: Dataset | None, model: Any) -> None:
        self.data, self.spec, self.cropped = data, None if model is None else InputSpec.of(model), False
        self.jpeg = functools.cache(self._jpeg)

    def photo(self, index: int) -> Image.Image | None:
        if self.data is None:
            return None
        channels = None if self.spec is None else 3 if self.spec.channels == 1 else self.spec.channels
        white = None if self.spec is None else self.spec.preprocessing.pixel_max
        try:
            pixels = decode(self.data.raw(index), channels, min_side=_LARGEST, pixel_max=white or "own")
        except ImageError:  # The figures stand, also if a file has gone since it was scored.
            return None
        if isinstance(pixels, np.ndarray):  # Of other numbers of bands, the first are shown.
            pixels = to_uint8(pixels[..., : 3 if pixels.shape[-1] > 2 else 1])
        picture = to_pil(pixels).convert("RGB")
        return scaled(picture, min(max(*picture.size, _SMALLEST), _LARGEST))

    def _jpeg(self, index: int) -> str | None:
        if (picture := self.photo(index)) and self.spec:
            top, left, height, width = seen_part((picture.height, picture.width), self.spec)
            if height * width < 0.98 * picture.height * picture.width:
                self.cropped, box = True, (left, top, left + width - 1, top + height - 1)
                ImageDraw.Draw(picture).rectangle(box, outline="cyan", width=max(picture.size) // 200)
        return as_jpeg(picture) if picture else None


def scaled(picture: Image.Image, long_side: float) -> Image.Image:
    return picture.resize([max(round(side * long_side / max(picture.size)), 1) for side in picture.size])


def as_jpeg(picture: Image.Image) -> str:
    """In base 64, and made smaller until it keeps to the limit in bytes."""
    picture.save(file := io.BytesIO(), "JPEG", quality=80 if max(picture.size) > 640 else 92, comment=b"")
    if file.tell() > _MOST_BYTES:
        return as_jpeg(scaled(picture, 0.85 * max(picture.size)))
    return base64.b64encode(file.getvalue()).decode()


def fill(template: str, values: Mapping[str, Any], **more: Any) -> str:
    """The page of a template in this folder, which extends `page.html.jinja`."""
    return re.sub(r"\s*\n\s*", "\n", _environment().get_template(template).render(values, **more)).lstrip()


def _shown(value: Any, longest: int = _LONGEST_TEXT) -> Any:
    """Applied to all that a template prints, before HTML's own escaping."""
    if hasattr(value, "__html__"):
        return value
    text, half = escaped(value), longest // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[-half:]}"


@functools.cache
def _environment() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("keras_vit.evaluation", "")
    found = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_shown, undefined=jinja2.StrictUndefined
    )
    found.filters["percent"] = lambda share, digits=0: percent(share, digits)
    found.filters["css"] = "{:.1%}".format
    found.filters["amount"] = as_number
    found.filters["number"] = "{:,}".format
    found.filters["whole"] = lambda path: found.filters["escape"](_shown(path, _LONGEST_PATH))
    return found
