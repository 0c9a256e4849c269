"""Reading a data set's images for the batches, and what happens to those that cannot be read."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, Pixels, decode, is_encoded
from keras_vit.data.labels import preview
from keras_vit.data.readers.tfds_records import RecordStore
from keras_vit.data.stores import FileStore, MemoryStore, Store
from keras_vit.models.graph.input_spec import InputSpec

# The answers that a bucket owes, by the position of each image.
Requests = Mapping[int, Future[Any]]

# Requests to a bucket that one process has open at once: 4,800 a second at 40 ms each.
REQUESTS = 192

# Validation makes new batches of the same data set in every epoch.
_REPORTED: weakref.WeakKeyDictionary[Dataset, set[int]] = weakref.WeakKeyDictionary()


def request(dataset: Dataset, indices: Iterable[int]) -> Requests:
    """Ask a bucket for all of these images at once. Local ones are read when they are needed."""
    if not is_remote(dataset):
        return {}
    return {index: _request_threads().submit(dataset.raw, index) for index in dict.fromkeys(indices)}


def read_images(
    dataset: Dataset,
    indices: Iterable[int],
    requests: Requests,
    spec: InputSpec,
    min_side: int | None = None,
    warn: bool = True,
) -> Iterator[Pixels | ImageError]:
    """Each image, or the error that names it."""
    pixel_max = spec.preprocessing.pixel_max
    for index in indices:
        name = dataset.source(index)
        try:
            raw = requests[index].result() if requests else dataset.raw(index)
            yield decode(raw, spec.channels, min_side=min_side, name=name, pixel_max=pixel_max, warn=warn)
        except ImageError as error:
            yield error
        except OSError as error:
            yield ImageError(f"{name} is unreadable. {error}")


def unreadable(dataset: Dataset, spec: InputSpec, warn: bool = True) -> dict[int, ImageError]:
    """The error of each image that cannot be decoded, by position."""

    def errors_from(start: int) -> dict[int, ImageError]:
        block = range(start, min(start + 32, len(dataset)))
        images = read_images(dataset, block, request(dataset, block), spec, min_side=1, warn=warn)
        found = zip(block, images, strict=True)
        return {index: error for index, error in found if isinstance(error, ImageError)}

    with ThreadPoolExecutor() as pool:
        blocks = pool.map(errors_from, range(0, len(dataset), 32))
        return {index: error for block in blocks for index, error in block.items()}


def check_readable(dataset: Dataset, model_or_spec: Any) -> None:
    """Decode every image, in parallel and as small as its format allows, before a long job.

    Args:
        dataset: The images to check.
        model_or_spec: The model that will take the images, or its `InputSpec`.

    Raises:
        ImageError: If any fail. It counts and names them.

    Example:

    ```python
    kv.data.check_readable(kv.data.from_folder("parts/"), kv.data.InputSpec((224, 224)))
    ```
    """
    if errors := unreadable(dataset, InputSpec.of(model_or_spec)):
        first, names = next(iter(errors.values())), preview([dataset.source(index) for index in errors])
        raise ImageError(
            f"{first} In all, {len(errors):,} of {len(dataset):,} images cannot be read: {names}. Replace "
            'or remove them, or open the data with on_error="skip".'
        )


class SkippedImages:
    """Warns once of each unreadable image, and stops when they are most of the last `window` images."""

    def __init__(self, dataset: Dataset, window: int) -> None:
        self._dataset, self._window = dataset, window
        self._recent: OrderedDict[int, None] = OrderedDict()
        self._bad: set[int] = set()

    def note(self, indices: Sequence[int], errors: Mapping[int, str]) -> None:
        """Take in one batch: the images that it read, and the messages of those that failed."""
        for index in indices:
            self._recent[index] = None
            self._recent.move_to_end(index)
            (self._bad.add if index in errors else self._bad.discard)(index)
            if len(self._recent) > self._window:
                self._bad.discard(self._recent.popitem(last=False)[0])
        if not errors:
            return
        if 2 * len(self._bad) > self._window:
            raise ImageError(
                f"{len(self._bad):,} of the last {len(self._recent):,} images cannot be read, which is too "
                f"many to skip; check that their disk or bucket is still there. {next(iter(errors.values()))}"
            )
        reported = _REPORTED.setdefault(self._dataset, set())
        for index in sorted(errors.keys() - reported):
            reported.add(index)
            warnings.warn(f"{errors[index]} It is skipped, with a weight of 0.", stacklevel=2)


def is_remote(dataset: Dataset) -> bool:
    store = _store_of(dataset)
    return isinstance(store, RecordStore) and store.remote


def has_8_bit_pixels(dataset: Dataset) -> bool:
    """Whether every image is sure to decode to uint8. Only arrays of other types do not."""
    store = _store_of(dataset)
    if isinstance(store, MemoryStore):
        return all(
            x.dtype == np.uint8 if isinstance(x, np.ndarray) else is_encoded(x) or isinstance(x, Image.Image)
            for x in map(dataset.raw, range(len(dataset)))
        )
    return isinstance(store, FileStore | RecordStore)


def bytes_in_memory(dataset: Dataset) -> int:
    """About what a copy of the data set's arrays or encoded images would take."""
    store = _store_of(dataset)
    if store is not None and not isinstance(store, MemoryStore):
        return 0
    first = dataset.raw(0)
    size = len(first) if isinstance(first, bytes | bytearray) else getattr(first, "nbytes", 0)
    return size * len(store or dataset)


def _store_of(dataset: Dataset) -> Store | None:
    # A subclass may take its images from anywhere.
    return dataset.store if type(dataset) is Dataset else None


@functools.cache
def _request_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, thread_name_prefix="keras_vit-request")
