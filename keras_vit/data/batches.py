"""Batches for `model.fit` and `model.evaluate`, as grain data sets.

Any rows of any step's batch can be made on their own. That one property gives sharding, parallel
workers and resuming, none of which changes a pixel.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from keras_vit.checks import check_choice, whole_number
from keras_vit.data import reading
from keras_vit.data.augment.augmentation import (
    Augmentation,
    augment_image,
    keeps_8_bits,
    side_needed,
    training_spec,
)
from keras_vit.data.augment.keras_layers import apply_layers
from keras_vit.data.augment.mixing import draw_mix, mix_images, mix_targets
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, to_array
from keras_vit.data.images.preprocess import fit, rescale_in_place
from keras_vit.data.reading import check_readable
from keras_vit.data.shuffle import EpochOrder
from keras_vit.models.graph.input_spec import InputSpec

if TYPE_CHECKING:
    import grain

__all__ = ["check_readable", "default_processes", "evaluation_batches", "training_batches"]

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]

# A larger batch is made in pieces, so that memory does not grow as workers times batch size.
_PIECE_BYTES = 48 * 2**20
_MAX_DEFAULT_WORKERS = 16
# From about this many cores on, threads wait for the interpreter lock more than for a core.
_LARGE_HOST_CORES = 16
_MAX_DEFAULT_PROCESSES = 32
# A process takes seconds to start, in which a thread would have prepared about this many photos.
_IMAGES_PER_PROCESS = 1000
_MAX_COPIED_BYTES = 2**30
# Training stops when most of this many images in a row cannot be read.
_SKIP_WINDOW = 256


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
    processes: int = 0,
    uint8: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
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
        processes: Decode in this many worker processes, each on `workers` threads, or by default on one.
        uint8: Give the images as uint8 if that changes no value in any batch.
        on_error: `"skip"` gives an unreadable image a weight of 0 and warns of it once, unless most are.

    Example:
        model.fit(training_batches(train, model, batch_size=32), steps_per_epoch=len(train) // 32, epochs=5)
    """
    rows = _rows_of_shard(dataset, batch_size, shard)
    spec = training_spec(InputSpec.of(model_or_spec), augmentation)
    seed = whole_number("seed", seed, minimum=0)
    weights = None if class_weights is None else dataset.sample_weights(class_weights)
    dtype = _image_dtype(uint8, dataset, spec, augmentation)
    finish = None
    if augmentation.layers:
        # Layers need the backend and may mix images, so they get the shard's batch whole, in this process.
        finish = functools.partial(_through_layers, augmentation.layers, spec, seed, rows)
        spec = dataclasses.replace(spec, rescale=False)
        augmentation = dataclasses.replace(augmentation, layers=())
    order = EpochOrder(len(dataset), seed)
    make = _TrainingRows(dataset, spec, batch_size, dtype, on_error, augmentation, seed, order, weights)
    steps = range(whole_number("start_step", start_step, minimum=0), 2**62 // batch_size)
    return _batches(make, steps, rows, workers, processes, min(len(dataset), _SKIP_WINDOW), finish)


def evaluation_batches(
    dataset: Dataset,
    model_or_spec: Any,
    *,
    batch_size: int,
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
    processes: int = 0,
    uint8: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
) -> grain.IterDataset:
    """Every image once and in order, with the model's own resize and crop; otherwise as `training_batches`.

    All batches have one shape: the last is padded with rows of weight 0, which `weighted_metrics` ignore.
    With under 1,000 images for each of the `processes`, fewer are started, or none.

    Example:
        model.evaluate(evaluation_batches(val, model, batch_size=32))
    """
    rows = _rows_of_shard(dataset, batch_size, shard)
    spec = InputSpec.of(model_or_spec)
    dtype = _image_dtype(uint8, dataset, spec, Augmentation(crop=False, flip=False))
    make = _EvaluationRows(dataset, spec, batch_size, dtype, on_error)
    steps = range(math.ceil(len(dataset) / batch_size))
    images = min(len(dataset), len(steps) * len(rows))
    worthwhile = images // _IMAGES_PER_PROCESS
    if whole_number("processes", processes, minimum=0) > worthwhile:
        # A few processes would be slower than a large host's threads.
        processes = worthwhile if worthwhile >= _LARGE_HOST_CORES // 2 else 0
    return _batches(make, steps, rows, workers, processes, images)


def default_processes() -> int:
    """The `processes` that suit this host: none, unless each training process has 16 cores or more."""
    cores = _cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(cores * 3 // 4, _MAX_DEFAULT_PROCESSES) if cores >= _LARGE_HOST_CORES else 0


class _Piece(NamedTuple):
    """Some rows of a step's batch, with the images that they read and the messages of those that failed."""

    batch: Batch
    step: int
    indices: np.ndarray
    errors: dict[int, str]


@dataclass(frozen=True, eq=False)
class _Rows:
    dataset: Dataset
    spec: InputSpec
    batch_size: int
    dtype: type
    on_error: str

    def __call__(self, step: int, rows: range) -> _Piece:
        raise NotImplementedError

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, *self.spec.size, self.spec.channels), self.dtype)

    def skip(self, error: ImageError) -> str:
        if self.on_error == "raise":
            raise error
        return str(error)


