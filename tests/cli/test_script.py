"""What `examples/train_tpu.py` and the training commands choose and say, on stand-ins for a device."""

import ast
import json
import re
import runpy
import sys
from pathlib import Path

import grain  # noqa: F401  (so that its flags are not taken for the script's)
import pytest
from absl import app, flags

import keras_vit as kv
from keras_vit.devices import device
from keras_vit.devices.device import Device
from keras_vit.training.engine import train
from keras_vit_cli.main import build_parser, execute
from tests.tiny import randomized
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
    monkeypatch.setenv("KERAS_VIT_RUN_DIR", "")  # The script sets it.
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

    def record(model, *given, **more):
        asked.update(more, recipe=given[2])
        return kv.training.Result(model, [], 0)

    monkeypatch.setattr(train, "train", record)
    return asked


def stored():
    recipe = json.loads(Path("run/settings.json").read_text())["settings"]["recipe"]
    return recipe["precision"], recipe.get("tf32"), recipe["accumulate"]


def test_the_script_says_its_plan_and_a_stored_run_keeps_it_on_another_device(script, capsys):
    line = f"{SMALL} --batch_size=4 --steps=2"
    said = script(line, H100)
    images, val = kv.data.open_source("photos", validation=0.01)
    assert (
        f"Training on {len(images)} images in 2 classes" in said and f"Holding out {len(val)} images" in said
    )
    assert f"2 steps of 4 images, {8 / len(images):.1f} epochs" in said
    assert "H100 80GB HBM3 with 60.0 GiB to use) takes 4 images at a time" in said
    assert "in mixed_bfloat16 with TF32." in said and "far more" not in said
    assert stored() == ("mixed_bfloat16", True, 1)
    assert kv.load_pretrained("run").get_layer("block_0").compute_dtype == "float32"

    said = script(line, Device("gpu", "Tesla T4", 1, 7))
    assert "(--accumulate=1), in mixed_bfloat16, as the run began" in said and "nothing is left" in said
    with pytest.raises(SystemExit, match="1"):
        script(f"{line} --precision=float32", H100)
    assert "precision was 'mixed_bfloat16' and is now 'float32'" in capsys.readouterr().err


def test_flags_overrule_the_device(script, asked):
    said = script(f"{SMALL} --precision=float32 --notf32 --accumulate=2", H100)
    assert "512 images at a time (--accumulate=2), in float32 without TF32." in said


def test_the_script_takes_groups(script, asked, capsys):
    with pytest.raises(SystemExit, match="1"):
        script(f"{SMALL} --steps=2 --group_pattern=^[^/]+", H100)
    assert "too few groups" in capsys.readouterr().err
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


def test_a_command_has_the_scripts_defaults_and_fits_its_batches_to_the_device(script, monkeypatch, capsys):
    flags = "--model=ViTTi16 --image_size=8 --batch_size=4 --steps=1 --recipe=plain_s16"
    tight = Device("gpu", H100.kind, 1, 9)
    script(f"--data=photos --weights=none --run_dir=scripted {flags}", tight)
    for found in (tight, H100):
        monkeypatch.setattr(device, "current", lambda found=found: found)
        assert execute(build_parser().parse_args(f"pretrain photos --run_dir=run {flags}".split())) == 0
        assert stored() == ("mixed_bfloat16", True, 4)
    said = capsys.readouterr().err
    assert "try --remat, --layout=sharded on several" in said and "a CUDA build of torch" in said
    ours, theirs = (kv.load_pretrained(run).get_weights() for run in ("run", "scripted"))
    assert all((a == b).all() for a, b in zip(ours, theirs, strict=True))
    assert Path("run/split.csv").read_text() == Path("scripted/split.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", ("ViTB16", "i21k", 384)), ("--model=DINOv2S14", ("DINOv2S14", "dinov2", 392))],
)
def test_by_default_it_fine_tunes_on_cifar10_as_the_paper_does(script, asked, monkeypatch, flags, expected):
    variant, tag, size = expected

    def open_source(name, *_, **__):
        asked["data"] = name
        return jobs.images(5, 0), None

    def construct(weights, input_shape, **_):
        asked["model"] = weights, input_shape
        return randomized(kv.config.VARIANTS[variant])

    monkeypatch.setitem(kv.config.VARIANTS, variant, jobs.ONE_BLOCK)
    monkeypatch.setattr(kv.data, "open_source", open_source)
    monkeypatch.setitem(kv.loading.CONSTRUCTORS, variant, construct)
    monkeypatch.setattr(kv.training.Recipe, "adapt", lambda _, model: model)
    script(flags, Device("cpu", "CPU"))
    assert (asked["data"], asked["model"]) == ("cifar10", (tag, (size, size, 3)))
    assert (asked["recipe"].name, asked["recipe"].steps, asked["tensorboard"]) == (
        "finetune_cifar",
        10_000,
        True,
    )


def test_a_long_run_on_a_cpu_says_how_long(script, asked):
    assert "For less, try --model=ViTTi16 --recipe=quick" in script(
        f"{SMALL} --steps={10**11}", Device("cpu", "CPU")
    )
    assert "hours" not in script(f"{SMALL} --steps=2", Device("cpu", "CPU"))


def test_the_script_is_short_and_loads_only_the_public_package_after_its_flags():
    tree = ast.parse(text := SCRIPT.read_text())
    lines = [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert [line for line in lines if "keras" in line] == ["import keras_vit as kv"]
    assert text.index("KERAS_VIT_RUN_DIR") < text.index("import keras_vit") and text.count("\n") < 80
    assert set(re.findall(r"kv\.training\.(\w+)", text)) <= set(kv.training.__all__)
