"""Reading many images on threads, and what happens to those that cannot be read."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.identity import digest
from keras_vit.data.images.decode import ImageError, decode, snapshot
from keras_vit.data.images.depth import White
from keras_vit.data.labels import preview
from keras_vit.models.graph.input_spec import InputSpec

# An image's path, or else its position.
Source = str | int

# Requests to a bucket that one process has open at once: 4,800 a second at 40 ms each.
REQUESTS = 192


@runtime_checkable
class Indexed(Protocol):
    """What is needed here of a `Dataset`, which builds on this module."""

    @property
    def _is_remote(self) -> bool: ...

    def __len__(self) -> int: ...

    def source(self, index: int) -> str: ...

    def raw(self, index: int) -> Any: ...


def map_images(
    work: Callable[[int, Any], Any], images: Indexed | Iterable[tuple[Source, Any]], ahead: int | None = None
) -> Generator[tuple[Source, Any]]:
    """The one loop over images: each one's source, and `work(position, image)` or else its `ImageError`.

    Args:
        images: A data set, or what `iter_images` yields. The results keep their order.
        ahead: How many results the threads make while the caller is busy. By default the results are small
            and the caller only waits, so every core is used.
    """
    # Small images are handed over in blocks, or the threads would mostly wait for each other.
    threads, block = (min(usable_cores(), 8), 1) if ahead else (min(usable_cores() + 4, 32), 32)
    ahead, fetch = ahead or 2 * threads, None
    if isinstance(images, Indexed):
        if images._is_remote:
            threads, block, ahead = REQUESTS // 4, 1, max(ahead, REQUESTS // 4)
        fetch, images = images.raw, zip(map(images.source, range(len(images))), itertools.repeat(None))

    def one(position: int, source: Source, raw: Any) -> tuple[Source, Any]:
        try:
            return source, work(position, fetch(position) if fetch else raw)
        except (ImageError, OSError) as error:
            named = isinstance(source, str) and escaped(source) in str(error)
            prefix = "" if named else f"Image {escaped(str(source).removeprefix('image '))}: "
            return source, ImageError(f"{prefix}{error}")

    pool, numbered = ThreadPoolExecutor(threads), ((i, *item) for i, item in enumerate(images))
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


def content_digests(dataset: Indexed) -> list[bytes]:
    """The `digest` of each image. One that cannot be opened, or is too large, gets one that no image has."""

    def one(_: int, raw: Any) -> bytes:
        with snapshot(raw) as copy:
            return digest(copy)

    return [os.urandom(32) if isinstance(x, ImageError) else x for _, x in map_images(one, dataset)]


@contextlib.contextmanager
def unchanged(raw: Any, expected: bytes) -> Iterator[Any]:
    """A `snapshot` with that digest, so that what is decoded is what was hashed."""
    with snapshot(raw) as copy:
        yield copy
        if digest(copy) != expected:
            raise ValueError("it changed while the images were being read; run the same command again")


def unreadable(
    dataset: Indexed, spec: InputSpec | None = None, channels: int | None = None
) -> dict[int, ImageError]:
    """The error of each image that cannot be decoded, by position: for a model's `spec`, or for any model."""
    white: White = spec.preprocessing.pixel_max if spec else "own"
    channels = spec.channels if spec else channels

    def check(index: int, raw: Any) -> None:
        decode(raw, channels, min_side=1, name=dataset.source(index), pixel_max=white)

    return {index: error for index, (_, error) in enumerate(map_images(check, dataset)) if error}


def check_readable(dataset: Indexed, model_or_spec: Any) -> None:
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


def warn_of_skipped(dataset: Indexed, found: np.ndarray) -> None:
    """`found` is a mask of the images that were read."""
    if names := [dataset.source(int(index)) for index in np.flatnonzero(~found)]:
        message = f"Skipped {len(names):,} of {len(dataset):,} images as unreadable: {preview(names)}."
        warnings.warn(message, stacklevel=3)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees every core of its host, whatever share of their time it has.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
