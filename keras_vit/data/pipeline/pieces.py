"""Decoding and augmenting a part of a training batch: the task of each thread or worker process."""

from __future__ import annotations

import functools
import math
import threading
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from keras_vit.data import reading
from keras_vit.data.augment.augmentation import (
    Augmentation,
    augment_image,
    side_needed,
)
from keras_vit.data.augment.mixing import draw_mix, mix_images, mix_targets
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, to_array
from keras_vit.data.images.preprocess import fit, rescale_in_place
from keras_vit.data.pipeline.shuffle import EpochOrder
from keras_vit.models.graph.input_spec import InputSpec

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Piece(NamedTuple):
    """Some rows of a step's batch, with the images that they read and the messages of those that failed."""

    batch: Batch
    step: int
    indices: np.ndarray
    errors: dict[int, str]


@dataclass(frozen=True, eq=False)
class Rows:
    dataset: Dataset
    spec: InputSpec
    batch_size: int
    dtype: type
    on_error: str

    def indices(self, step: int, rows: range) -> np.ndarray:
        """The images that these rows of a step's batch need."""
        raise NotImplementedError

    def __call__(self, step: int, rows: range, requests: reading.Requests) -> Piece:
        raise NotImplementedError

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, *self.spec.size, self.spec.channels), self.dtype)

    def skip(self, error: ImageError) -> str:
        if self.on_error == "raise":
            raise error
        return str(error)


@dataclass(frozen=True, eq=False)
class TrainingRows(Rows):
    augmentation: Augmentation
    seed: int
    order: EpochOrder
    weights: np.ndarray | None

    def indices(self, step: int, rows: range) -> np.ndarray:
        return self.order.at(step, self._with_partner(rows), self.batch_size, self.augmentation.repeats)

    def _with_partner(self, rows: range) -> np.ndarray:
        # The first row is mixed with the row before it, which may belong to another shard.
        mixes = bool(self.augmentation.mixup or self.augmentation.cutmix)
        return np.arange(rows.start - mixes, rows.stop) % self.batch_size

    def __call__(self, step: int, rows: range, requests: reading.Requests) -> Piece:
        spec, augmentation, indices = self.spec, self.augmentation, self.indices(step, rows)
        mix = draw_mix(augmentation, spec.size, Random(f"{self.seed} {step} mix"))
        index_of = dict(zip(self._with_partner(rows).tolist(), indices.tolist(), strict=True))
        min_side = side_needed(spec, augmentation)
        read = reading.read_images(self.dataset, index_of.values(), requests, spec, min_side)
        pixels, errors = {}, {}
        for (row, index), image in zip(index_of.items(), read, strict=True):
            if isinstance(image, ImageError):
                errors[index], pixels[row] = self.skip(image), self.blank(1)[0]
            else:
                pixels[row] = augment_image(image, spec, augmentation, Random(f"{self.seed} {step} {row}"))
        targets = self.dataset.targets(indices)
        weights = np.ones(len(indices), np.float32) if self.weights is None else self.weights[indices]
        if errors:
            weights[np.isin(indices, list(errors))] = 0

        images = self.blank(len(rows))
        for row, out in zip(rows, images, strict=True):
            if mix:
                mix_images(mix, pixels[row], pixels[(row - 1) % self.batch_size], out)
            else:
                out[...] = pixels[row]
        if mix:
            targets, weights = mix_targets(mix, targets, weights)
        return Piece((rescale_in_place(images, spec), targets, weights), step, indices, errors)


class EvaluationRows(Rows):
    def indices(self, step: int, rows: range) -> np.ndarray:
        first = step * self.batch_size
        return np.arange(first + rows.start, min(first + rows.stop, len(self.dataset)))

    def __call__(self, step: int, rows: range, requests: reading.Requests) -> Piece:
        indices = self.indices(step, rows)
        images, weights, errors = self.blank(len(rows)), np.zeros(len(rows), np.float32), {}
        for row, image in enumerate(reading.read_images(self.dataset, indices.tolist(), requests, self.spec)):
            if isinstance(image, ImageError):
                errors[int(indices[row])] = self.skip(image)
            else:
                images[row], weights[row] = to_array(fit(image, self.spec)), 1
        targets = np.zeros((len(rows), len(self.dataset.class_names)), np.float32)
        targets[: len(indices)] = self.dataset.targets(indices)
        batch = rescale_in_place(images, self.spec), targets, weights
        return Piece(batch, step, indices, errors)


class Pieces:
    """The pieces of all steps by number. One process makes every `stride`th, on `threads` threads."""

    def __init__(self, make: Rows, steps: range, pieces: list[range], stride: int, threads: int) -> None:
        self._arguments = make, steps, pieces, stride, threads
        self._make, self._steps, self._pieces, self._stride = make, steps, pieces, stride
        # A bucket is asked for the next pieces' images before this one is decoded.
        self._ahead = math.ceil(2 * reading.REQUESTS / stride / len(pieces[0]))
        self._requests = functools.lru_cache(self._ahead + 2 * threads + 2)(self._request)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, self._arguments

    def __call__(self, number: int) -> Piece:
        requests: reading.Requests = {}
        if reading.is_remote(self._make.dataset):
            coming = range(number, len(self._steps) * len(self._pieces), self._stride)[: self._ahead + 1]
            with self._lock:
                requests, *_ = map(self._requests, coming)
        return self._make(*self._place(number), requests)

    def _request(self, number: int) -> reading.Requests:
        return reading.request(self._make.dataset, self._make.indices(*self._place(number)).tolist())

    def _place(self, number: int) -> tuple[int, range]:
        step, part = divmod(number, len(self._pieces))
        return self._steps[step], self._pieces[part]
