"""Batches for `model.fit` and `model.evaluate`, as grain data sets.

Any rows of any step's batch can be made on their own. That one property gives sharding, parallel
workers and resuming, none of which changes a pixel.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit.data import reading
from keras_vit.data.augment.augmentation import Augmentation, keeps_8_bits, training_spec
from keras_vit.data.augment.keras_layers import apply_layers
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, is_encoded
from keras_vit.data.images.preprocess import rescale_in_place
from keras_vit.data.pipeline.pieces import UNCHANGED, Batch, Piece, Pieces, Rows, SkippedImages
from keras_vit.data.pipeline.shuffle import EpochOrder
from keras_vit.data.stores import MemoryStore
from keras_vit.devices import cluster
from keras_vit.models.graph.input_spec import InputSpec

if TYPE_CHECKING:
    import grain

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
    """Make endless augmented batches for `model.fit`, reshuffled every epoch.

    The batch of a step depends on `seed` and the step alone.

    Args:
        dataset: The images and their labels.
        model_or_spec: The model that will take the images, or its `InputSpec`.
        batch_size: The images in a batch, over all shards together.
        augmentation: The random changes to make; by default a crop and a flip.
        seed: The seed of the order and the augmentation.
        start_step: The first batch to yield; any step is reached at once.
        shard: (this process, processes). The shards' batches, joined in order, are the whole batch.
        workers: Decoding threads; `None` is one per core, up to 16, and 0 decodes in the caller.
        class_weights: `None`, or as in `Dataset.sample_weights`.
        processes: Decode in this many worker processes, each on `workers` threads, or by default on one.
        uint8: Give the images as uint8 if that changes no value in any batch.
        on_error: `"skip"` gives an unreadable image a weight of 0 and warns of it once, unless most are.

    Returns:
        A grain data set of (images, targets, sample weights), which are float32 (n, height, width, channels),
        (n, classes) and (n,).

    Example:

    ```python
    train = kv.data.from_folder("parts/")
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    model.compile(kv.training.Momentum(0.03), "categorical_crossentropy")
    batches = kv.data.training_batches(train, model, batch_size=16)
    model.fit(batches, steps_per_epoch=len(train) // 16, epochs=5)
    ```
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
    make = Rows(dataset, spec, batch_size, dtype, on_error, augmentation, seed, order, weights)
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
    pad: bool = False,
) -> grain.IterDataset:
    """Make batches of every image, once and in order, with the model's own resize and crop.

    On one device the last batch is short, so every Keras metric is exact. Several devices need batches of one
    shape, so there it is padded with rows of weight 0, which only `weighted_metrics` leave out.

    Args:
        dataset: The images and their labels.
        model_or_spec: The model that will take the images, or its `InputSpec`.
        batch_size: The images in a batch, over all shards together.
        shard: (this process, processes). The shards' batches, joined in order, are the whole batch.
        workers: Decoding threads; `None` is one per core, up to 16, and 0 decodes in the caller.
        processes: The most worker processes to decode in. Each must have 1,000 images.
        uint8: Give the images as uint8 if that changes no value in any batch.
        on_error: `"skip"` leaves an unreadable image out and warns of it once, unless most are.
        pad: Pad on one device too, so that the model compiles for one shape only.

    Returns:
        A grain data set of (images, targets, sample weights), which are float32 (n, height, width, channels),
        (n, classes) and (n,).

    Example:

    ```python
    model, val = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
    model.compile(loss="categorical_crossentropy", metrics=["accuracy"])
    model.evaluate(kv.data.evaluation_batches(val, model, batch_size=32))
    ```
    """
    rows = _rows_of_shard(dataset, batch_size, shard)
    spec = InputSpec.of(model_or_spec)
    make = Rows(dataset, spec, batch_size, _image_dtype(uint8, dataset, spec, UNCHANGED), on_error)
    steps = range(math.ceil(len(dataset) / batch_size))
    images = min(len(dataset), len(steps) * len(rows))
    worthwhile = images // _IMAGES_PER_PROCESS
    if whole_number("processes", processes, minimum=0) > worthwhile:
        # A few processes would be slower than a large host's threads.
        processes = worthwhile if worthwhile >= _LARGE_HOST_CORES // 2 else 0
    check_choice("pad", pad, (True, False))
    batches = _batches(make, steps, rows, workers, processes, images)
    if not (pad or shard[1] > 1 or cluster.current().devices > 1):
        return batches.map(_without_padding).filter(lambda batch: len(batch[0]) > 0)
    if len(dataset) % batch_size or on_error == "skip":
        check_ignores_padding(model_or_spec)
    return batches


def check_ignores_padding(model: Any) -> None:
    """Raise if the model is compiled with metrics that would count rows of weight 0."""
    if getattr(model, "compiled", False) and (model.get_compile_config() or {}).get("metrics"):
        raise ValueError(
            "These batches are padded to one shape, as several devices need, and the model's metrics would "
            "count the padding; compile it with weighted_metrics= in place of metrics=."
        )


