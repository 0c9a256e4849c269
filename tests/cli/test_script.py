"""What `examples/train_tpu.py` and the training commands choose and say, on stand-ins for a device."""

import json
import runpy
import sys
from pathlib import Path

import grain  # noqa: F401  (so that its flags are not taken for the script's)
import pytest
from absl import app, flags

import keras_vit as kv
from keras_vit.devices import device
from keras_vit.devices.device import Device
from keras_vit_cli.main import build_parser, execute
from tests.training import jobs
from tests.training.launch import SCRIPT

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("always::UserWarning")]

SMALL = "--data=photos --model=ViTTi16 --weights=none --image_size=8 --run_dir=run"
H100 = Device("gpu", "NVIDIA H100 80GB HBM3", 60 * 2**30, 9)


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Runs the script on a device, beside `photos/`, and gives what it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(kv.config.VARIANTS, "ViTTi16", jobs.ONE_BLOCK)
    jobs.write_photos(tmp_path / "photos")

    def run(arguments, found):
        known = set(flags.FLAGS)
        monkeypatch.setattr(device, "current", lambda: found)
        monkeypatch.setattr(app, "run", lambda main: main(flags.FLAGS(["train_tpu.py", *arguments.split()])))
        monkeypatch.setattr(sys, "argv", ["train_tpu.py"])
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        finally:
            for flag in set(flags.FLAGS) - known:
                delattr(flags.FLAGS, flag)
        return capsys.readouterr().err

    return run


@pytest.fixture
def asked(monkeypatch):
    """What `train` is given, in place of training."""
    asked = {}
    monkeypatch.setattr(kv.training, "train", lambda *given, **more: asked.update(more, recipe=given[3]))
    return asked


def stored():
    recipe = json.loads(Path("run/settings.json").read_text())["settings"]["recipe"]
    return recipe["precision"], recipe.get("tf32"), recipe["accumulate"]


def test_the_script_says_its_plan_and_a_stored_run_keeps_it_on_another_device(script):
    line = f"{SMALL} --batch_size=4 --steps=2"
    said = script(line, H100)
    train, val = kv.data.open_source("photos", validation=0.01)
    assert (
        f"Training on {len(train)} images in 2 classes" in said and f"Holding out {len(val)} images" in said
    )
    assert f"2 steps of 4 images, {8 / len(train):.1f} epochs" in said
    assert "H100 80GB HBM3 with 60.0 GiB to use) takes 4 images at a time" in said
    assert "in mixed_bfloat16 with TF32." in said and "far more" not in said
    assert stored() == ("mixed_bfloat16", True, 1)
    assert kv.load_pretrained("run").get_layer("block_0").compute_dtype == "float32"

    said = script(line, Device("gpu", "Tesla T4", 1, 7))
    assert "(--accumulate=1), in mixed_bfloat16, as the run began" in said and "nothing is left" in said
    with pytest.raises(SystemExit, match="precision was 'mixed_bfloat16' and is now 'float32'"):
        script(f"{line} --precision=float32", H100)


def test_flags_overrule_the_device(script, asked):
    said = script(f"{SMALL} --precision=float32 --notf32 --accumulate=2", H100)
    assert "512 images at a time (--accumulate=2), in float32 without TF32." in said


def test_the_script_takes_groups(script, asked):
    with pytest.raises(SystemExit, match="too few groups"):
        script(f"{SMALL} --steps=2 --group_pattern=^[^/]+", H100)
    assert "groups) in 2 classes" in script(f"{SMALL} --steps=2 --group_pattern=[^/]+$", H100)


def test_thousands_of_epochs_of_a_small_folder_draw_a_warning(script, asked):
    said = script(f"{SMALL} --recipe=finetune_cifar", H100)
    epochs = 10_000 * 512 / len(kv.data.open_source("photos", validation=0.02)[0])
    assert (
        f"warning: The recipe finetune_cifar means {epochs:,.0f} epochs" in said and "--recipe=quick" in said
    )


@pytest.mark.parametrize(("flag", "expected"), [("", 12), ("--processes=0", 0)])
def test_a_large_host_gets_worker_processes(script, asked, monkeypatch, flag, expected):
    monkeypatch.setattr(kv.data, "default_processes", lambda: 12)
    said = script(f"{SMALL} {flag}", H100)
    assert asked["processes"] == expected and ("12 worker processes" in said) == bool(expected)


@pytest.mark.usefixtures("script")
def test_a_command_fits_its_batches_to_the_device_and_keeps_float32(monkeypatch, capsys):
    line = "pretrain photos --model=ViTTi16 --image_size=8 --run_dir=run --batch_size=4 --steps=1"
    for memory in (1, H100.memory):
        monkeypatch.setattr(device, "current", lambda memory=memory: Device("gpu", H100.kind, memory, 9))
        assert execute(build_parser().parse_args(line.split())) == 0
        assert stored() == (None, None, 4)
    said = capsys.readouterr().err
    assert "try --remat, --layout=sharded on several" in said and 'pip install "jax[cuda12]"' in said
