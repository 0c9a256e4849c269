"""Batches for `model.fit` and `model.evaluate`, as grain data sets.

Any rows of any step's batch can be made on their own. That one property gives sharding, parallel
workers and resuming, none of which changes a pixel.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_vit.checks import whole_number
from keras_vit.data.augment.augmentation import Augmentation, augment_image, side_needed, training_spec
from keras_vit.data.augment.keras_layers import apply_layers
from keras_vit.data.augment.mixing import draw_mix, mix_images, mix_targets
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import decode, to_array
from keras_vit.data.images.preprocess import fit, rescale_in_place
from keras_vit.data.shuffle import EpochOrder
from keras_vit.models.graph.input_spec import InputSpec

if TYPE_CHECKING:
    import grain

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]

# A larger batch is made in pieces, so that memory does not grow as workers times batch size.
_PIECE_BYTES = 48 * 2**20
_MAX_DEFAULT_WORKERS = 16


def training_batches(
    dataset: Dataset,
    model_or_spec: Any,
    *,
    batch_size: int,
    augmentation: Augmentation = Augmentation(),  # noqa: B008 (frozen)
    seed: int = 0,
    start_step: int = 0,
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
    class_weights: Any = None,
) -> grain.IterDataset:
    """Endless augmented batches of (images, targets, sample weights), reshuffled every epoch.

    Shapes are (n, height, width, channels), (n, classes) and (n,), all float32. The batch of a step
    depends on `seed` and the step alone.

    Args:
        batch_size: Of all shards together.
        start_step: The first batch to yield; any step is reached at once.
        shard: (this process, processes). The shards' batches, joined in order, are the whole batch.
        workers: Decoding threads; `None` is one per core, up to 16, and 0 decodes in the caller.
        class_weights: `None`, or as in `Dataset.sample_weights`.

    Example:
        model.fit(training_batches(train, model, batch_size=32), steps_per_epoch=len(train) // 32, epochs=5)
    """
    rows = _rows_of_shard(dataset, batch_size, shard)
    spec = training_spec(InputSpec.of(model_or_spec), augmentation)
    seed = whole_number("seed", seed, minimum=0)
    weights = None if class_weights is None else dataset.sample_weights(class_weights)
    make = _TrainingRows(
        dataset, spec, batch_size, augmentation, seed, EpochOrder(len(dataset), seed), weights
    )
    # Layers may mix images, so they get the shard's batch whole.
    pieces = [rows] if augmentation.layers else _pieces(rows, dataset, spec)
    steps = range(whole_number("start_step", start_step, minimum=0), sys.maxsize // batch_size)
    return _batches(make, steps, pieces, _thread_count(workers, dataset, spec))


def evaluation_batches(
    dataset: Dataset,
    model_or_spec: Any,
    *,
    batch_size: int,
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
) -> grain.IterDataset:
    """Every image once and in order, with the model's own resize and crop; otherwise as `training_batches`.

    All batches have one shape: the last is padded with rows of weight 0, which `weighted_metrics` ignore.

    Example:
        model.evaluate(evaluation_batches(val, model, batch_size=32))
    """
    rows = _rows_of_shard(dataset, batch_size, shard)
    spec = InputSpec.of(model_or_spec)
    make, steps = _EvaluationRows(dataset, spec, batch_size), range(math.ceil(len(dataset) / batch_size))
    return _batches(make, steps, _pieces(rows, dataset, spec), _thread_count(workers, dataset, spec))


@dataclass(frozen=True, eq=False)
class _TrainingRows:
    dataset: Dataset
    spec: InputSpec
    batch_size: int
    augmentation: Augmentation
    seed: int
    order: EpochOrder
    weights: np.ndarray | None

    def __call__(self, step: int, rows: range) -> Batch:
        mix = draw_mix(self.augmentation, self.spec.size, Random(f"{self.seed} {step} mix"))
        # The first row's partner is the row before it, which may belong to another shard.
        needed = np.arange(rows.start - bool(mix), rows.stop) % self.batch_size
        indices = self.order.at(step, needed, self.batch_size, self.augmentation.repeats)
        index_of = dict(zip(needed.tolist(), indices.tolist(), strict=True))
        pixels = {row: self._image(step, row, index) for row, index in index_of.items()}
        targets = self.dataset.targets(indices)
        weights = np.ones(len(indices), np.float32) if self.weights is None else self.weights[indices]

        images = np.empty((len(rows), *self.spec.size, self.spec.channels), np.float32)
        for row, out in zip(rows, images, strict=True):
            if mix:
                mix_images(mix, pixels[row], pixels[(row - 1) % self.batch_size], out)
            else:
                out[...] = pixels[row]
        if mix:
            targets, weights = mix_targets(mix, targets, weights)
        if self.augmentation.layers:
            rng = Random(f"{self.seed} {step} {rows.start} layers")
            images, targets = apply_layers(self.augmentation.layers, images, targets, rng)
        return rescale_in_place(images, self.spec), targets, weights

    def _image(self, step: int, row: int, index: int) -> np.ndarray:
        min_side, name = side_needed(self.spec, self.augmentation), self.dataset.source(index)
        pixels = decode(self.dataset.raw(index), self.spec.channels, min_side=min_side, name=name)
        return augment_image(pixels, self.spec, self.augmentation, Random(f"{self.seed} {step} {row}"))


@dataclass(frozen=True, eq=False)
class _EvaluationRows:
    dataset: Dataset
    spec: InputSpec
    batch_size: int

    def __call__(self, step: int, rows: range) -> Batch:
        first = step * self.batch_size
        indices = range(first + rows.start, min(first + rows.stop, len(self.dataset)))
        images = np.zeros((len(rows), *self.spec.size, self.spec.channels), np.float32)
        for index, out in zip(indices, images, strict=False):
            pixels = decode(self.dataset.raw(index), self.spec.channels, name=self.dataset.source(index))
            out[...] = to_array(fit(pixels, self.spec))
        targets = np.zeros((len(rows), len(self.dataset.class_names)), np.float32)
        targets[: len(indices)] = self.dataset.targets(indices)
        weights = (np.arange(len(rows)) < len(indices)).astype(np.float32)
        return rescale_in_place(images, self.spec), targets, weights


def _batches(
    make: Callable[[int, range], Batch], steps: range, pieces: list[range], threads: int
) -> grain.IterDataset:
    import grain  # Not at the top, since it loads JAX and Orbax wherever they are installed.

    # Threads, because Pillow and NumPy release the interpreter lock while they work, and worker
    # processes would run a script without a __main__ guard again.
    def piece(number: int) -> Batch:
        step, part = divmod(number, len(pieces))
        return make(steps[step], pieces[part])

    ahead = threads and max(threads, len(pieces)) + 1
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead)
    made = grain.MapDataset.range(len(steps) * len(pieces)).map(piece).to_iter_dataset(options)
    return made if len(pieces) == 1 else made.batch(len(pieces), batch_fn=_join)


def _join(pieces: Sequence[Batch]) -> Batch:
    images, targets, weights = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
    return images, targets, weights


def _rows_of_shard(dataset: Dataset, batch_size: int, shard: tuple[int, int]) -> range:
    if not isinstance(dataset, Dataset):
        raise ValueError(
            f"Expected one Dataset, not a {type(dataset).__name__}; make it with keras_vit.data.from_*."
        )
    if not len(dataset):
        raise ValueError("The data set is empty; batches need at least one image.")
    index, count = shard
    if whole_number("shard index", index, minimum=0) >= whole_number("shard count", count):
        raise ValueError(f"shard={shard!r} must be (index, count) with the index below the count.")
    if whole_number("batch_size", batch_size) % count:
        raise ValueError(
            f"batch_size={batch_size} cannot be shared by {count} processes; use a multiple of {count}."
        )
    return range(index * batch_size // count, (index + 1) * batch_size // count)


def _pieces(rows: range, dataset: Dataset, spec: InputSpec) -> list[range]:
    row_bytes = 4 * (math.prod(spec.size) * spec.channels + len(dataset.class_names))
    length = math.ceil(len(rows) / math.ceil(len(rows) * row_bytes / _PIECE_BYTES))
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def _thread_count(workers: int | None, dataset: Dataset, spec: InputSpec) -> int:
    if workers is not None:
        return whole_number("workers", workers, minimum=0)
    # Small arrays spend their time in Python, where more threads only fight for the lock.
    first = dataset.raw(0)
    if isinstance(first, np.ndarray) and max(*first.shape[:2], *spec.size) <= 64:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_DEFAULT_WORKERS)
