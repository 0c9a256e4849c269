"""The one cache of values that belong to an image, such as its features or a teacher's scores.

Entries go into small files that are written once and named by their checksum. So processes and hosts share
a folder without a lock, also in a bucket, and a damaged or half-written file is only a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from keras_vit._utils.options import option
from keras_vit.storage.files import cache_folder
from keras_vit.storage.migrations import remove_old_cache

Folder = str | os.PathLike[str]

_KEY_BYTES, _FILE_BYTES, _SECONDS_BETWEEN_FILES = 32, 2**21, 60
_MAX_BYTES, _SECONDS_KEPT = 2**32, 86_400
_HEX = "[0-9a-f]"
# A random name, the number of entries and the checksum. The file holds every key, and then every value.
_FILES = f"{_HEX * 32}-{'[0-9]' * 6}-{_HEX * 8}.entries"


class Cache:
    """Values of one length under keys of 32 bytes. Leaving the `with` block saves what was put.

    Args:
        folder: A path or a URL. `None` is the user's cache, which alone is pruned.
        identity: All that the values depend on besides their keys.
    """

    def __init__(self, folder: Folder | None, identity: str) -> None:
        self._default, self._name = folder is None, hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._root = os.path.expanduser(cache_folder() / "features" if folder is None else folder)
        if "://" in self._root:
            self._files, root = fsspec.core.url_to_fs(self._root)
        else:
            self._files, root = LocalFileSystem(), Path(self._root).absolute().as_posix()
            remove_old_cache(Path(root), pictures_only=not self._default)
        self._folder, self._local = f"{root}/{self._name}", isinstance(self._files, LocalFileSystem)
        self._unsaved: dict[bytes, bytes] = {}
        self._opened_at, self._saved_at, self._failed = time.time(), time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._default:
            _prune(Path(self._root), self._opened_at - _SECONDS_KEPT)

    def get(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Each of the keys that has a saved value, with that value, once and in any order."""
        wanted, paths = set(keys), []
        with contextlib.suppress(Exception):  # A store's client has errors of its own.
            self._files.invalidate_cache()
            paths = self._files.ls(self._folder, detail=False)
        for path in paths:
            with contextlib.suppress(Exception):
                for key, value in self._read(path, wanted).items():
                    wanted.remove(key)
                    yield key, value

    def put(self, key: bytes, value: bytes) -> None:
        self._unsaved[key] = value
        full = len(self._unsaved) * (_KEY_BYTES + len(value)) >= _FILE_BYTES
        if full or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_FILES:
            self._save()

    def _read(self, path: str, wanted: set[bytes]) -> dict[bytes, bytes]:
        if not (wanted and Path(path).match(_FILES)):
            return {}
        _, count, checksum = Path(path).stem.split("-")
        with self._files.open(path, "rb") as file:
            head = file.read(int(count) * _KEY_BYTES)
            keys = [head[start : start + _KEY_BYTES] for start in range(0, len(head), _KEY_BYTES)]
            if wanted.isdisjoint(keys):
                return {}
            values = file.read()
        if self._checksum(head + values) != checksum:
            return {}
        if self._default:
            with contextlib.suppress(OSError):
                os.utime(path)  # For pruning.
        size = len(values) // len(keys)
        return {key: values[i * size : (i + 1) * size] for i, key in enumerate(keys) if key in wanted}

    def _save(self) -> None:
        entries, self._unsaved, self._saved_at = self._unsaved, {}, time.monotonic()
        if not entries or self._failed:
            return
        content = b"".join([*entries, *entries.values()])
        path = f"{self._folder}/{uuid.uuid4().hex}-{len(entries):06}-{self._checksum(content)}.entries"
        try:
            if self._local:
                _write_privately(Path(path), content)
            else:
                self._files.pipe_file(path, content)
        except Exception as error:
            self._failed, reason = True, getattr(error, "strerror", None) or error
            with contextlib.suppress(Exception):
                self._files.rm_file(path)
            way_out = "set KERAS_VIT_CACHE" if self._default else f"choose another {option('cache_dir')}"
            warnings.warn(
                f"Nothing more is cached in {self._root}: {reason}. Mend that, or {way_out}.", stacklevel=2
            )

    def _checksum(self, content: bytes) -> str:
        return f"{zlib.crc32(content, zlib.crc32(self._name.encode())):08x}"


def _write_privately(path: Path, content: bytes) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        file.write(content)


def _prune(root: Path, unused_since: float) -> None:
    """Delete our files, longest unused first, while they take more than `_MAX_BYTES`."""
    with contextlib.suppress(OSError):  # Another run may be pruning too.
        files = {path: path.stat() for path in root.glob(f"{_HEX * 32}/{_FILES}")}
        excess = sum(status.st_size for status in files.values()) - _MAX_BYTES
        for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime):
            if excess <= 0 or status.st_mtime >= unused_since:
                return
            path.unlink()
            excess -= status.st_size
