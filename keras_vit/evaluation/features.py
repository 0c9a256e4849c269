"""A data set's features, a block at a time, computed or from a cache on disk."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_vit.data import Dataset, InputSpec
from keras_vit.evaluation.ridge import blocks_of_rows
from keras_vit.fields import stored_repr
from keras_vit.files import atomic_path
from keras_vit.inference import iter_embed
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit.tensors import to_numpy

# Part of each file's name, so that another version's files are never read.
_CACHE_VERSION = 1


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
    spec = stored_repr(InputSpec.of(model))
    digest = hashlib.sha256(f"({_CACHE_VERSION}, {fingerprint(model)!r}, {spec}, {layer!r})".encode())
    # `Dataset.fingerprint` samples, and would miss an edited image. Reading all costs little beside a model.
    for image in map(dataset.raw, range(len(dataset))):
        if isinstance(image, str | os.PathLike):
            image = Path(image).expanduser().read_bytes()
        elif not isinstance(image, bytes | bytearray):
            array = to_numpy(image)
            image = repr((array.shape, array.dtype)).encode() + array.tobytes()
        digest.update(hashlib.sha256(image).digest())
    return digest.hexdigest()
