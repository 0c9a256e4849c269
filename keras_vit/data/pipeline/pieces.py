"""Decoding and augmenting a part of a batch: the task of each thread or worker process."""

from __future__ import annotations

import functools
import math
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from keras_vit.data.augment.augmentation import Augmentation, augment_image, side_needed
from keras_vit.data.augment.mixing import draw_mix, mix_images, mix_targets
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, Pixels, decode, to_array
from keras_vit.data.images.preprocess import fit, rescale_in_place
from keras_vit.data.pipeline.shuffle import EpochOrder
from keras_vit.data.reading import REQUESTS
from keras_vit.models.graph.input_spec import InputSpec

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
# The answers that a bucket owes, by the position of each image.
Requests = Mapping[int, Future[Any]]

UNCHANGED = Augmentation(crop=False, flip=False)
# Validation makes new batches of the same data set in every epoch.
_REPORTED: weakref.WeakKeyDictionary[Dataset, set[int]] = weakref.WeakKeyDictionary()


class Piece(NamedTuple):
    """Some rows of a step's batch, with the images that they read and the messages of those that failed."""

    batch: Batch
    step: int
    indices: np.ndarray
    errors: dict[int, str]


@dataclass(frozen=True, eq=False)
class Rows:
    """Makes any rows of any step's batch. Without an `order` each image comes once, and zeros follow."""

    dataset: Dataset
    spec: InputSpec
    batch_size: int
    dtype: type
    on_error: str
    augmentation: Augmentation = UNCHANGED
    seed: int = 0
    order: EpochOrder | None = None
    weights: np.ndarray | None = None

    def indices(self, step: int, rows: range) -> np.ndarray:
        """The images that these rows of a step's batch need."""
        if self.order:
            return self.order.at(step, self._with_partner(rows), self.batch_size, self.augmentation.repeats)
        first = step * self.batch_size
        return np.arange(first + rows.start, min(first + rows.stop, len(self.dataset)))

    def __call__(self, step: int, rows: range, requests: Requests) -> Piece:
        spec, augmentation, indices = self.spec, self.augmentation, self.indices(step, rows)
        images: np.ndarray = np.zeros((len(rows), *spec.size, spec.channels), self.dtype)
        index_of = dict(zip(self._with_partner(rows).tolist(), indices.tolist(), strict=False))
        pixels, errors = {}, {}
        for row, index in index_of.items():
            try:
                image = self._decoded(index, requests)
            except ImageError as error:
                if self.on_error == "raise":
                    raise
                errors[index], pixels[row] = str(error), np.zeros_like(images[0])
                continue
            if self.order:
                pixels[row] = augment_image(image, spec, augmentation, Random(f"{self.seed} {step} {row}"))
            else:
                pixels[row] = to_array(fit(image, spec))
        targets = self.dataset.targets(indices)
        weights = np.ones(len(indices), np.float32) if self.weights is None else self.weights[indices]
        if errors:
            weights[np.isin(indices, list(errors))] = 0

        mix = draw_mix(augmentation, spec.size, Random(f"{self.seed} {step} mix"))
        for row, out in zip(rows[: len(indices)], images, strict=False):
            if mix:
                mix_images(mix, pixels[row], pixels[(row - 1) % self.batch_size], out)
            else:
                out[...] = pixels[row]
        if mix:
            targets, weights = mix_targets(mix, targets, weights)
        if padding := len(rows) - len(weights):
            targets, weights = np.pad(targets, ((0, padding), (0, 0))), np.pad(weights, (0, padding))
        return Piece((rescale_in_place(images, spec), targets, weights), step, indices, errors)

    def _with_partner(self, rows: range) -> np.ndarray:
        # The first row is mixed with the row before it, which may belong to another shard.
        mixes = bool(self.augmentation.mixup or self.augmentation.cutmix)
        return np.arange(rows.start - mixes, rows.stop) % self.batch_size

    def _decoded(self, index: int, requests: Requests) -> Pixels:
        spec, name = self.spec, self.dataset.source(index)
        try:
            raw = requests[index].result() if requests else self.dataset.raw(index)
        except OSError as error:
            raise ImageError(f"{name} is unreadable. {error}") from error
        side = side_needed(spec, self.augmentation)
        return decode(raw, spec.channels, min_side=side, name=name, pixel_max=spec.preprocessing.pixel_max)


class Pieces:
    """The pieces of all steps by number. One process makes every `stride`th, on `threads` threads."""

    def __init__(self, make: Rows, steps: range, pieces: list[range], stride: int, threads: int) -> None:
        self._arguments = make, steps, pieces, stride, threads
        self._make, self._steps, self._pieces, self._stride = make, steps, pieces, stride
        # A bucket is asked for the next pieces' images before this one is decoded.
        self._ahead = math.ceil(2 * REQUESTS / stride / len(pieces[0]))
        self._requests = functools.lru_cache(self._ahead + 2 * threads + 2)(self._request)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, self._arguments

    def __call__(self, number: int) -> Piece:
        requests: Requests = {}
        if self._make.dataset._is_remote:
            coming = range(number, len(self._steps) * len(self._pieces), self._stride)[: self._ahead + 1]
            with self._lock:
                requests, *_ = map(self._requests, coming)
        return self._make(*self._place(number), requests)

    def _request(self, number: int) -> Requests:
        indices = dict.fromkeys(self._make.indices(*self._place(number)).tolist())
        return {index: _request_threads().submit(self._make.dataset.raw, index) for index in indices}

    def _place(self, number: int) -> tuple[int, range]:
        step, part = divmod(number, len(self._pieces))
        return self._steps[step], self._pieces[part]


class SkippedImages:
    """Warns once of each unreadable image, and stops when they are most of the last `window` images."""

    def __init__(self, dataset: Dataset, window: int) -> None:
        self._dataset, self._window = dataset, window
        self._recent: OrderedDict[int, None] = OrderedDict()
        self._bad: set[int] = set()

    def batch_of(self, piece: Piece) -> Batch:
        errors = piece.errors
        for index in piece.indices.tolist():
            self._recent[index] = None
            self._recent.move_to_end(index)
            (self._bad.add if index in errors else self._bad.discard)(index)
            if len(self._recent) > self._window:
                self._bad.discard(self._recent.popitem(last=False)[0])
        if errors and 2 * len(self._bad) > self._window:
            raise ImageError(
                f"{len(self._bad):,} of the last {len(self._recent):,} images cannot be read, which is too "
                f"many to skip; check that their disk or bucket is still there. {next(iter(errors.values()))}"
            )
        reported = _REPORTED.setdefault(self._dataset, set())
        for index in sorted(errors.keys() - reported):
            reported.add(index)
            warnings.warn(f"{errors[index]} It is skipped.", stacklevel=2)
        return piece.batch


@functools.cache
def _request_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, thread_name_prefix="keras_vit-request")
