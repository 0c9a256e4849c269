"""Random access to the images and labels in TFDS's record files, without TensorFlow.

A TFRecord file has no index, and in neither format can labels be read apart from images. One pass
over each file collects both, and `tfds_index` keeps the result.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_vit.data.labels import SparseLabels
from keras_vit.data.readers.tfds_index import Index, filesystem, indices_of

# A TFRecord is its length, a checksum of that, its bytes and a checksum of those.
_HEAD, _TAIL = struct.Struct("<QI"), 4
_OPEN_FILES = 10_240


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
        self._files = filesystem(self._parts[0].filename)
        self._files.invalidate_cache()
        self._starts = [0, *itertools.accumulate(part.take for part in parts)]
        with ThreadPoolExecutor(32) as pool:
            self._stamps = list(pool.map(_stamp, (part.filename for part in parts)))
        indices = indices_of(self._parts, self._stamps, label_key, self._scan, title)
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
            try:
                record = _open_readers()(part.filename, self._stamps[number])[position]
            except RuntimeError as error:
                raise _damaged(part.filename, error) from error
        else:
            start, end = self._offsets[number][position : position + 2].tolist()
            record = self._files.cat_file(part.filename, start=start + _HEAD.size, end=end - _TAIL)
        if not (images := _features(record, part.filename)[self._image_key].bytes_list.value):
            raise _damaged(part.filename)
        return images[0]

    def name(self, index: int) -> str:
        return f"{self._title} #{index}"

    def signature(self, index: int) -> bytes:
        return self[index]

    def _scan(self, part: Any) -> Index:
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
        raise _damaged(filename) from error


def _damaged(filename: str, cause: object = "it holds a damaged record") -> OSError:
    return OSError(f"Cannot read {filename} ({cause}); copy it again, or prepare the data set again.")


def _stamp(filename: str) -> str:
    """Changes when a file is written again."""
    if "://" in filename:
        store = filesystem(filename)
        return f"{store.size(filename)} {store.modified(filename).timestamp()}"
    local = os.stat(filename)
    return f"{local.st_size} {local.st_mtime_ns}"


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
        raise _damaged(filename, error) from error


def _reader(filename: str, stamp: str = "") -> Any:
    import grain

    return grain.sources.ArrayRecordDataSource(filename)


@functools.cache
def _open_readers() -> Callable[[str, str], Any]:
    """`_reader`, keeping as many files open as the system allows: opening one costs forty reads."""
    import resource  # Like ArrayRecord, not on Windows.

    # The usual limit is 1,024, which is the number of ImageNet's files. macOS allows no more than this.
    soft, hard = (_OPEN_FILES if x < 0 else x for x in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < min(hard, _OPEN_FILES):
        with contextlib.suppress(OSError, ValueError):
            limits = min(hard, _OPEN_FILES), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            soft = limits[0]
    return functools.lru_cache(min(soft, _OPEN_FILES) // 2)(_reader)
