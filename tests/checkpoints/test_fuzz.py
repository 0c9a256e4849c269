"""Seeded mutations of valid files: each is read, or refused with a `CheckpointError`.

Set KERAS_VIT_FUZZ_ROUNDS for a longer run.
"""

import argparse
import dataclasses
import json
import os
import random
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from keras_vit.checkpoints import CheckpointError, read
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.containers.tensor import FLOATS
from tests.checkpoints.samples import (
    BIT,
    HYBRID,
    VIT,
    as_big_vision,
    npz_arrays,
    random_checkpoint,
    save_quietly,
    scanned,
)

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore")]

ROUNDS = int(os.environ.get("KERAS_VIT_FUZZ_ROUNDS", 400))
ARRAYS = {"a": np.arange(6, dtype="float32").reshape(2, 3), "b": np.ones(4, "float16")}
ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 2**31, 10**400, 0.5, -0.5, 1e308, 1e-320, float("nan"), "", "x"),
    *([], [0], [1, 2], [[1]], [3, 8, 8], [1e308] * 3, {}, {"0": 1}),
]
UNWRITTEN_KEYS = [
    *("num_labels", "width_factor", "labels", "label_descriptions", "global_pool", "fc_norm"),
    *("init_values", "problem_type", "crop_pct", "longest_edge", "do_resize"),
    *("no_embed_class", "img_size", "crop_size", "do_center_crop", "shortest_edge"),
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, length = rng.randrange(len(data)), rng.choice([1, 1, 1, 2, 4, 8])
        elsewhere = rng.randrange(len(data))
        data[start : start + length] = rng.choice(
            [
                rng.randbytes(length),
                b"\xff" * length,
                bytes(length),
                b"9" * length,
                data[elsewhere:][:length],
                b"",
            ]
        )
    return bytes(data)


def _torch_file(zipped):
    def write(path):
        torch = pytest.importorskip("torch")
        state = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
        beside = {"args": argparse.Namespace(seen={1}, best=np.float32(1)), "norm": torch.nn.LayerNorm(1)}
        torch.save(state | {"view": state["a"].T[1:]} | beside, path, _use_new_zipfile_serialization=zipped)

    return write


WRITERS = {
    "npz": lambda path: np.savez(path, **ARRAYS),
    "compressed npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path),
    "torch zip": _torch_file(True),
    "torch stream": _torch_file(False),
}


def _count_refusals(attempts):
    """Any other exception fails the test. So does a message that would not fit on one line."""
    refused = 0
    for attempt in attempts:
        try:
            attempt()
        except CheckpointError as error:
            assert "\n" not in str(error) and len(str(error)) < 2000
            refused += 1
    return refused


def _read_everything(path):
    for tensor in open_container(path).tensors.values():
        if tensor.dtype in FLOATS and tensor.shape and tensor.size:
            assert tensor.read().shape == tensor.shape


@pytest.mark.parametrize(
    ("kind", "inside"), [*((kind, False) for kind in WRITERS), ("npz", True), ("torch zip", True)]
)
def test_bytes(tmp_path, kind, inside):
    """With `inside`, a member changes and the zip around it stays valid, so the change reaches its parser."""
    path, rng = tmp_path / "weights.npz", random.Random(0)
    WRITERS[kind](path)
    original = path.read_bytes()
    if inside:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}

    def attempt():
        if inside:
            with zipfile.ZipFile(path, "w") as archive:
                for index, (name, data) in enumerate(members.items()):
                    archive.writestr(name, data if index else mutated(data, rng))
        else:
            path.write_bytes(mutated(original, rng))
        _read_everything(path)

    assert 0 < _count_refusals([attempt] * ROUNDS) < ROUNDS


def _objects(value):
    yield value
    for child in value.values():
        if isinstance(child, dict) and child:
            yield from _objects(child)


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("config", [VIT, dataclasses.replace(BIT, units=(3,))], ids=["vit", "bit"])
def test_configs(tmp_path, format, config):
    save_quietly(random_checkpoint(config, class_names=tuple("abcde")), tmp_path, format)
    originals, rng = {path: path.read_text() for path in sorted(tmp_path.glob("*.json"))}, random.Random(0)

    def attempt():
        documents = {path: json.loads(text) for path, text in originals.items()}
        for _ in range(rng.choice([1, 1, 2])):
            target = rng.choice([found for document in documents.values() for found in _objects(document)])
            target[rng.choice([*target, *UNWRITTEN_KEYS])] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
        for path, document in documents.items():
            path.write_text(json.dumps(document))
        read(tmp_path)

    assert 0 < _count_refusals([attempt] * (ROUNDS // 2)) < ROUNDS // 2


@pytest.mark.parametrize("layout", ["original", "big_vision", "hybrid", "bit", "timm", "transformers"])
def test_inference_from_odd_shapes(tmp_path, layout):
    rng, bare = random.Random(0), tmp_path / "bare" / "weights.npz"
    config = {
        "hybrid": dataclasses.replace(HYBRID, depth=1, stem=dataclasses.replace(HYBRID.stem, units=(1,))),
        "bit": dataclasses.replace(BIT, units=(1,)),
    }.get(layout, dataclasses.replace(VIT, depth=1, width=192))
    if layout in ("timm", "transformers"):
        arrays = safetensors.numpy.load_file(
            save_quietly(random_checkpoint(config), tmp_path / "a", layout) / "model.safetensors"
        )
    else:
        arrays = npz_arrays(save_quietly(random_checkpoint(config), tmp_path / "a.npz", "npz"))
    if layout == "big_vision":
        arrays = scanned(as_big_vision(arrays))
    bare.parent.mkdir()

    def attempt():
        changed = dict(arrays)
        for name in rng.sample(sorted(arrays), rng.choice([1, 1, 2])):
            changed[name] = np.zeros(
                [rng.choice([0, 1, 2, 3, 32]) for _ in range(rng.randrange(5))], "float32"
            )
        safetensors.numpy.save_file(changed, bare)
        dict(read(bare).arrays)

    assert _count_refusals([attempt] * (ROUNDS // 4)) > 0
