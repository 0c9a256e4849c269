"""Reading many images on threads, and what happens to those that cannot be read."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import os
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.any_images import iter_images
from keras_vit.data.dataset import Dataset
from keras_vit.data.identity import digest
from keras_vit.data.images.decode import ImageError, Pixels, decode, is_encoded, snapshot
from keras_vit.data.labels import preview
from keras_vit.data.readers.tfds_records import RecordStore
from keras_vit.data.stores import FileStore, MemoryStore, Store
from keras_vit.models.graph.input_spec import InputSpec

# An image's path, or else its position.
Source = str | int
# The answers that a bucket owes, by the position of each image.
Requests = Mapping[int, Future[Any]]

# Requests to a bucket that one process has open at once: 4,800 a second at 40 ms each.
REQUESTS = 192

# Validation makes new batches of the same data set in every epoch.
_REPORTED: weakref.WeakKeyDictionary[Dataset, set[int]] = weakref.WeakKeyDictionary()


def map_images(
    work: Callable[[int, Any], Any], images: Any, channels: int = 3, ahead: int | None = None
) -> Generator[tuple[Source, Any]]:
    """The one loop over images: each one's source, and `work(position, image)` or else its `ImageError`.

    Args:
        images: Whatever `iter_images` takes. The results keep their order.
        ahead: How many results the threads make while the caller is busy. By default the results are small
            and the caller only waits, so every core is used.
    """
    # Small images are handed over in blocks, or the threads would mostly wait for each other.
    threads, block = (min(usable_cores(), 8), 1) if ahead else (min(usable_cores() + 4, 32), 32)
    ahead, items = ahead or 2 * threads, iter_images(images, channels)
    if isinstance(images, Dataset):
        items = ((images.source(index), None) for index in range(len(images)))
        if is_remote(images):
            threads, block, ahead = REQUESTS // 4, 1, max(ahead, REQUESTS // 4)

    def one(position: int, source: Source, raw: Any) -> tuple[Source, Any]:
        try:
            return source, work(position, images.raw(position) if raw is None else raw)
        except (ImageError, OSError) as error:
            named = isinstance(source, str) and escaped(source) in str(error)
            prefix = "" if named else f"Image {escaped(str(source).removeprefix('image '))}: "
            return source, ImageError(f"{prefix}{error}")

    pool, numbered = ThreadPoolExecutor(threads), ((i, *item) for i, item in enumerate(items))
    waiting: deque[Future[list[tuple[Source, Any]]]] = deque()
    try:
        while chunk := list(itertools.islice(numbered, block)):
            waiting.append(pool.submit(list, itertools.starmap(one, chunk)))
            if len(waiting) > ahead:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def content_digests(dataset: Dataset) -> list[bytes]:
    """The `digest` of each image. One that cannot be opened, or is too large, gets one that no image has."""

    def one(_: int, raw: Any) -> bytes:
        with snapshot(raw) as copy:
            return _digest(copy)

    return [os.urandom(32) if isinstance(x, ImageError) else x for _, x in map_images(one, dataset)]


@contextlib.contextmanager
def unchanged(raw: Any, expected: bytes) -> Iterator[Any]:
    """A `snapshot` with that digest, so that what is decoded is what was hashed."""
    with snapshot(raw) as copy:
        if _digest(copy) != expected:
            raise ValueError("it changed while the images were being read; run the same command again")
        yield copy


def _digest(copy: Any) -> bytes:
    return hashlib.file_digest(copy, "sha256").digest() if hasattr(copy, "read") else digest(copy)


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
) -> Iterator[Pixels | ImageError]:
    """Each image of a batch, or the error that names it, in the calling worker."""
    pixel_max = spec.preprocessing.pixel_max
    for index in indices:
        name = dataset.source(index)
        try:
            raw = requests[index].result() if requests else dataset.raw(index)
            yield decode(raw, spec.channels, min_side=min_side, name=name, pixel_max=pixel_max)
        except ImageError as error:
            yield error
        except OSError as error:
            yield ImageError(f"{name} is unreadable. {error}")


def unreadable(dataset: Dataset, spec: InputSpec, warn: bool = True) -> dict[int, ImageError]:
    """The error of each image that cannot be decoded, by position."""

    def check(index: int, raw: Any) -> None:
        name, white = dataset.source(index), spec.preprocessing.pixel_max
        decode(raw, spec.channels, min_side=1, name=name, pixel_max=white, warn=warn)

    return {index: error for index, (_, error) in enumerate(map_images(check, dataset)) if error}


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
            f"or remove them, or open the data with {option('on_error', 'skip')}."
        )


def warn_of_skipped(dataset: Dataset, found: np.ndarray) -> None:
    """`found` is a mask of the images that were read."""
    if names := [dataset.source(int(index)) for index in np.flatnonzero(~found)]:
        message = f"Skipped {len(names):,} of {len(dataset):,} images as unreadable: {preview(names)}."
        warnings.warn(message, stacklevel=3)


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
            warnings.warn(f"{errors[index]} It is skipped.", stacklevel=2)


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


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees every core of its host, whatever share of their time it has.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _store_of(dataset: Dataset) -> Store | None:
    # A subclass may take its images from anywhere.
    return dataset.store if type(dataset) is Dataset else None


@functools.cache
def _request_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, thread_name_prefix="keras_vit-request")
