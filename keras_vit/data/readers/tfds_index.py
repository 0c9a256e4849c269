"""Where each record file's index is kept: in the cache and, for all hosts, beside the files in a bucket."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import posixpath
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from tqdm import tqdm

from keras_vit._utils.extras import how_to_install
from keras_vit.storage.files import atomic_path, cache_folder
from keras_vit.storage.locks import run_once

# A file's record offsets, each record's number of labels, and those labels.
Index = dict[str, np.ndarray]

# Part of each index's name, so another version's files are never read.
_VERSION = 1
_SHARED_FOLDER = "keras_vit_index"


def filesystem(path: str) -> Any:
    """The fsspec file system that holds a local path or a URL."""
    try:
        return fsspec.filesystem(path.partition("://")[0] if "://" in path else "file")
    except ImportError as error:
        raise ImportError(
            f"{path} cannot be read ({error}); for gs://, {how_to_install('scale')}."
        ) from error


def indices_of(
    parts: Sequence[Any], stamps: Sequence[str], label_key: str, scan: Callable[[Any], Index], title: str
) -> list[Index]:
    """The index of each part's file. One process calls `scan` on those that have none; the others wait."""
    names = [_hash(f"{part.filename} {stamp} {label_key}") for part, stamp in zip(parts, stamps, strict=True)]
    folder = posixpath.dirname(parts[0].filename)
    indices = _Indices(dict(zip(names, parts, strict=True)), folder, scan, title)
    lock, task = f"{_hash(f'{folder} {label_key}')}.lock", f"index {title}"
    build = indices.build
    if indices.bucket:
        shared = f"{indices.shared}/{lock}"
        build = functools.partial(run_once, build, indices.fetch, shared, task, indices.bucket)
    run_once(build, indices.load, str(indices.cache / lock), task)
    return [indices.found[name] for name in names]


class _Indices:
    def __init__(self, parts: dict[str, Any], folder: str, scan: Callable[[Any], Index], title: str) -> None:
        self._parts, self._scan, self._title = parts, scan, title
        self.cache, self.shared = cache_folder() / "records", f"{folder}/{_SHARED_FOLDER}"
        self.bucket = filesystem(folder) if "://" in folder else None
        self.found: dict[str, Index] = {}

    def load(self) -> bool:
        """Take what the cache has, and say whether all are there now."""
        for name in self._missing():
            self._take(name, self._cached(name).read_bytes)
        return not self._missing()

    def fetch(self) -> bool:
        """The same from the bucket."""

        def one(name: str) -> None:
            assert self.bucket
            if self._take(name, functools.partial(self.bucket.cat_file, f"{self.shared}/{name}.npz")):
                self._keep(name)

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(one, self._missing()))
        return not self._missing()

    def build(self) -> None:
        refusals: list[Exception] = []

        def one(name: str) -> None:
            self.found[name] = self._scan(self._parts[name])
            content = self._keep(name)
            try:
                if self.bucket and not refusals:
                    self.bucket.pipe_file(f"{self.shared}/{name}.npz", content)
            except Exception as error:  # Each store's client has errors of its own.
                refusals.append(error)

        missing = self._missing()
        with ThreadPoolExecutor(8) as pool:
            list(tqdm(pool.map(one, missing), f"Indexing {self._title}", len(missing), unit="file", delay=2))
        if refusals:
            warnings.warn(
                f"The index of {self._title} cannot be shared in {self.shared} ({refusals[0]}), so every "
                "host reads all records to build its own. Open the data set once with write access.",
                stacklevel=2,
            )

    def _missing(self) -> list[str]:
        return [name for name in self._parts if name not in self.found]

    def _cached(self, name: str) -> Path:
        return self.cache / f"{name}.npz"

    def _take(self, name: str, read: Callable[[], bytes]) -> bool:
        # An index that is missing or damaged, in whatever way, costs time and nothing else.
        with contextlib.suppress(Exception), np.load(io.BytesIO(read())) as stored:
            self.found[name] = {key: stored[key] for key in ("offsets", "sizes", "labels")}
        return name in self.found

    def _keep(self, name: str) -> bytes:
        content, index = io.BytesIO(), self.found[name]
        np.savez(content, offsets=index["offsets"], sizes=index["sizes"], labels=index["labels"])
        with contextlib.suppress(OSError), atomic_path(self._cached(name)) as temporary:
            temporary.write_bytes(content.getvalue())
        return content.getvalue()


def _hash(key: str) -> str:
    return hashlib.sha256(os.fsencode(f"{_VERSION} {key}")).hexdigest()
