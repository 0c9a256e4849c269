"""An object store in memory that counts its requests and can be slow, and record files to put in it."""

import collections
import io
import struct
import time
from types import SimpleNamespace

import fsspec
import numpy as np
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from keras_vit.data import Dataset
from keras_vit.data.readers.tfds_records import RecordStore


class Bucket(MemoryFileSystem):
    """`standin://`. `before_read` runs in each request for a record, and `scans` counts whole reads."""

    protocol = "standin"

    @classmethod
    def empty(cls, latency=0.0):
        cls.store, cls.pseudo_dirs, cls.scans = {}, [""], collections.Counter()
        cls.before_read, cls.read_only = staticmethod(lambda: time.sleep(latency)), False
        fsspec.register_implementation(cls.protocol, cls, clobber=True)
        return cls()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).split("://")[-1])

    def cat_file(self, path, start=None, end=None, **_):
        if start is not None:
            self.before_read()
        if (file := self.store.get(self._strip_protocol(path))) is None:
            raise FileNotFoundError(path)
        return bytes(file.getbuffer()[start:end])

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            self.scans[path] += "tfrecord" in path
            return io.BytesIO(self.cat_file(path))
        if self.read_only:
            raise PermissionError("403 Forbidden")
        return super()._open(path, mode, **options)


def examples(count, side=32):
    """TFDS's records of small random PNGs. Image `i` has the label `i % 10`."""
    from tensorflow_datasets.proto import tf_example_pb2

    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (count, side, side, 3), "uint8")
    ):
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        example = tf_example_pb2.Example()
        example.features.feature["image"].bytes_list.value.append(png.getvalue())
        example.features.feature["label"].int64_list.value.append(index % 10)
        yield example.SerializeToString()


def write_shards(folder, records, shards, file_format="tfrecord"):
    """Write equal shards, and return a function that opens them as a data set."""
    records, parts = list(records), []
    size = len(records) // shards
    for shard in range(shards):
        name, own = f"{folder}/set-train.{file_format}-{shard:05}", records[shard * size : (shard + 1) * size]
        if file_format == "tfrecord":
            with fsspec.open(name, "wb") as file:
                file.write(b"".join(struct.pack("<QI", len(x), 0) + x + bytes(4) for x in own))
        else:
            from array_record.python.array_record_module import ArrayRecordWriter

            writer = ArrayRecordWriter(name, "group_size:1")
            for record in own:
                writer.write(record)
            writer.close()
        parts.append(SimpleNamespace(filename=name, skip=0, take=size, examples_in_shard=size))

    def open_dataset():
        store = RecordStore("set/train", parts, file_format, "image", "label")
        return Dataset(store, store.labels, list("abcdefghij"))

    return open_dataset