@dataclass(frozen=True, eq=False)
class _TrainingRows(_Rows):
    augmentation: Augmentation
    seed: int
    order: EpochOrder
    weights: np.ndarray | None

    def __call__(self, step: int, rows: range) -> _Piece:
        spec, augmentation = self.spec, self.augmentation
        mix = draw_mix(augmentation, spec.size, Random(f"{self.seed} {step} mix"))
        # The first row's partner is the row before it, which may belong to another shard.
        needed = np.arange(rows.start - bool(mix), rows.stop) % self.batch_size
        indices = self.order.at(step, needed, self.batch_size, augmentation.repeats)
        index_of = dict(zip(needed.tolist(), indices.tolist(), strict=True))
        read = reading.read_images(self.dataset, [*index_of.values()], spec, side_needed(spec, augmentation))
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
        return _Piece((rescale_in_place(images, spec), targets, weights), step, indices, errors)


class _EvaluationRows(_Rows):
    def __call__(self, step: int, rows: range) -> _Piece:
        first = step * self.batch_size
        indices = range(first + rows.start, min(first + rows.stop, len(self.dataset)))
        images, weights, errors = self.blank(len(rows)), np.zeros(len(rows), np.float32), {}
        for row, image in enumerate(reading.read_images(self.dataset, indices, self.spec)):
            if isinstance(image, ImageError):
                errors[indices[row]] = self.skip(image)
            else:
                images[row], weights[row] = to_array(fit(image, self.spec)), 1
        targets = np.zeros((len(rows), len(self.dataset.class_names)), np.float32)
        targets[: len(indices)] = self.dataset.targets(indices)
        batch = rescale_in_place(images, self.spec), targets, weights
        return _Piece(batch, step, np.array(indices, np.int64), errors)


def _batches(
    make: _Rows,
    steps: range,
    rows: range,
    workers: int | None,
    processes: int,
    skip_window: int,
    finish: Callable[[int, Batch], Batch] | None = None,
) -> grain.IterDataset:
    # Not at the top, since grain loads JAX and Orbax wherever they are installed.
    import grain

    from keras_vit.data.workers import InProcesses, in_threads

    check_choice("on_error", make.on_error, ("raise", "skip"))
    row_bytes = 4 * (math.prod(make.spec.size) * make.spec.channels + len(make.dataset.class_names))
    length = math.ceil(len(rows) / math.ceil(len(rows) * row_bytes / _PIECE_BYTES))
    pieces = [rows[start : start + length] for start in range(0, len(rows), length)]
    processes = _process_count(processes, make.dataset)
    threads = _thread_count(workers, processes, make, length)

    piece, count = functools.partial(_make_piece, make, steps, pieces), len(steps) * len(pieces)
    if processes:
        made = InProcesses(piece, count, processes, threads, length * row_bytes)
    else:
        made = in_threads(piece, count, threads, ahead=len(pieces))
    if processes or finish or len(pieces) > 1:
        made = made.batch(len(pieces), batch_fn=functools.partial(_join, finish))
        if processes or threads:
            made = grain.experimental.ThreadPrefetchIterDataset(made, prefetch_buffer_size=1)
    skipped = reading.SkippedImages(make.dataset, skip_window) if make.on_error == "skip" else None
    return made.map(functools.partial(_deliver, skipped))


