"""The one loop from images to a model's outputs."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit.data import Dataset, ImageError, InputSpec, iter_images
from keras_vit.data.any_images import count_images
from keras_vit.data.images.preprocess import prepare_one_of_many
from keras_vit.data.reading import Source, map_images, unchanged
from keras_vit.devices import cluster
from keras_vit.inference.forward import forward
from keras_vit.layers import PatchEmbedding

# Eight images of 224 pixels. Larger arrays leave a CPU's cache, and each is paged in anew from the system.
_CPU_PATCHES = 1600


@dataclass(frozen=True)
class Output:
    """A model's output for one image, from `iter_predict` or `iter_embed`.

    Attributes:
        source: The image's path, or its position if it has none.
        values: A float32 array without a batch axis, or `None` for a skipped image.
        error: Why the image was skipped, or `None`.

    Example:

    ```python
    for output in kv.inference.iter_embed(kv.ViTB16(), "photos/", on_error="skip"):
        print(output.source, output.error or output.values.shape)
    ```
    """

    source: str | int
    values: np.ndarray | None
    error: str | None = None


def iter_prepared(model: keras.Model, images: Any, batch_size: int) -> Iterator[np.ndarray]:
    """`prepare`, a batch at a time; the last may be short."""
    for chunk in _chunks(images, InputSpec.of(model), whole_number("batch_size", batch_size), "raise"):
        yield np.stack([pixels for _, pixels in chunk])


def iter_outputs(
    model: keras.Model,
    spec: InputSpec,
    images: Any,
    batch_size: int,
    *,
    on_error: str = "raise",
    progress: bool | str = False,
    together: bool = False,
    digests: Sequence[bytes] | None = None,
) -> Iterator[Output]:
    """The model's output for each image, in order.

    Args:
        progress: A text titles the bar, which then shows in a terminal only.
        together: Every process of a run makes this call. Each batch is padded to `batch_size`, so that an
            image's output does not depend on how many are left, as it would after a kill.
        digests: What each image held when it was hashed. One that has changed counts as unreadable.
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    batch_size = limit = quickest_batch_size(model, spec, batch_size)
    if (total := count_images(images, spec.channels)) and not together:
        batch_size = even_batch_size(total, batch_size)
        # A shape of its own repays compiling only over several batches.
        limit = batch_size if total > 2 * limit else limit
    skipped, seen = 0, 0
    chunks = _chunks(images, spec, batch_size, on_error, digests)
    with contextlib.closing(chunks), _bar(total, progress) as bar:
        for chunk in chunks:
            # A stream of unknown length may end within its first batch.
            rows = batch_size if seen or together else len(chunk)
            batch = np.zeros((rows, *spec.size, spec.channels), "float32")
            for row, (_, pixels) in zip(batch, chunk, strict=False):
                row[...] = 0 if isinstance(pixels, ImageError) else pixels
            values = forward(model, batch, limit, together=together)
            if not hasattr(values, "ndim"):
                raise ValueError(
                    f"The model {model.name!r} must have one output; make a model of the one that you need, "
                    "as in keras.Model(model.input, model.outputs[0])."
                )
            if bar is not None:
                bar.update(len(chunk))
            seen += len(chunk)
            for (source, pixels), row in zip(chunk, np.asarray(values, "float32"), strict=False):
                if isinstance(pixels, ImageError):
                    skipped += 1
                    yield Output(source, None, str(pixels))
                elif np.isfinite(row).all():
                    yield Output(source, row)
                else:
                    raise ValueError(
                        f"The model's output for image {source} is not finite; check its weights and dtype."
                    )
    if skipped:
        warnings.warn(f"Skipped {skipped:,} of {seen:,} images that could not be read.", stacklevel=2)


def quickest_batch_size(model: keras.Model, spec: InputSpec, limit: int) -> int:
    """`limit` on an accelerator. On a CPU, DINOv2-S takes up to half as long again in batches of 32."""
    limit = whole_number("batch_size", limit)
    if not isinstance(model, keras.Model) or cluster.current().platform != "cpu":
        return limit
    side = max([16, *(layer.patch_size for layer in model.layers if isinstance(layer, PatchEmbedding))])
    return min(limit, max(_CPU_PATCHES * side**2 // math.prod(spec.size), 1))


def even_batch_size(images: int, limit: int) -> int:
    """Every batch is padded to one shape, which compiles once; equal shares keep the padding small."""
    return math.ceil(images / math.ceil(images / whole_number("batch_size", limit))) if images else limit


def _chunks(
    images: Any, spec: InputSpec, size: int, on_error: str, digests: Sequence[bytes] | None = None
) -> Generator[list[tuple[Source, Any]]]:
    """`size` images at a time, as their pixels or their error, while threads prepare the next."""

    def prepared(position: int, raw: Any) -> np.ndarray:
        with unchanged(raw, digests[position]) if digests else contextlib.nullcontext(raw) as image:
            return prepare_one_of_many(image, spec)

    items = images if isinstance(images, Dataset) else iter_images(images, spec.channels)
    with contextlib.closing(map_images(prepared, items, ahead=size)) as results:
        while chunk := list(itertools.islice(results, size)):
            for _, pixels in chunk:
                if isinstance(pixels, ImageError) and on_error == "raise":
                    raise pixels
            yield chunk


def _bar(total: int | None, progress: bool | str) -> contextlib.AbstractContextManager[Any]:
    if not progress:  # Even a disabled bar takes a lock that all threads share.
        return contextlib.nullcontext()
    title = progress if isinstance(progress, str) else None
    return tqdm(desc=title, total=total, unit="image", leave=False, disable=None if title else False)
