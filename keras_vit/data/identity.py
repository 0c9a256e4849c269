"""What an image is, by its content and not by its name or size."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_vit._utils.tensors import to_numpy

_BLOCK = 256


def digest(raw: Any) -> bytes:
    """The SHA-256 of a file's bytes, of encoded bytes, or of an array's shape, type and values."""
    if isinstance(raw, str | os.PathLike):
        with open(os.path.expanduser(raw), "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").digest()
    if not isinstance(raw, bytes | bytearray):
        array = to_numpy(raw)
        raw = repr((array.shape, array.dtype)).encode() + array.tobytes()
    return hashlib.sha256(raw).digest()


def shortened(digests: Sequence[bytes]) -> np.ndarray:
    """The first eight bytes of each, as uint64: enough to tell millions of images apart."""
    return np.frombuffer(b"".join(each[:8] for each in digests), "<u8")


def digests_of(raw: Callable[[int], Any], positions: range) -> np.ndarray:
    """The `shortened` digests of `raw(position)`, with 0 for a file that cannot be opened."""

    def one(position: int) -> bytes:
        try:
            return digest(raw(position))
        except OSError:
            return bytes(8)

    # In threads, since each read may wait for a bucket.
    with ThreadPoolExecutor(32) as pool:
        size = min(_BLOCK, len(positions) // 32 + 1)
        blocks = (positions[start : start + size] for start in range(0, len(positions), size))
        found = pool.map(lambda block: shortened([one(position) for position in block]), blocks)
        return np.concatenate([shortened([]), *found])


def hash_of(*parts: Any) -> str:
    """One hash of arrays and of values that have a stable `repr`."""
    each = (digest(part if isinstance(part, np.ndarray) else ascii(part).encode()) for part in parts)
    return hashlib.sha256(b"".join(each)).hexdigest()