def default_processes() -> int:
    """Choose the number of worker processes that suits this host.

    Returns:
        0, for threads, unless each training process has 16 cores or more. Then three quarters of those, up to
        32.

    Example:

    ```python
    train, model = kv.data.from_folder("parts/"), kv.ViTB16()
    batches = kv.data.training_batches(train, model, batch_size=256, processes=kv.data.default_processes())
    ```
    """
    cores = reading.usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(cores * 3 // 4, _MAX_DEFAULT_PROCESSES) if cores >= _LARGE_HOST_CORES else 0


def _batches(
    make: Rows,
    steps: range,
    rows: range,
    workers: int | None,
    processes: int,
    skip_window: int,
    finish: Callable[[int, Batch], Batch] | None = None,
) -> grain.IterDataset:
    # Not at the top, since grain loads JAX and Orbax wherever they are installed.
    import grain

    from keras_vit.data.pipeline.workers import InProcesses, in_threads

    check_choice("on_error", make.on_error, ("raise", "skip"))
    row_bytes = 4 * (math.prod(make.spec.size) * make.spec.channels + len(make.dataset.class_names))
    length = math.ceil(len(rows) / math.ceil(len(rows) * row_bytes / _PIECE_BYTES))
    if make.dataset._is_remote:
        length = min(length, reading.REQUESTS)
    pieces = [rows[start : start + length] for start in range(0, len(rows), length)]
    processes = _process_count(processes, make.dataset)
    threads = _thread_count(workers, processes, make)

    piece, count = Pieces(make, steps, pieces, max(processes, 1), threads), len(steps) * len(pieces)
    if processes:
        made = InProcesses(piece, count, processes, threads, length * row_bytes)
    else:
        made = in_threads(piece, count, threads, ahead=len(pieces))
    if processes or finish or len(pieces) > 1:
        made = made.batch(len(pieces), batch_fn=functools.partial(_join, finish))
        if processes or threads:
            made = grain.experimental.ThreadPrefetchIterDataset(made, prefetch_buffer_size=1)
    skips = make.on_error == "skip"
    return made.map(SkippedImages(make.dataset, skip_window).batch_of if skips else operator.itemgetter(0))


def _join(finish: Callable[[int, Batch], Batch] | None, pieces: Sequence[Piece]) -> Piece:
    """Always a copy, which frees the shared memory that a process's pieces arrive in."""
    columns = zip(*((*piece.batch, piece.indices) for piece in pieces), strict=True)
    images, targets, weights, indices = (np.concatenate([*map(np.asarray, parts)]) for parts in columns)
    step, batch = pieces[0].step, (images, targets, weights)
    errors = {index: text for piece in pieces for index, text in piece.errors.items()}
    return Piece(finish(step, batch) if finish else batch, step, indices, errors)


def _through_layers(
    layers: Sequence[Any], spec: InputSpec, seed: int, rows: range, step: int, batch: Batch
) -> Batch:
    images, targets = apply_layers(layers, *batch[:2], Random(f"{seed} {step} {rows.start} layers"))
    return rescale_in_place(images, spec), targets, batch[2]


def _without_padding(batch: Batch) -> Batch:
    images, targets, weights = batch
    return batch if (real := weights > 0).all() else (images[real], targets[real], weights[real])


def _rows_of_shard(dataset: Dataset, batch_size: int, shard: tuple[int, int]) -> range:
    if not isinstance(dataset, Dataset):
        raise ValueError(
            f"Expected one Dataset, not a {type(dataset).__name__}; make it with keras_vit.data.from_*."
        )
    if not len(dataset):
        raise ValueError("The data set is empty; batches need at least one image.")
    index, count = shard
    if whole_number("shard index", index, minimum=0) >= whole_number("shard count", count):
        raise ValueError(f"{option('shard', shard)} must be (index, count) with the index below the count.")
    if whole_number("batch_size", batch_size) % count:
        raise ValueError(
            f"{option('batch_size', batch_size)} cannot be shared by {count} processes; "
            f"use a multiple of {count}."
        )
    return range(index * batch_size // count, (index + 1) * batch_size // count)


def _image_dtype(uint8: bool, dataset: Dataset, spec: InputSpec, augmentation: Augmentation) -> type:
    check_choice("uint8", uint8, (True, False))
    # A subclass may take its images from anywhere.
    if not (uint8 and keeps_8_bits(spec, augmentation) and type(dataset) is Dataset):
        return np.float32
    # Only arrays of other types do not decode to uint8.
    held = map(dataset.raw, range(len(dataset))) if isinstance(dataset.store, MemoryStore) else ()
    exact = all(
        x.dtype == np.uint8 if isinstance(x, np.ndarray) else is_encoded(x) or isinstance(x, Image.Image)
        for x in held
    )
    return np.uint8 if exact else np.float32


def _process_count(processes: int, dataset: Dataset) -> int:
    processes = whole_number("processes", processes, minimum=0)
    store = dataset.store if type(dataset) is Dataset else dataset
    if not (processes and isinstance(store, MemoryStore | Dataset)):
        return processes
    first = dataset.raw(0)
    size = len(first) if isinstance(first, bytes | bytearray) else getattr(first, "nbytes", 0)
    if (copied := processes * size * len(store)) > _MAX_COPIED_BYTES:
        warnings.warn(
            f"{processes} worker processes would copy {copied / 2**30:,.1f} GiB of images that are held in "
            f"memory, so threads make the batches. Pass {option('processes', 0)}, or read the images from "
            "files.",
            stacklevel=4,
        )
        return 0
    return processes


def _thread_count(workers: int | None, processes: int, make: Rows) -> int:
    """The threads of this process or, if there are worker processes, of each of those."""
    if workers is not None:
        return whole_number("workers", workers, minimum=0)
    if processes:
        return 0
    return 1 if _has_small_images(make) else min(reading.usable_cores(), _MAX_DEFAULT_WORKERS)


def _has_small_images(make: Rows) -> bool:
    """These spend their time in Python, where more threads only fight for the lock."""
    if max(make.spec.size) > 64:
        return False
    try:
        first = make.dataset.raw(0)
    except (OSError, ImageError):  # Its batch will say so.
        return False
    if isinstance(first, bytes):
        return len(first) <= 64 * 64 * 3
    return isinstance(first, np.ndarray) and max(first.shape[:2]) <= 64
