"""The folder of one training run, on a disk or in an object store such as `gs://`."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
import keras
from fsspec.implementations.local import LocalFileSystem

from keras_vit._utils.extras import how_to_install
from keras_vit._utils.tensors import to_numpy
from keras_vit.devices import collectives
from keras_vit.storage.files import atomic_path
from keras_vit.storage.locks import Lease, LocalLock

FORMAT = 1
MODEL, SETTINGS = "model.keras", "settings.json"


def check_format(version: object, where: object) -> None:
    if version != FORMAT:
        raise ValueError(
            f"{where} is in run format {version} and this keras_vit reads format {FORMAT}; "
            "upgrade keras_vit or choose another run_dir."
        )


class RunFolder:
    """Files by their names within the folder. Nothing here renames a remote file: stores cannot."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if not self.location:
            raise ValueError("run_dir is empty; name a folder, or pass None to keep no files.")
        if "://" not in self.location:
            self._store, self._root = LocalFileSystem(), Path(location).expanduser().absolute().as_posix()
        else:
            try:
                self._store, self._root = fsspec.core.url_to_fs(self.location)
            except (ImportError, ValueError) as error:
                kind = ImportError if isinstance(error, ImportError) else ValueError
                raise kind(
                    f"run_dir={self.location} cannot be opened: {error}. For gs:// paths, "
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
                "remove the link, or choose another run_dir."
            )

    def lock(self) -> None:
        """Take the folder for this run, or raise if a living run has it."""
        if not self.is_local:
            self._lock = Lease(self._store, self._path(".lock"), self.location)
            return
        for name in (".lock", "checkpoints", "tensorboard", "log.csv", MODEL):  # Now, not after training.
            self.check_inside(name)
        with self._changing(""):
            os.makedirs(self._root, exist_ok=True)
        self._lock = LocalLock(self._path(".lock"), self.location)
        for pattern in (".*.partial.*", "checkpoints/.*.partial.*"):  # What a killed run was writing.
            for leftover in Path(self._root).glob(pattern):
                leftover.unlink()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def exists(self, name: str) -> bool:
        self._store.invalidate_cache()
        return bool(self._store.exists(self._path(name)))

    def names_in(self, name: str) -> list[str]:
        if not self.exists(name):
            return []
        return sorted(
            p.rstrip("/").rpartition("/")[2] for p in self._store.ls(self._path(name), detail=False)
        )

    def open(self, name: str) -> IO[bytes]:
        return self._store.open(self._path(name), "rb")

    def remove(self, name: str) -> None:
        with self._changing(name), contextlib.suppress(FileNotFoundError):
            self._store.rm(self._path(name), recursive=True)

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

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        self.write(SETTINGS, (json.dumps({"format": FORMAT, **settings}, indent=2) + "\n").encode())

    def read_settings(self) -> dict[str, Any] | None:
        """What a run stored here, or `None` if no run did."""
        try:
            with self.open(SETTINGS) as file:
                stored = json.load(file)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return stored if isinstance(stored, dict) and {"format", "run"} <= set(stored) else None

    def check_settings(self, settings: Mapping[str, Any], may_differ: Collection[str] = ()) -> None:
        """Raise, naming each difference, unless the folder's run was started with these settings."""
        if (stored := self.read_settings()) is None:
            raise ValueError(
                f"{self.address(SETTINGS)} is missing or damaged, so the checkpoints beside it cannot be "
                "matched to this run. Restore it or choose another run_dir."
            )
        check_format(stored.pop("format"), self)
        differences = _differences(stored, json.loads(json.dumps(settings)))
        if changes := [text for name, text in differences if name not in may_differ]:
            raise ValueError(
                f"{self} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat those settings to continue it, or choose another run_dir."
            )

    def has_model(self) -> bool:
        """Whether `model.keras` is there, up to its last byte."""
        if not self.exists(MODEL):
            return False
        with self.open(MODEL) as file:
            return zipfile.is_zipfile(file)

    def read_weights(self, model: keras.Model) -> None:
        """Give `model` the weights of `model.keras`."""
        with tempfile.TemporaryDirectory() as staging:
            path = self._path(MODEL) if self.is_local else os.path.join(staging, MODEL)
            if not self.is_local:
                self._store.get_file(self._path(MODEL), path)
            model.load_weights(path)

    def write_model(self, model: keras.Model) -> None:
        """Save `model.keras`, whole and loadable on one device. Every process calls this."""
        rank, count = collectives.rank_and_count()
        if count == 1:
            with self.writing(MODEL) as path:
                model.save(path)
            return
        # Only one process may write, but `save` on a distributed model needs them all.
        arrays = [array for array in map(to_numpy, model.weights) if rank == 0]
        with collectives.together():
            if rank == 0:
                self._write_copy(model, arrays)

    def _write_copy(self, model: keras.Model, arrays: list[Any]) -> None:
        active = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            description = keras.saving.serialize_keras_object(model)
            description.pop("compile_config", None)
            copy = keras.saving.deserialize_keras_object(description)
            copy.set_weights(arrays)
            with self.writing(MODEL) as path:
                copy.save(path)
        finally:
            keras.distribution.set_distribution(active)


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            inner = key if name in ("", "run", "settings") else f"{name}.{key}"
            yield from _differences(old.get(key), new.get(key), inner)
    elif old != new:
        yield name, f"{name} was {_short(old)} and is now {_short(new)}"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
