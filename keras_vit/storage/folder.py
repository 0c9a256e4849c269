"""The files of a folder, on a disk or in an object store such as `gs://`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from keras_vit._utils.extras import how_to_install
from keras_vit._utils.options import option
from keras_vit.storage.files import atomic_path, replace, when_closed
from keras_vit.storage.locks import Lease, LocalLock

_PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial(\.\w+)?")


class Folder:
    """Files by their names within the folder. Nothing here renames a remote file: stores cannot."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if not self.location:
            raise ValueError(f"{option('run_dir')} is empty; name a folder, or pass None to keep no files.")
        if "://" not in self.location:
            self._store, self._root = LocalFileSystem(), Path(location).expanduser().absolute().as_posix()
        else:
            try:
                self._store, self._root = fsspec.core.url_to_fs(self.location)
            except (ImportError, ValueError) as error:
                kind = ImportError if isinstance(error, ImportError) else ValueError
                raise kind(
                    f"{option('run_dir', self.location)} cannot be opened: {error}. For gs:// paths, "
                    f"{how_to_install('scale')}."
                ) from error
        self.is_local = isinstance(self._store, LocalFileSystem)
        self._lock: LocalLock | Lease | None = None

    def __str__(self) -> str:
        return self.location

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def address(self, name: str) -> str:
        """An absolute path or URL, for other libraries."""
        return self._path(name) if self.is_local else f"{self.location.rstrip('/')}/{name}"

    def check_inside(self, name: str) -> None:
        """A folder from elsewhere may hold links, and nothing is written or removed through them."""
        if self.is_local and not Path(self._path(name)).resolve().is_relative_to(Path(self._root).resolve()):
            raise ValueError(
                f"{self._path(name)} is behind a link that leads out of the run folder; "
                f"remove the link, or choose another {option('run_dir')}."
            )

    def lock(self) -> None:
        """Take the folder for this run, or raise if a living run has it."""
        if not self.is_local:
            self._lock = Lease(self._store, self._path(".lock"), self.location)
            return
        self.check_inside(".lock")
        with self._changing(""):
            os.makedirs(self._root, exist_ok=True)
        self._lock = LocalLock(self._path(".lock"), self.location)

    def remove_partial_files(self, name: str) -> None:
        """What a killed process was writing in the folder `name`."""
        for leftover in filter(_PARTIAL.fullmatch, self.names_in(name)):
            self.remove(f"{name}/{leftover}".lstrip("/"))

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def exists(self, name: str) -> bool:
        self._store.invalidate_cache()
        return bool(self._store.exists(self._path(name)))

    def is_folder(self, name: str) -> bool:
        return bool(self._store.isdir(self._path(name)))

    def names_in(self, name: str) -> list[str]:
        self._store.invalidate_cache()
        if not self.is_folder(name):
            return []
        paths = self._store.ls(self._path(name), detail=False)
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def files_in(self, name: str) -> list[str]:
        """Those at any depth, or `name` itself if it is a file, by their names within this folder."""
        self._store.invalidate_cache()
        start = len(self._store._strip_protocol(self._path(name))) - len(name)
        return sorted(path[start:] for path in self._store.find(self._path(name)))

    def open(self, name: str) -> IO[bytes]:
        return self._store.open(self._path(name), "rb")

    def remove(self, name: str) -> None:
        with self._changing(name), contextlib.suppress(FileNotFoundError):
            when_closed(name, lambda: self._store.rm(self._path(name), recursive=True))

    def remove_if_empty(self, name: str) -> None:
        if self.is_local:  # A store has no empty folders.
            with contextlib.suppress(OSError):
                os.rmdir(self._path(name))

    def copy(self, name: str, target: str) -> None:
        with self.writing(target) as path, self.open(name) as source, open(path, "wb") as file:
            shutil.copyfileobj(source, file, 2**22)

    def move(self, name: str, target: str) -> None:
        """Of a file. On a disk it is one step, and in a store it can be repeated."""
        if not self.is_local:
            self.copy(name, target)
            return self.remove(name)
        with self._changing(target):
            os.makedirs(os.path.dirname(self._path(target)), exist_ok=True)
            replace(self._path(name), self._path(target))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path whose content becomes the file `name` if the block succeeds."""
        if self._lock:
            self._lock.confirm()
        with self._changing(name):
            if self.is_local:
                with atomic_path(self._path(name)) as path:
                    yield path
            else:
                # Staged, because closing a half-written remote file would publish it.
                with tempfile.TemporaryDirectory() as staging:
                    path = Path(staging, Path(name).name)
                    yield path
                    self._store.put_file(str(path), self._path(name))

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(data)

    def grow(self, name: str, data: bytes) -> None:
        """Write a longer version of a file in place, for readers that keep it open."""
        with self._changing(name):
            if self.is_local:
                Path(self._path(name)).parent.mkdir(exist_ok=True)
                with open(self._path(name), "ab") as file:
                    file.write(data[file.tell() :])
            else:
                self._store.pipe_file(self._path(name), data)

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        self.check_inside(name)
        try:
            yield
        except Exception as error:
            if self.is_local and not isinstance(error, OSError):  # A store's client has errors of its own.
                raise
            raise OSError(
                f"Could not write {self.address(name)}: {getattr(error, 'strerror', None) or error}. "
                "Nothing already saved is lost; fix the cause and run the same command again."
            ) from error
