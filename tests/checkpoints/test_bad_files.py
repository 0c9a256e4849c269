"""Damaged, foreign and absurd files are refused, with the cause."""

import io
import json
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from keras_vit.checkpoints import CheckpointError, limits, read
from tests.checkpoints.samples import BIT, VIT, edit_json, npz_arrays, random_checkpoint, save_quietly

pytestmark = pytest.mark.one_backend

FORMATS = ["npz", "timm", "transformers"]


def saved(tmp_path, format, config=VIT):
    """The source to read, and the file of weights in it."""
    path = save_quietly(
        random_checkpoint(config), tmp_path / ("model.npz" if format == "npz" else "model"), format
    )
    return path, path if format == "npz" else path / "model.safetensors"


def tensors_in(file):
    return npz_arrays(file) if file.suffix == ".npz" else safetensors.numpy.load_file(file)


def rewrite(file, arrays):
    np.savez(file, **arrays) if file.suffix == ".npz" else safetensors.numpy.save_file(arrays, file)


@pytest.mark.parametrize("format", FORMATS)
def test_any_missing_or_misshapen_tensor_is_named(tmp_path, format):
    source, file = saved(tmp_path, format)
    arrays = tensors_in(file)
    for name, array in arrays.items():
        rewrite(file, {other: arrays[other] for other in arrays if other != name})
        with pytest.raises(CheckpointError) as error:
            read(source)
        assert name in str(error.value) and "missing" in str(error.value) and str(source) in str(error.value)

        rewrite(file, arrays | {name: np.concatenate([array, array], axis=-1)})
        with pytest.raises(CheckpointError, match="wrong shape"):
            read(source)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("config", [VIT, BIT], ids=["vit", "bit"])
def test_extra_transposed_and_integer_tensors_are_named(tmp_path, format, config):
    source, file = saved(tmp_path, format, config)
    arrays = tensors_in(file)
    name = next(name for name, array in arrays.items() if array.ndim > 1 and 5 in array.shape)
    for change, cause in [
        ({"layer_scale": np.ones(3, "float32")}, "unexpected: layer_scale"),
        ({name: arrays[name].T.copy()}, f"wrong shape: {name} is"),
        ({name: arrays[name].astype("int8")}, f"not floating-point: {name} is (int8|I8)"),
    ]:
        rewrite(file, arrays | change)
        with pytest.raises(CheckpointError, match=cause):
            read(source)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_truncated_files(tmp_path, format, kept):
    source, file = saved(tmp_path, format)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(CheckpointError, match=f"{file.name}: .* truncated"):
        read(source)


def test_a_flipped_bit_in_an_archive_fails_its_checksum(tmp_path):
    _, file = saved(tmp_path, "npz", BIT)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match="Bad CRC"):
        dict(read(file).arrays)


def test_a_file_replaced_during_a_load_is_not_mixed_in(tmp_path):
    source, _ = saved(tmp_path, "timm")
    checkpoint = read(source)
    save_quietly(random_checkpoint(VIT, seed=1), source, "timm")
    with pytest.raises(CheckpointError, match="changed while"):
        dict(checkpoint.arrays)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (b"<?xml version='1.0'?><Error><Code>NoSuchKey</Code></Error>", "XML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "git lfs pull"),
        (b"\xff\xd8\xff\xe0 a photo", "not a safetensors, .npz or PyTorch file"),
        (pickle.dumps({"a": 1}), "PyTorch did not write"),
        (struct.pack("<Q", 2**60) + b"{}", "bytes of header"),
        (
            struct.pack("<Q", 80)
            + b'{"a":{"dtype":"F32","shape":[1099511627776],"data_offsets":[0,4398046511104]}}'.ljust(80),
            "header",
        ),
    ],
    ids=["html", "xml", "lfs", "jpeg", "pickle", "long header", "huge tensor"],
)
def test_files_that_are_something_else(tmp_path, content, cause):
    (tmp_path / "weights.npz").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"weights.npz: .*{cause}"):
        read(tmp_path / "weights.npz")


def test_an_archive_of_other_arrays_or_of_objects(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=np.zeros(3))
    with pytest.raises(CheckpointError, match=r"\(x_train\) are not those of a ViT"):
        read(tmp_path / "data.npz")
    np.savez(tmp_path / "objects.npz", params=np.array({"a": 1}))
    with pytest.raises(CheckpointError, match="pickled objects"):
        read(tmp_path / "objects.npz")


