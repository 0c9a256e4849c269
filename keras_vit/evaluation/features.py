"""Pruning of the earlier feature cache."""

import contextlib
from pathlib import Path

_MAX_BYTES_CACHED = 2**32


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
