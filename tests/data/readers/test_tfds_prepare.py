"""Preparing, with builders of local images and a bucket in memory. Nothing here is downloaded."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import keras
import numpy as np
import pytest

from keras_vit.data import from_tfds
from keras_vit.storage import locks
from tests.stand_in_bucket import Bucket
from tests.systems import RECORDS

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.5)


@pytest.fixture(scope="module")
def shades(tfds):
    """The builder of "shades", which calls its `on_prepare` each time that it makes the images."""

    class Shades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = dict(image=tfds.features.Image(), label=tfds.features.ClassLabel(num_classes=6))
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            type(self).on_prepare()
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate(dict(image=np.full((2, 2, 3), n, np.uint8), label=n) for n in range(6))

    return Shades


@pytest.fixture
def preparations(shades):
    calls = []
    shades.on_prepare = lambda: (calls.append(1), time.sleep(0.5))
    return calls


def assert_whole(data):
    assert sorted(data.labels) == list(range(6))
    assert [data.image(index)[0, 0, 0] for index in range(6)] == data.labels.tolist()


def open_three_at_once(data_dir):
    with ThreadPoolExecutor(3) as pool:
        for data in pool.map(lambda _: from_tfds("shades", data_dir=data_dir), range(3)):
            assert_whole(data)


def test_of_several_callers_one_prepares(preparations, tmp_path, capsys):
    open_three_at_once(tmp_path)
    assert len(preparations) == 1 and list(tmp_path.glob(f"shades/1.0.0/*.{RECORDS}-*"))
    assert "Waiting for another process to prepare 'shades'" in capsys.readouterr().err


def test_without_array_record_as_on_windows_and_macos(preparations, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.setitem(sys.modules, "array_record", None)
    assert_whole(from_tfds("shades", data_dir=tmp_path))
    assert list(tmp_path.glob("shades/1.0.0/*.tfrecord-*"))


def test_after_a_failure_the_next_caller_prepares(shades, tmp_path):
    shades.on_prepare = lambda: 1 / 0
    with pytest.raises(OSError, match="could not prepare 'shades'"):
        from_tfds("shades", data_dir=tmp_path)
    shades.on_prepare = lambda: None
    assert_whole(from_tfds("shades", data_dir=tmp_path))


def test_a_bucket_is_prepared_once_as_tfrecord_even_after_a_kill(preparations, tmp_path, monkeypatch):
    tf = pytest.importorskip("tensorflow")
    # TFDS knows only a few schemes, so the stand-in takes the place of one, for TensorFlow's writer too.
    bucket, writer = Bucket.empty(), tf.io.TFRecordWriter
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr("etils.epath.backend._FileSystemSpecBackend.fs", lambda *_: bucket)
    monkeypatch.setattr(fsspec, "filesystem", lambda _: bucket)

    class Uploading(writer):
        def __init__(self, path):
            super().__init__(str(tmp_path / "shard"))
            self.target = path

        def __exit__(self, *_):
            self.close()
            bucket.pipe_file(self.target, (tmp_path / "shard").read_bytes())

    monkeypatch.setattr(tf.io, "TFRecordWriter", Uploading)
    bucket.pipe_file("bucket/.shades.lock", b"process 1 on a host that died\nx\n0\n")
    open_three_at_once("az://bucket")
    assert len(preparations) == 1 and bucket.glob("bucket/shades/1.0.0/*.tfrecord-*")
    assert not bucket.exists("bucket/.shades.lock")


def test_a_copy_that_tfds_hosts_is_taken_as_it_is(tfds, shades, preparations, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    shades(data_dir=tmp_path / "hosted", file_format="tfrecord").download_and_prepare()

    def download(dataset_name, local_dataset_dir):
        for file in (tmp_path / "hosted" / dataset_name).iterdir():
            Path(local_dataset_dir, file.name).write_bytes(file.read_bytes())

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "is_dataset_on_gcs", lambda name: name == "shades/1.0.0")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "download_gcs_dataset", download)
    assert_whole(from_tfds("shades", data_dir=tmp_path / "own"))
    assert len(preparations) == 1


@pytest.mark.parametrize(("backend", "hidden"), [("jax", True), ("torch", True), ("tensorflow", False)])
def test_tensorflow_prepares_without_another_backends_gpus(shades, backend, hidden, tmp_path, monkeypatch):
    tf = pytest.importorskip("tensorflow")
    calls, seen, visible = [], [], os.environ.get("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(keras.backend, "backend", lambda: backend)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *arguments: calls.append(arguments))
    shades.on_prepare = lambda: seen.append(([], "GPU") in calls)
    from_tfds("shades", data_dir=tmp_path)
    assert seen == [hidden] and os.environ.get("CUDA_VISIBLE_DEVICES") == visible
