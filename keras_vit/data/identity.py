"""What an image is, by its content and not by its name or size."""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from keras_vit._utils.tensors import to_numpy
from keras_vit.data.images.decode import ImageError, checked_file
from keras_vit.storage.cache import Cache

_BLOCK = 256
# The header of a larger file is checked before the file is read.
_LARGE = 2**24
# The coarsest clock of a file system in use, FAT's, ticks every two seconds.
_SETTLED_NS = 2 * 10**9


def digest(raw: Any) -> bytes:
    """The SHA-256 of a file's bytes, of encoded bytes, or of pixels with their shape and type."""
    if isinstance(raw, str | os.PathLike):
        with open(os.path.expanduser(raw), "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(raw, Image.Image):
        facts = raw.mode, raw.size, raw.getpalette(), raw.info.get("transparency"), raw.getexif().tobytes()
        raw = repr(facts).encode() + raw.tobytes()
    elif hasattr(raw, "read"):
        raw.seek(0)  # As `decode` does.
        return hashlib.file_digest(raw, "sha256").digest()
    elif not isinstance(raw, bytes | bytearray):
        array = to_numpy(raw)
        raw = repr((array.shape, array.dtype)).encode() + array.tobytes()
    return hashlib.sha256(raw).digest()


def shortened(digests: Sequence[bytes]) -> np.ndarray:
    """The first eight bytes of each, as uint64: enough to tell millions of images apart."""
    return np.frombuffer(bytearray().join(each[:8] for each in digests), "<u8")


def digests_of(raw: Callable[[int], Any], positions: range, are_files: bool) -> np.ndarray:
    """The `shortened` digests of `raw(position)`, with 0 for a file that is missing or past the limits.

    If they `are_files`, one is read again only when its size, its times or its place on the disk changed.
    """
    stamps = [_stamp(raw(position)) if are_files else None for position in positions]
    with Cache(None, "file digests") as cache, ThreadPoolExecutor(32) as pool:  # Each may wait for a bucket.
        known = dict(cache.get(filter(None, stamps))) if are_files else {}
        found = [known.get(stamp or b"", b"") for stamp in stamps]
        missing = [index for index, each in enumerate(found) if not each]
        size = min(_BLOCK, len(missing) // 32 + 1)
        blocks = [missing[start : start + size] for start in range(0, len(missing), size)]
        read = pool.map(lambda block: [_read(raw, positions[index]) for index in block], blocks)
        digests = itertools.chain.from_iterable(read)
        shown = tqdm(digests, "Hashing images", len(missing), delay=5, disable=None)
        for each, index in zip(shown, missing, strict=True):
            found[index] = each
            if any(each) and (stamp := stamps[index]):
                cache.put(stamp, each[:8])
    return shortened(found)


def _read(raw: Callable[[int], Any], position: int) -> bytes:
    try:
        image = raw(position)
        if not (isinstance(image, str | os.PathLike) and os.path.getsize(os.path.expanduser(image)) > _LARGE):
            return digest(image)
        with checked_file(image):
            return digest(image)
    except (OSError, ImageError):
        return bytes(8)


def _stamp(path: str) -> bytes | None:
    """No program can set a file's ctime, but a second change within one tick of the clock would not show."""
    try:
        if os.name != "nt":
            status = os.stat(path)
        elif sys.version_info >= (3, 12):
            with open(path, "rb", buffering=0) as file:  # By its name, Windows gives a file's birth as ctime.
                status = os.fstat(file.fileno())
        else:
            return None
    except OSError:
        return None
    changed = max(status.st_mtime_ns, status.st_ctime_ns) if os.name == "nt" else status.st_ctime_ns
    if time.time_ns() - changed < _SETTLED_NS:
        return None
    facts = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(facts).encode()).digest()


def hash_of(*parts: Any) -> str:
    """One hash of arrays and of values that have a stable `repr`."""
    each = (digest(part if isinstance(part, np.ndarray) else ascii(part).encode()) for part in parts)
    return hashlib.sha256(b"".join(each)).hexdigest()
