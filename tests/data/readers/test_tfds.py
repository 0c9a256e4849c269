"""Real TFDS data sets, written by TFDS from local images. Nothing here is downloaded."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from keras_vit.data import InputSpec, from_arrays, from_tfds, load_image, open_source, training_batches
from keras_vit.data.readers import tfds_records
from tests.systems import RECORD_FORMATS

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def builder_class(tfds, dataset_name, features, splits):
    class Local(tfds.core.GeneratorBasedBuilder):
        name = dataset_name
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    return Local


def prepared(tfds, name, features, splits, data_dir, file_format):
    if file_format == "tfrecord":
        pytest.importorskip("tensorflow", reason="TFDS writes TFRecord files through TensorFlow")
    with tfds.core.registered.skip_registration():
        builder = builder_class(tfds, name, features, splits)(data_dir=data_dir, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    )
    return builder


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture(scope="module", params=RECORD_FORMATS)
def cifar(request, tfds, shared_data, tmp_path_factory):
    """120 CIFAR-10 images under CIFAR-10's name, as an older release of TFDS would have left them."""
    stored = np.load(shared_data / "cifar10.npz")
    rows = [
        dict(image=png(x), label=int(y))
        for x, y in zip(stored["x_test"][:120], stored["y_test"], strict=False)
    ]
    features = dict(
        image=tfds.features.Image(shape=(32, 32, 3)),
        label=tfds.features.ClassLabel(names=stored["class_names"].tolist()),
    )
    splits = dict(train=rows[:100], test=rows[100:], secret=[dict(rows[0], label=-1)] * 3)
    return prepared(tfds, "cifar10", features, splits, tmp_path_factory.mktemp("tfds"), request.param)


def read_by_tfds(tfds, builder, split):
    if builder.info.file_format.value == "array_record":
        source = builder.as_data_source(split)
        rows = [source[index] for index in range(len(source))]
    else:
        in_order = tfds.ReadConfig(interleave_cycle_length=1)
        rows = list(builder.as_dataset(split, read_config=in_order).as_numpy_iterator())
    return from_arrays(
        [row["image"] for row in rows],
        [row["label"] for row in rows],
        class_names=builder.info.features["label"].names,
    )


def assert_equal(ours, theirs):
    assert (ours.class_names, ours.labels.tolist()) == (theirs.class_names, theirs.labels.tolist())
    assert all((ours.image(index) == theirs.image(index)).all() for index in range(len(theirs)))


@pytest.mark.parametrize(
    ("options", "splits"),
    [
        (dict(validation="test"), ("train", "test")),
        (dict(validation="sweep"), ("train[:98%]", "train[98%:]")),
        (dict(split="train[25:70]", validation="train[:3]+test[5:]"), ("train[25:70]", "train[:3]+test[5:]")),
    ],
)
def test_splits_equal_what_tfds_reads(tfds, cifar, options, splits):
    pair = from_tfds("cifar10", data_dir=cifar.data_dir_root, download=False, **options)
    for ours, split in zip(pair, splits, strict=True):
        assert_equal(ours, read_by_tfds(tfds, cifar, split))


