"""Where cached files go, how an archive is known, and atomic writes."""

from __future__ import annotations

import contextlib
import gc
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

# An offset, and the bytes there.
_ARCHIVES: dict[str, tuple[int, bytes | tuple[bytes, ...]]] = {
    "zip": (0, b"PK\3\4"),
    "tar": (257, b"ustar"),
    "gzip": (0, b"\x1f\x8b\x08"),
    "bzip2": (0, tuple(b"BZh%d" % level for level in range(1, 10))),
    "xz": (0, b"\xfd7zXZ"),
    "Zstandard": (0, b"\x28\xb5\x2f\xfd"),
    "7z": (0, b"7z\xbc\xaf"),
    "RAR": (0, b"Rar!\x1a"),
}
# Windows' "access denied" and "sharing violation", and how long a virus scanner may keep a new file open.
_OPEN_ELSEWHERE, _PATIENCE_SECONDS = (5, 32), 3.0


class HeldOpenError(PermissionError):
    """Windows neither replaces nor deletes a file that a program has open."""


def cache_folder() -> Path:
    if folder := os.environ.get("KERAS_VIT_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "keras_vit"


def archive_kind(header: bytes) -> str | None:
    """The kind of archive, if any, that a file is whose first 262 bytes or more are these."""
    return next(
        (kind for kind, (offset, magic) in _ARCHIVES.items() if header.startswith(magic, offset)), None
    )


def when_closed(path: str | os.PathLike[str], change: Callable[[], None]) -> None:
    """Make a change to `path` that Windows refuses while the file is open, after a short wait if need be."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return change()
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _OPEN_ELSEWHERE:
                raise
            if time.monotonic() >= deadline:
                raise HeldOpenError(f"{path} is read-only or open in another program; close it") from error
        gc.collect()  # A checkpoint of our own that is no longer used may hold it.
        time.sleep(0.05)


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    when_closed(target, lambda: os.replace(source, target))


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its suffix, that replaces it if the block succeeds.

    A reader sees the old content or the new, never a part.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        replace(temporary, path)
    finally:
        with contextlib.suppress(HeldOpenError):  # It must not hide the block's own error.
            when_closed(temporary, lambda: temporary.unlink(missing_ok=True))
