"""`.safetensors` files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensor, Tensors
from keras_vit.checkpoints.errors import DAMAGED, blaming

_KEY = "keras_vit"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        limits.at_most("bytes of header", int.from_bytes(file.read(8), "little"), limits.HEADER_BYTES)
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"its safetensors header does not fit the file ({error!s:.200}). {DAMAGED}"
        ) from error


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def open_safetensors(path: Path) -> tuple[Tensors, bytes]:
    """The tensors, and our comment in the file's metadata."""
    identity = _identity(path)

    def read_rows(name: str, start: int, stop: int) -> np.ndarray:
        # The library maps the file, and mapped pages count as the process's memory until it is closed.
        with blaming(path), _opened(path) as file:
            if _identity(path) != identity:
                raise ValueError("it changed while it was being read. Load it again.")
            view = file.get_slice(name)
            whole = view.get_shape()[:1] in ([], [stop - start])
            return np.atleast_1d(file.get_tensor(name)) if whole else view[start:stop]

    tensors = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118  (not a dict)
            view = file.get_slice(name)
            dtype = _DTYPES.get(view.get_dtype(), view.get_dtype())
            tensors[name] = Tensor(tuple(view.get_shape()) or (1,), dtype, functools.partial(read_rows, name))
        return tensors, (file.metadata() or {}).get(_KEY, "").encode()


def write_safetensors(path: Path, tensors: Tensors, comment: bytes) -> None:
    arrays = {
        name: np.ascontiguousarray(tensor.read()) if tensor.size else np.zeros(tensor.shape, np.float32)
        for name, tensor in tensors.items()
    }
    # The library's own file is private to its owner; a file made here first shows the user's umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path, {"format": "pt", _KEY: comment.decode()})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    path.chmod(mode)
