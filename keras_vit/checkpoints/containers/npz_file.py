"""NumPy `.npz` archives, read one array, or a few of its rows, at a time."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from pathlib import Path

import numpy as np

from keras_vit.checkpoints.containers.archive import Archive
from keras_vit.checkpoints.containers.tensor import FLOATS, Tensor, Tensors
from keras_vit.checkpoints.errors import DAMAGED, brief

_HEADER_BYTES, _COMMENT_BYTES = 1024, 2**16 - 1
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def _open_array(archive: Archive, name: str) -> Tensor:
    header = io.BytesIO(archive.head(name, _HEADER_BYTES))
    try:
        shape, fortran_order, dtype = _HEADER_READERS[np.lib.format.read_magic(header)](header)
    except (ValueError, LookupError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"{brief(name)} has no valid array header. {DAMAGED}") from error
    if dtype.hasobject:
        raise ValueError(
            f"{brief(name)} holds pickled objects, which could run code and are never loaded. "
            "Save one plain array per name."
        )
    # NumPy has no name for bfloat16 and stores it as two raw bytes.
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names:
        dtype = FLOATS["bfloat16"]
    offset = header.tell()
    if min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize != archive.sizes[name]:
        raise ValueError(
            f"{brief(name)} claims the shape {brief(shape)} but has {archive.sizes[name]:,} bytes. {DAMAGED}"
        )

    def read_rows(start: int, stop: int) -> np.ndarray:
        row = math.prod(shape[1:]) * dtype.itemsize
        if fortran_order:
            return (
                archive.read(name, offset, shape[0] * row).view(dtype).reshape(shape, order="F")[start:stop]
            )
        return (
            archive.read(name, offset + start * row, (stop - start) * row).view(dtype).reshape(-1, *shape[1:])
        )

    return Tensor(shape, dtype.name, read_rows)


def open_npz(archive: Archive) -> Tensors:
    return {name.removesuffix(".npy"): _open_array(archive, name) for name in archive.sizes}


def write_npz(path: Path, tensors: Tensors, comment: bytes) -> None:
    """What `np.savez` writes, without holding every array at once. NumPy ignores the comment."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.ascontiguousarray(tensor.read()), allow_pickle=False)
        # Many class names overflow the archive's own comment, and go on in its members'.
        holders: list[zipfile.ZipFile | zipfile.ZipInfo] = [archive, *archive.infolist()]
        for holder in holders:
            holder.comment, comment = comment[:_COMMENT_BYTES], comment[_COMMENT_BYTES:]
    if comment:
        raise ValueError("The class names are too long for an .npz file; choose another format.")