def _make_piece(make: _Rows, steps: range, pieces: list[range], number: int) -> _Piece:
    step, part = divmod(number, len(pieces))
    return make(steps[step], pieces[part])


def _join(finish: Callable[[int, Batch], Batch] | None, pieces: Sequence[_Piece]) -> _Piece:
    """Always a copy, which frees the shared memory that a process's pieces arrive in."""
    columns = zip(*((*piece.batch, piece.indices) for piece in pieces), strict=True)
    images, targets, weights, indices = (np.concatenate([*map(np.asarray, parts)]) for parts in columns)
    step, batch = pieces[0].step, (images, targets, weights)
    errors = {index: text for piece in pieces for index, text in piece.errors.items()}
    return _Piece(finish(step, batch) if finish else batch, step, indices, errors)


def _through_layers(
    layers: Sequence[Any], spec: InputSpec, seed: int, rows: range, step: int, batch: Batch
) -> Batch:
    images, targets = apply_layers(layers, *batch[:2], Random(f"{seed} {step} {rows.start} layers"))
    return rescale_in_place(images, spec), targets, batch[2]


def _deliver(skipped: reading.SkippedImages | None, whole: _Piece) -> Batch:
    if skipped:
        skipped.note(whole.indices.tolist(), whole.errors)
    return whole.batch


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


def _image_dtype(uint8: bool, dataset: Dataset, spec: InputSpec, augmentation: Augmentation) -> type:
    check_choice("uint8", uint8, (True, False))
    exact = uint8 and keeps_8_bits(spec, augmentation) and reading.has_8_bit_pixels(dataset)
    return np.uint8 if exact else np.float32


def _process_count(processes: int, dataset: Dataset) -> int:
    processes = whole_number("processes", processes, minimum=0)
    if processes and (copied := processes * reading.bytes_in_memory(dataset)) > _MAX_COPIED_BYTES:
        warnings.warn(
            f"{processes} worker processes would copy {copied / 2**30:,.1f} GiB of images that are held in "
            "memory, so threads make the batches. Pass processes=0, or read the images from files.",
            stacklevel=4,
        )
        return 0
    return processes


def _thread_count(workers: int | None, processes: int, make: _Rows, piece_length: int) -> int:
    """The threads of this process or, if there are worker processes, of each of those."""
    if workers is not None:
        threads = whole_number("workers", workers, minimum=0)
    else:
        threads = 0 if processes else 1 if _small_arrays(make) else min(_cores(), _MAX_DEFAULT_WORKERS)
    if (threads or processes) and reading.is_remote(make.dataset):
        # These wait for the bucket while the others decode.
        threads = max(threads, 1) + math.ceil(reading.REQUESTS / max(processes, 1) / piece_length)
    return threads


def _small_arrays(make: _Rows) -> bool:
    """These spend their time in Python, where more threads only fight for the lock."""
    if max(make.spec.size) > 64:
        return False
    try:
        first = make.dataset.raw(0)
    except (OSError, ImageError):  # Its batch will say so.
        return False
    return isinstance(first, np.ndarray) and max(first.shape[:2]) <= 64


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees every core of its host, whatever share of their time it has.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
