"""Errors, warnings and results as the terminal gets them."""

import json
import os
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit._utils.options import advice, option
from keras_vit_cli.main import build_parser, execute
from tests.systems import WINDOWS, not_on_windows
from tests.tiny import TINY_VIT, pixels, randomized

ROOT = Path(__file__).parents[2]
NAMES = [*(["a", "b"] if WINDOWS else ["\x1b[31mred", "line\nbreak"]), "c", "d", "e"]


@pytest.fixture(scope="module")
def model():
    return randomized(TINY_VIT, class_names=NAMES)


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Runs a command with `tiny.keras` beside `photos/`, whose names hold control characters."""
    monkeypatch.chdir(tmp_path)
    model.save("tiny.keras")
    for index, image in enumerate(pixels((20, 30), 4).astype("uint8")):
        (folder := Path("photos", NAMES[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / (f"{index}.png" if WINDOWS else f"{index}\x07\r.png"))

    def run(line):
        return execute(
            build_parser().parse_args([*line.split(" "), "--model=tiny.keras"])
        ), *capsys.readouterr()

    return run


def is_text(output):
    return all(line.isprintable() for line in output.split("\n"))


@pytest.mark.one_backend
@not_on_windows("file names with control characters")
def test_control_characters_in_names_stay_text(command):
    status, out, _ = command("classify photos --quiet")
    assert status == 0 and is_text(out) and out.count("\n") == 4 * 6
    assert r"photos/line\nbreak/1\x07\r.png" in out and r"%  \x1b[31mred" in out
    status, out, _ = command("evaluate photos --quiet")
    assert status == 0 and is_text(out) and r"line\nbreak" in out
    assert json.loads(command("classify photos --json")[1])[0]["source"] == "photos/\x1b[31mred/0\x07\r.png"

    Path("photos/line\nbreak/\x9b2J.png").write_text("no")
    for line in ("classify photos", "evaluate photos --on_error=skip", "classify gone\x1b]0;title\x07"):
        _, out, errors = command(f"{line} --quiet")
        assert is_text(out + errors) and errors.count("\n") == 1 and "\\x" in errors


@pytest.mark.backends("torch")  # It compiles nothing, and so is by far the quickest here.
def test_an_svg_of_such_names_is_well_formed(command):
    pytest.importorskip("matplotlib")
    status, out, _ = command("inspect photos --out=figures --format=svg --max_figures=1 --class=0 --quiet")
    assert status == 0 and out.splitlines()[0] == "figures/1_0___attention.svg"
    xml.etree.ElementTree.parse(out.splitlines()[0])
    assert r"0\x07\r.png" in Path(out.splitlines()[0]).read_text()


@pytest.mark.one_backend
@pytest.mark.parametrize("source", ["phtos", "broken", "empty"])
def test_a_command_that_read_nothing_fails_and_keeps_the_old_output(command, source):
    Path("empty").mkdir(), Path("broken").mkdir(), Path("broken/a.png").write_text("no")
    Path("old.npz").write_text("old")
    for name in ("embed --out=old.npz --overwrite", "embed --json", "classify", "predict"):
        status, _, errors = command(f"{name} {source} --on_error=skip --quiet")
        assert status == 1 and source in errors.splitlines()[-1]
    assert Path("old.npz").read_text() == "old"


def allocate_too_much():
    keras.ops.convert_to_numpy(keras.ops.sum(keras.ops.ones((2**23, 2**23))))


@pytest.mark.parametrize("allocate", [allocate_too_much, lambda: np.ones(2**50)])
def test_running_out_of_memory_is_one_line(allocate, capsys):
    args = build_parser().parse_args(["classify", "."])
    args.run = lambda _: allocate()
    assert execute(args) == 1
    assert (
        capsys.readouterr().err
        == "keras-vit: error: Ran out of memory; lower --batch_size or --image_size.\n"
    )


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB."), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (
            RuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.\nRan out of memory in hbm."),
            True,
        ),
        (RuntimeError("INTERNAL: YNNPACK operation failed: error"), True),
        (ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"), True),
        (ValueError("Cannot read out of memory.png"), False),
        (RuntimeError("a fault"), False),
    ],
)
def test_a_devices_memory_errors_are_told_from_others(error, is_memory, capsys):
    with pytest.raises((SystemExit, RuntimeError)), kv.training.command_line({"batch_size", "accumulate"}):
        raise error
    line = capsys.readouterr().err
    assert ("--batch_size" in line and "--accumulate" in line) == is_memory


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (lambda: option("on_error", "skip"), "--on_error=skip"),
        (lambda: f"{option('flip', True)} or {option('flip', False)}", "--flip or --no_flip"),
        (lambda: option("separator", " "), "--separator=' '"),
        (lambda: option("label_columns", ["dx", "a b"]), "--label_columns='dx,a b'"),
        (lambda: option("encoding"), "--encoding"),
        (lambda: option("randaugment", None), "--set randaugment=none"),
        (lambda: option("download", True), "download=True"),
        (lambda: advice("kv.with_head", "keras-vit finetune"), "keras-vit finetune"),
        (lambda: "Cannot read seed=3 run_dir a.png", "Cannot read seed=3 run_dir a.png"),  # A user's text.
    ],
)
def test_advice_names_the_flag(message, shown, capsys):
    def fail(_):
        raise ValueError(message())

    args = build_parser().parse_args(["finetune", "photos", "--run_dir=run"])
    args.run, shown = fail, shown.replace("'", '"') if WINDOWS else shown
    assert (execute(args), capsys.readouterr().err) == (1, f"keras-vit: error: {shown}\n")


def fresh_environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "JAX_ENABLE"))}
    return kept | {"PYTHONPATH": str(ROOT), "KERAS_VIT_CACHE": "cache"}


@pytest.mark.backends("jax")
def test_on_jax_a_command_imports_only_what_it_needs_and_keeps_what_it_compiled(command):
    pytest.importorskip("tensorflow")
    code = (
        "import atexit, gc, sys; unused = {'tensorflow', 'scipy.signal', 'matplotlib', 'cv2', 'sklearn'};"
        "atexit.register(lambda: print(bool(unused & set(sys.modules)) or not gc.isenabled()));"
        "from keras_vit_cli.main import main; main('classify photos --model=tiny.keras --quiet'.split())"
    )
    environment = fresh_environment() | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()[-1]) == (0, "", "False")
    assert list(Path("cache/xla").glob("*-cache"))


@pytest.mark.backends("jax")
@not_on_windows("way to send Ctrl-C to one process")
def test_ctrl_c_ends_a_run_cleanly(command):
    line = (
        "finetune photos --model=tiny.keras --run_dir=run --steps=100000 --batch_size=2 --checkpoint_every=5"
    )
    # A test run in the background inherits a SIGINT that is ignored.
    code = "import signal; signal.signal(2, signal.default_int_handler); import keras_vit_cli.__main__"
    with subprocess.Popen(
        [sys.executable, "-c", code, *line.split(), "--quiet"],
        env=fresh_environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            while child.poll() is None and not list(Path("run").glob("checkpoints/0*")):
                time.sleep(0.1)
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=200)[1].splitlines()
        finally:
            child.kill()
    assert (child.returncode, errors[-1]) == (130, "keras-vit: error: interrupted")
    assert all(each.startswith("keras-vit: ") for each in errors), errors
