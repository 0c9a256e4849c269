"""Features, computed or from a cache on disk: of a whole data set, or image by image."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import os
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.data import Dataset, ImageError, InputSpec
from keras_vit.inference import iter_embed
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit.probes.ridge import blocks_of_rows
from keras_vit.storage.files import atomic_path

# Part of each file's name, so that another version's files are never read.
_CACHE_VERSION = 1
_ROWS_IN_A_FILE, _SECONDS_BETWEEN_FILES = 2048, 60
_MAX_BYTES_IN_MEMORY, _MAX_BYTES_CACHED = 2**29, 2**32


def feature_blocks(
    model: keras.Model,
    dataset: Dataset,
    layer: str,
    batch_size: int,
    cache_dir: str | os.PathLike[str] | None,
    progress: bool,
) -> Iterator[np.ndarray]:
    """`embed` in blocks of rows. A cached `.npy` file is named by the model, the layer and every image."""
    rows = (output.values for output in iter_embed(model, dataset, layer, batch_size, progress=progress))
    if cache_dir is None:
        while block := list(itertools.islice(rows, batch_size)):
            yield np.array(block)
        return
    path = Path(cache_dir).expanduser() / f"{_key(model, dataset, layer)}.npy"
    try:
        stored = np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError):  # A damaged file costs time and nothing else.
        with atomic_path(path) as temporary, open(temporary, "wb") as file:
            for index, row in enumerate(rows):
                assert row is not None
                if not index:
                    header = {"descr": "<f4", "fortran_order": False, "shape": (len(dataset), len(row))}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(row.astype("<f4").tobytes())
        stored = np.load(path, mmap_mode="r")
    yield from blocks_of_rows(stored)


def _key(model: keras.Model, dataset: Dataset, layer: str) -> str:
    spec = repr(InputSpec.of(model))
    digest = hashlib.sha256(f"({_CACHE_VERSION}, {fingerprint(model)!r}, {spec}, {layer!r})".encode())
    # `Dataset.fingerprint` samples, and would miss an edited image. Reading all costs little beside a model.
    for index in range(len(dataset)):
        digest.update(_content_hash(dataset, index))
    return digest.hexdigest()


def _content_hash(dataset: Dataset, index: int) -> bytes:
    image = dataset.raw(index)
    if isinstance(image, str | os.PathLike):
        image = Path(image).expanduser().read_bytes()
    elif not isinstance(image, bytes | bytearray):
        array = to_numpy(image)
        image = repr((array.shape, array.dtype)).encode() + array.tobytes()
    return hashlib.sha256(image).digest()


def content_hashes(dataset: Dataset) -> list[bytes]:
    """The SHA-256 of each image. A file that cannot be opened gets one that no image has."""

    def one(index: int) -> bytes:
        try:
            return _content_hash(dataset, index)
        except (OSError, ImageError):
            return os.urandom(32)

    return [one(index) for index in range(len(dataset))]


def cached_rows(
    folder: Path,
    hashes: Sequence[bytes],
    row_type: np.dtype,
    compute: Callable[[np.ndarray], Iterable[np.ndarray | None]],
) -> tuple[np.ndarray, np.ndarray]:
    """A row for each image, and a mask of those that have one. Only new content is computed, and added.

    Each file in `folder` holds some hashes with their rows, so that runs can share it without a lock.

    Args:
        row_type: The type and shape of one row, such as `np.dtype(("f4", 768))`.
        compute: Gives the rows of the images at some positions, with `None` for an unreadable one.
    """
    record = np.dtype([("hash", "V32"), ("row", row_type)])
    shape, missing = (len(hashes), *row_type.shape), collections.defaultdict(list)
    rows: np.ndarray = np.zeros(shape, row_type.base)
    for position, key in enumerate(hashes):
        missing[key].append(position)
    if rows.nbytes > _MAX_BYTES_IN_MEMORY:
        with tempfile.TemporaryFile() as file:
            rows = np.asarray(np.memmap(file, row_type.base, "w+", shape=shape))
    for path in sorted(folder.glob("[!.]*.npy")):
        try:
            stored = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError):  # A damaged file costs time and nothing else.
            continue
        wanted = len(missing)
        for index, key in enumerate(stored["hash"].tolist() if stored.dtype == record else ()):
            if key in missing:
                rows[missing.pop(key)] = stored["row"][index]
        if len(missing) < wanted:
            with contextlib.suppress(OSError):
                os.utime(path)  # For `prune`.

    found, saved_at = np.ones(len(hashes), bool), time.monotonic()
    unsaved: list[tuple[bytes, np.ndarray]] = []

    def save() -> None:
        try:
            with atomic_path(folder / f"{uuid.uuid4().hex}.npy") as temporary:
                np.save(temporary, np.array(unsaved, record))
        except OSError as error:
            message = f"Nothing is cached in {folder.parent}: {error.strerror}. Pass another cache_dir."
            warnings.warn(message, stacklevel=2)
        unsaved.clear()

    try:
        computed = compute(np.array([same[0] for same in missing.values()])) if missing else ()
        for row, (key, same) in zip(computed, missing.items(), strict=True):
            if row is None:
                found[same] = False
                continue
            rows[same] = row
            unsaved.append((key, row))
            if len(unsaved) >= _ROWS_IN_A_FILE or time.monotonic() - saved_at > _SECONDS_BETWEEN_FILES:
                save()
                saved_at = time.monotonic()
    finally:
        if unsaved:
            save()
    return rows, found


def prune(cache: Path, unused_since: float) -> None:
    """Delete files of `cached_rows` below `cache`, longest unused first, while they take more than 4 GiB."""
    with contextlib.suppress(OSError):  # Another run may be pruning too.
        files = {path: path.stat() for path in cache.glob("*/*.npy")}
        excess = sum(status.st_size for status in files.values()) - _MAX_BYTES_CACHED
        for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime):
            if excess <= 0 or status.st_mtime >= unused_since:
                return
            path.unlink()
            excess -= status.st_size