def test_training_on_records_equals_training_on_their_pixels(tfds, cifar):
    ours, theirs = (
        next(
            iter(training_batches(data, InputSpec(16), batch_size=32, start_step=3, shard=(1, 2), workers=4))
        )
        for data in (from_tfds(cifar.data_dir), read_by_tfds(tfds, cifar, "train"))
    )
    assert all((left == right).all() for left, right in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("cifar", ["tfrecord"], indirect=True)
def test_reading_needs_no_tensorflow(cifar, tmp_path):
    # The working folder comes first on the script's path, so this hides the real package.
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError('tensorflow')")
    script = "import sys, keras_vit.data as d; print(d.from_tfds(sys.argv[1]).image(99).shape)"
    done = subprocess.run(
        [sys.executable, "-c", script, cifar.data_dir], capture_output=True, text=True, timeout=300
    )
    assert done.stdout == "(32, 32, 3)\n", done.stderr


def test_a_command_gets_the_papers_test_split(cifar):
    for pair in (
        open_source(cifar.data_dir, 0.5),
        open_source("cifar10", data_dir=cifar.data_dir_root, download=False),
    ):
        assert [len(side) for side in pair] == [100, 20]
    assert from_tfds(cifar.data_dir, validation=0.2)[1].class_counts().tolist() == [2] * 10


def test_imagenet_is_scored_on_its_validation_split(tfds, tmp_path):
    row = dict(image=png(np.zeros((2, 2, 3), np.uint8)), label=0)
    features = dict(image=tfds.features.Image(), label=tfds.features.ClassLabel(num_classes=2))
    splits = dict(train=[row] * 200, validation=[row] * 4, test=[dict(row, label=-1)] * 3)
    folder = prepared(tfds, "imagenet2012", features, splits, tmp_path, "tfrecord").data_dir
    assert [len(side) for side in open_source(folder)] == [200, 4]
    assert [len(side) for side in open_source(folder, "sweep")] == [198, 2]


def test_class_names_reorder_or_rename(cifar):
    data = from_tfds(cifar.data_dir)
    assert (from_tfds(cifar.data_dir, class_names=data.class_names[::-1]).labels == 9 - data.labels).all()
    assert (from_tfds(cifar.data_dir, class_names=list("abcdefghij")).labels == data.labels).all()
    with pytest.raises(ValueError, match="'truck' have no class"):
        from_tfds(cifar.data_dir, class_names=[*data.class_names[:9], "lorry"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(split="secret"), "secret #0 has the label -1"),
        (dict(split="val"), "no split 'val'; use .*'train'"),
        (dict(label_key="kind"), "pass one of 'label'"),
    ],
)
def test_bad_requests_are_explained(cifar, options, message):
    with pytest.raises(ValueError, match=message):
        from_tfds(cifar.data_dir, **options)


def test_files_are_scanned_once_and_again_when_they_change(cifar, cache, tmp_path, monkeypatch):
    folder = shutil.copytree(cifar.data_dir, tmp_path / "copy")
    scans, scan = [], tfds_records.RecordStore._scan
    monkeypatch.setattr(
        tfds_records.RecordStore, "_scan", lambda self, part: scans.append(part) or scan(self, part)
    )
    fingerprint = from_tfds(folder).fingerprint()
    assert from_tfds(folder).fingerprint() == fingerprint and len(scans) == 3
    next(cache.rglob("*.npz")).write_bytes(b"PK\x03\x04 cut short")
    assert from_tfds(folder).fingerprint() == fingerprint and len(scans) == 4
    shard = next(folder.glob("*-train.*-00001-*"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 3])
    with pytest.raises(OSError, match=shard.name):
        from_tfds(folder)


def test_a_multi_label_set_of_photos_is_prepared_on_first_use(tfds, shared_data, tmp_path, capsys):
    photos = sorted((shared_data / "imagenet").iterdir())[:3]
    labels = [[0, 21_842], [], [7]]
    features = dict(
        photo=tfds.features.Image(),
        objects=tfds.features.Sequence(dict(kind=tfds.features.ClassLabel(num_classes=21_843))),
    )
    rows = [
        dict(photo=str(photo), objects=dict(kind=kinds)) for photo, kinds in zip(photos, labels, strict=True)
    ]
    builder_class(tfds, "local_photos", features, dict(train=rows))
    with pytest.raises(FileNotFoundError, match="download=True"):
        from_tfds("local_photos", data_dir=tmp_path, download=False)
    data = from_tfds("local_photos", data_dir=tmp_path)
    assert data.multi_label and len(data.class_names) == 21_843 and not capsys.readouterr().out
    found = {data.image(i).tobytes(): np.flatnonzero(data.targets([i])).tolist() for i in range(len(data))}
    assert [found[load_image(photo).tobytes()] for photo in photos] == labels


def test_an_unknown_name_is_explained(tfds, tmp_path):
    with pytest.raises(FileNotFoundError, match="'my_fotos' is no folder, CSV file or TFDS data set"):
        open_source("my_fotos", data_dir=tmp_path, download=False)


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ImportError, match=r"\.\[tfds]"):
        open_source("cifar10")