def _npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def test_archives_that_claim_absurd_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", limits.MIB)
    path = tmp_path / "absurd.npz"

    def refused(members, cause, edit=lambda data: data):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        path.write_bytes(edit(path.read_bytes()))
        with pytest.raises(CheckpointError, match=cause):
            read(path)

    def claim_4_gigabytes(data):
        size = data.index(b"PK\x01\x02") + 24
        return data[:size] + struct.pack("<I", 2**32 - 2) + data[size + 4 :]

    refused({"cls.npy": _npy_header((2**40, 2**20))}, "claims the shape")
    refused({"cls.npy": _npy_header((0,))}, "claims 4,294,967,294 bytes", claim_4_gigabytes)
    refused({f"{index}{'x' * 60_000}": b"" for index in range(80)}, "bytes of zip directory")
    refused({"model/data.pkl": b"N" * (limits.PICKLE_BYTES + 1)}, "bytes of pickle")
    refused({"Transformer/encoderblock/a.npy": _npy_header((10**12, 0))}, "1,000,000,000,000 tensors")


@pytest.mark.parametrize(
    ("format", "config", "changes", "cause"),
    [
        ("transformers", VIT, dict(num_hidden_layers=10**6), "claims 1,000,000 layers"),
        ("transformers", VIT, dict(image_size=2**20), "pixels on a side"),
        ("transformers", VIT, dict(num_channels=10**9), "input channels"),
        ("transformers", VIT, dict(id2label=None, num_labels=10**12), "wrong shape: classifier"),
        ("transformers", VIT, dict(hidden_size="768"), "hidden_size='768', and it must be a whole number"),
        ("transformers", VIT, dict(model_type="swin"), "a 'swin' model"),
        ("transformers", BIT, dict(depths=[10**6, 1]), "ResNet units"),
        ("timm", VIT, dict(model_args={"depth": 10**6, "num_heads": 3}), "claims 1,000,000 layers"),
        ("timm", VIT, dict(architecture="resnet50"), "timm's 'resnet50'"),
        ("timm", VIT, dict(architecture="beit3_base_patch16_224"), "timm's 'beit3_base_patch16_224'"),
    ],
)
def test_configs_that_are_absurd_or_foreign(tmp_path, format, config, changes, cause):
    source, _ = saved(tmp_path, format, config)
    edit_json(source / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        read(source)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[" * 10**6, "not valid JSON"),
        ("[]", "JSON object"),
        (" " * (limits.JSON_BYTES + 1), "bytes of JSON"),
    ],
    ids=["cut", "deep", "list", "long"],
)
def test_configs_that_are_not_json(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"config.json: .*{cause}"):
        read(tmp_path)


def test_shards_must_be_present_distinct_and_in_the_folder(tmp_path):
    source, file = saved(tmp_path, "transformers")
    for name in ("a.safetensors", "b.safetensors"):
        (source / name).write_bytes(file.read_bytes())
    file.rename(tmp_path / "outside.safetensors")
    for shards, cause in [
        (["a.safetensors", "c.safetensors"], "shard c.safetensors is missing"),
        (["a.safetensors", "b.safetensors"], "two of its shards"),
        (["../outside.safetensors"], "files beside it"),
    ]:
        (source / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {s: s for s in shards}})
        )
        with pytest.raises(CheckpointError, match=cause):
            read(source)


@pytest.mark.parametrize(
    ("kind", "name"), [("zip", "zip"), ("tar", "tar"), ("gztar", "gzip"), ("bztar", "bzip2"), ("xztar", "xz")]
)
def test_an_archive_is_called_one(tmp_path, kind, name):
    source, _ = saved(tmp_path, "transformers")
    with pytest.raises(CheckpointError, match=f"it is a {name} archive.*unpack it"):
        read(shutil.make_archive(source, kind, tmp_path, "model"))


def test_a_data_sets_zip_is_called_an_archive_whatever_its_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for index in range(limits.TENSORS + 1):
            archive.writestr(f"cats/{index}.jpg", b"")
    with pytest.raises(CheckpointError, match="it is a zip archive"):
        read(tmp_path / "photos.zip")


def test_folders_of_training_runs_get_their_cause(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(CheckpointError, match="one checkpoint in it: checkpoint-500"):
        read(tmp_path)
    stopped = Path(__file__).parents[1] / "compatibility/format_1/stopped_run"
    with pytest.raises(CheckpointError, match="a training run that has not finished"):
        read(stopped)
    with pytest.raises(CheckpointError, match="from which a training run continues"):
        read(next(stopped.glob("checkpoints/*.npz")))


def test_paths_that_hold_no_checkpoint(tmp_path):
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        read(tmp_path)
    for missing in ("", "weights/model.npz", "a/b/c", tmp_path / "gone"):
        with pytest.raises(FileNotFoundError, match="no file or folder"):
            read(missing)
