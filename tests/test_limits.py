"""Files from elsewhere cost little before they are refused, run no code and write nowhere else."""

import json
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import keras
import pytest

import keras_vit as kv
from tests.checkpoints.samples import VIT, edit_json, random_checkpoint, save_quietly
from tests.compatibility import stored
from tests.systems import needs_links

pytestmark = pytest.mark.one_backend

STORED = Path(stored.__file__).with_name("format_1")

CAPPED = """
import re, resource, sys, time
import keras_vit as kv
size = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        (kv.load_image if path.endswith(".png") else kv.load_pretrained)(path)
    except ValueError as error:
        print(error)
"""


def with_layers(path, change):
    """The stored ViT, with `change` applied to the list of layers in its config."""
    with zipfile.ZipFile(STORED / "vit.keras") as old, zipfile.ZipFile(path, "w") as new:
        config = json.loads(old.read("config.json"))
        change(config["config"]["layers"])
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    return path


def huge_png(path, side):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(2**22))) + chunk(b"IEND", b"")
    )
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_absurd_files_are_refused_within_256_mib_and_ten_seconds(tmp_path):
    deep = save_quietly(random_checkpoint(VIT), tmp_path / "deep", "transformers")
    edit_json(deep / "config.json", num_hidden_layers=10**6)
    (header := tmp_path / "header.safetensors").write_bytes(struct.pack("<Q", 2**31) + b'{"a":' + bytes(100))
    files = {
        huge_png(tmp_path / "huge.png", 50_000): "more than 178,956,970 pixels",
        deep: "1,000,000 layers",
        with_layers(
            tmp_path / "head.keras", lambda layers: named(layers, "head").update(classes=10**9)
        ): "weights in",
        header: "header.safetensors",
        with_layers(
            tmp_path / "long.keras", lambda layers: layers.extend(layers[-1:] * 5000)
        ): "limit is 4,096",
        with_layers(
            tmp_path / "wide.keras", lambda layers: named(layers, "block_0").update(mlp_width=10**9)
        ): "weights in",
        with_layers(
            tmp_path / "large.keras",
            lambda layers: named(layers, "preprocessor")["metadata"]["config"].update(
                image_size=[4096, 4096]
            ),
        ): "1,048,576 patches",
    }
    done = subprocess.run([sys.executable, "-c", CAPPED, *map(str, files)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (path, cause) in zip(done.stdout.splitlines(), files.items(), strict=True):
        assert path.name in line and cause in line


def named(layers, name):
    return next(layer["config"] for layer in layers if layer["name"] == name)


@pytest.mark.oldest_keras
def test_a_keras_file_with_python_in_it_is_refused(tmp_path):
    layer = keras.layers.Lambda(lambda x: [open("ran", "w").close(), x][1], output_shape=(1,))
    keras.Sequential([keras.Input((1,)), layer]).save(tmp_path / "code.keras")
    with pytest.raises(ValueError, match=r"code\.keras cannot be loaded.*Lambda"):
        kv.load_pretrained(tmp_path / "code.keras")


@pytest.mark.parametrize(
    "named_object",
    [
        {"module": "keras.utils", "class_name": "function", "config": "plot_model"},
        {"module": "keras", "class_name": "function", "config": "utils.plot_model"},
        {"module": "keras.callbacks", "class_name": "CSVLogger", "config": {"filename": "log.csv"}},
    ],
)
def test_a_keras_file_may_name_only_parts_of_a_model(tmp_path, named_object):
    path = with_layers(
        tmp_path / "a.keras", lambda layers: layers[-1]["config"].update(activation=named_object)
    )
    with pytest.raises(ValueError, match="no part of a model"):
        kv.load_pretrained(path)


def test_a_member_named_like_a_path_stays_in_its_archive(tmp_path):
    path = shutil.copy(STORED / "vit.keras", tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        for name in (f"{tmp_path}/escaped", f"assets/{'../' * 20}{tmp_path}/escaped"):
            archive.writestr(name, "x")
    with pytest.warns(UserWarning, match="Skipping invalid path"):
        kv.load_pretrained(path)
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("name", ["checkpoints", "tensorboard", ".lock", "log.csv", "model.keras"])
@needs_links
def test_a_run_folder_cannot_link_its_writes_elsewhere(tmp_path, name):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "00000001.npz").write_text("mine")
    (run := tmp_path / "run").mkdir()
    (run / name).symlink_to(elsewhere / "00000001.npz" if "." in name else elsewhere)
    with pytest.raises(ValueError, match="leads out of the run folder"):
        stored.train(STORED / "vit.keras", run)
    assert [(path.name, path.read_text()) for path in elsewhere.iterdir()] == [("00000001.npz", "mine")]


@needs_links
def test_nor_can_a_study(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/dtd").symlink_to(tmp_path)
    with stored.ledger(tmp_path / "study") as results, pytest.raises(ValueError, match="leads out"):
        results.result("dtd/seed_0", lambda _: 1)
