"""Random access to the images and labels in TFDS's record files, without TensorFlow.

A TFRecord file has no index, and in neither format can labels be read apart from images. One pass
over each file collects both, and the result is cached.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import itertools
import os
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec
import numpy as np
from tqdm import tqdm

from keras_vit.data.labels import SparseLabels
from keras_vit.extras import how_to_install
from keras_vit.files import atomic_path, cache_folder

# Part of each cache file's name, so another version's files are never read.
_INDEX_VERSION = 1
# A TFRecord is its length, a checksum of that, its bytes and a checksum of those.
_HEAD, _TAIL = struct.Struct("<QI"), 4


class RecordStore:
    """The encoded images of one TFDS split. `parts` are its file instructions: filename, skip and take.

    The labels are the feature `label_key`, or what `derive` makes of a record's features. `label_key` then
    only names that rule in the cache.
    """

    def __init__(
        self,
        title: str,
        parts: Sequence[Any],
        file_format: str,
        image_key: str,
        label_key: str,
        derive: Callable[[Any], Iterable[int]] | None = None,
    ) -> None:
        self._title, self._parts, self._format = title, list(parts), file_format
        self._image_key, self._label_key, self._derive = image_key, label_key, derive
        self.remote = "://" in self._parts[0].filename
        self._starts = [0, *itertools.accumulate(part.take for part in parts)]
        with ThreadPoolExecutor(8) as pool:
            indexed = pool.map(self._index, parts)
            indices = list(tqdm(indexed, f"Indexing {title}", len(parts), unit="file", delay=2))
        self._offsets = [index["offsets"] for index in indices]
        labels = [
            SparseLabels.of_sizes(index["sizes"], index["labels"]).take(
                np.arange(part.skip, part.skip + part.take)
            )
            for index, part in zip(indices, parts, strict=True)
        ]
        self.labels = SparseLabels.of_sizes(
            np.concatenate([part.sizes() for part in labels]),
            np.concatenate([part.values for part in labels]),
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> bytes:
        number = bisect.bisect_right(self._starts, index) - 1
        part = self._parts[number]
        position = part.skip + index - self._starts[number]
        if self._format == "array_record":
            opened = _remote_reader if "://" in part.filename else _local_reader
            record = opened(part.filename, self._stamps[number])[position]
        else:
            start, end = self._offsets[number][position : position + 2].tolist()
            record = filesystem(part.filename).cat_file(part.filename, start + _HEAD.size, end - _TAIL)
        return _features(record, part.filename)[self._image_key].bytes_list.value[0]

    def name(self, index: int) -> str:
        return f"{self._title} #{index}"

    def signature(self, index: int) -> bytes:
        return self[index]

    @functools.cached_property
    def _stamps(self) -> list[str]:
        return [_stamp(part.filename) for part in self._parts]

    def _index(self, part: Any) -> dict[str, np.ndarray]:
        key = f"{_INDEX_VERSION} {part.filename} {_stamp(part.filename)} {self._label_key}"
        path = cache_folder() / "records" / f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.npz"
        # A cache that is missing, damaged or read-only costs time and nothing else.
        with (
            contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile),
            np.load(path) as stored,
        ):
            return {name: stored[name] for name in ("offsets", "sizes", "labels")}
        index = self._scan(part)
        with contextlib.suppress(OSError), atomic_path(path) as temporary:
            np.savez(temporary, offsets=index["offsets"], sizes=index["sizes"], labels=index["labels"])
        return index

    def _scan(self, part: Any) -> dict[str, np.ndarray]:
        offsets, sizes = [0], []
        labels: list[int] = []
        read = _array_records if self._format == "array_record" else _tf_records
        for record in read(part.filename):
            features = _features(record, part.filename)
            found = dict.fromkeys(
                self._derive(features) if self._derive else features[self._label_key].int64_list.value
            )
            offsets.append(offsets[-1] + _HEAD.size + len(record) + _TAIL)
            sizes.append(len(found))
            labels.extend(found)
        if len(sizes) != part.examples_in_shard:
            raise OSError(
                f"{part.filename} holds {len(sizes):,} whole records where {part.examples_in_shard:,} were "
                "written; copy it again, or prepare the data set again."
            )
        return {"offsets": np.array(offsets), "sizes": np.array(sizes), "labels": np.array(labels, np.int64)}


def _features(record: bytes, filename: str) -> Any:
    # TFDS's own copy of the schema: its `deserialize` would import TensorFlow.
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        return tf_example_pb2.Example.FromString(record).features.feature
    except DecodeError as error:
        raise OSError(f"{filename} holds a damaged record; prepare the data set again.") from error


def _stamp(filename: str) -> str:
    """Changes when a file is written again."""
    if "://" in filename:
        store = filesystem(filename)
        return f"{store.size(filename)} {store.modified(filename).timestamp()}"
    local = os.stat(filename)
    return f"{local.st_size} {local.st_mtime_ns}"


def filesystem(path: str) -> Any:
    """The fsspec file system that holds a local path or a URL."""
    protocol = path.partition("://")[0] if "://" in path else "file"
    try:
        return fsspec.filesystem(protocol)
    except ImportError as error:
        raise ImportError(
            f"{path} cannot be read ({error}); for gs://, {how_to_install('scale')}."
        ) from error


def _tf_records(filename: str) -> Iterator[bytes]:
    size = int(_stamp(filename).split()[0])
    with filesystem(filename).open(filename, "rb") as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, _ = _HEAD.unpack(head)
            if file.tell() + length + _TAIL > size:
                return
            yield file.read(length + _TAIL)[:length]


def _array_records(filename: str) -> Iterator[bytes]:
    try:
        source = _reader(filename)
        for start in range(0, len(source), 64):
            yield from source.__getitems__(range(start, min(start + 64, len(source))))
    except RuntimeError as error:
        raise OSError(
            f"Cannot read {filename} ({error}); copy it again, or prepare the data set again."
        ) from error


def _reader(filename: str, stamp: str = "") -> Any:
    import grain

    return grain.sources.ArrayRecordDataSource(filename)


# ImageNet has 1,024 files, which is the usual limit on open ones. Remote files are slow to open again.
_local_reader, _remote_reader = functools.lru_cache(256)(_reader), functools.lru_cache(4096)(_reader)
