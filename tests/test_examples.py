"""The scripts of `examples/`, on tiny weights. `train_tpu.py` is tested with the training runs."""

import runpy
import sys
from pathlib import Path

import grain  # noqa: F401  (so that its flags are not taken for a script's)
import numpy as np
import pytest
from absl import app, flags
from PIL import Image

from tests.tiny import randomized
from tests.training.toys import NAMES, SHALLOW, colour_images

# torch compiles nothing, and so is by far the quickest here.
pytestmark = pytest.mark.backends("torch")


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Runs a script beside `tiny.keras` and `photos/`, which are sideways and unbalanced."""
    monkeypatch.chdir(tmp_path)
    randomized(SHALLOW["vit"]).save("tiny.keras")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for index, (image, label) in enumerate(zip(*colour_images(60), strict=True)):
        if label or index < 15:
            Path("photos", NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.tile(image, (1, 2, 1))).save(
                f"photos/{NAMES[label]}/IMG_{index}.JPG", exif=sideways
            )
    Path("photos/red/.DS_Store").write_text("x")

    def run(name, arguments):
        known = set(flags.FLAGS)
        monkeypatch.setattr(app, "run", lambda main: main(flags.FLAGS([name, *arguments.split()])))
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        try:
            runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        finally:
            for flag in set(flags.FLAGS) - known:
                delattr(flags.FLAGS, flag)
        return capsys.readouterr().out

    return run


def assert_names_its_photo(output):
    path, _, name = output.splitlines()[-1].split()
    assert Path(path).parent.name == name


def test_masked_patches_and_then_a_folder(example):
    assert "accuracy" in example("masked_patches.py", "--images photos --steps 2 --batch_size 4")
    assert_names_its_photo(example("fine_tune_folder.py", "--data photos --weights encoder.keras --epochs 0"))


def test_phone_photos_to_onnx(example):
    pytest.importorskip("onnxscript")
    Path("photos/red/IMG_99.JPG").write_bytes(Path("photos/red/IMG_2.JPG").read_bytes()[:300])
    with pytest.warns(UserWarning, match="IMG_99"):
        output = example("ship_to_onnx.py", "--data photos --weights tiny.keras")
    assert "100.0%" in output
    assert_names_its_photo(output)


def test_segmentation(example):
    assert float(example("segmentation.py", "--weights tiny.keras").split()[-1]) > 0.7


def test_the_papers_figures(example):
    paths = example("paper_figures.py", "--weights tiny.keras --photos photos/blue").split()
    assert len(paths) == 4
    for path in paths:
        with Image.open(path) as figure:
            assert np.std(figure) > 10
