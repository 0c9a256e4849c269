"""The client in `examples/ship_to_onnx.py`, against the library's own way with photos."""

import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from tests.export.test_export import onnx  # noqa: F401
from tests.export.test_unknown import FOREIGN, OWN, known  # noqa: F401

pytestmark = [pytest.mark.backends("tensorflow"), pytest.mark.usefixtures("onnx")]
SCRIPT = str(Path(__file__).parents[2] / "examples/ship_to_onnx.py")


def test_it_prepares_photos_by_every_rule(tmp_path):
    prepare, random = runpy.run_path(SCRIPT)["prepare"], np.random.default_rng(0)

    def pick(*values):
        return values[random.integers(len(values))]

    for _ in range(400):
        rule = kv.Preprocessing(
            mean=(0.2, 0.5, 0.7),
            interpolation=pick("nearest", "bilinear", "bicubic", "lanczos", "area"),
            crop_fraction=pick(1, 0.875, 0.9),
            resize=pick(None, None, "squash", "pad", "crop"),
            pixel_max=pick(None, 4095),
            **{
                x: pick(False, True)
                for x in ("keep_aspect", "antialias", "round_crop_offset", "round_long_side")
            },
        ).for_channels(channels := pick(1, 3))
        spec = kv.data.InputSpec(pick((16, 16), (12, 21)), channels, rule, rescale=pick(False, True))
        values, mode = random.random((*random.integers(5, 60, 2), 3)), pick("RGB", "L", "P", "RGBA", "I;16")
        image = Image.fromarray(np.uint8(255 * values)).convert(mode.replace("I;16", "L"))
        if mode == "I;16":
            image = Image.fromarray(np.uint16(values[..., 0] * (rule.pixel_max or 65535)))
        (exif := Image.Exif())[0x0112] = pick(*range(1, 9))
        image.save(path := tmp_path / "photo.png", exif=exif)
        found = prepare(path, dataclasses.asdict(spec))
        np.testing.assert_allclose(found, kv.data.prepare_image(path, spec), atol=1e-3, err_msg=str(spec))


def test_it_refuses_what_it_would_read_otherwise(tmp_path):
    import imagecodecs

    read, path = runpy.run_path(SCRIPT)["read"], tmp_path / "photo.png"
    for values, white, message in (
        (np.full((4, 4, 3), 4000, "uint16"), 4095, "bits"),
        (np.full((4, 4), 4000, "uint16"), None, "pixel_max"),
        (np.full((4, 4, 4), 9, "uint8"), None, "transparent"),
    ):
        path.write_bytes(imagecodecs.png_encode(values))
        with pytest.raises(ValueError, match=message):
            read(path, 3, white)


def test_it_says_unknown_with_onnxruntime_and_pillow_alone(known, tmp_path):  # noqa: F811
    kv.export_model(known[0], tmp_path / "a.onnx")
    Image.fromarray(OWN[0]).save(tmp_path / "a.png")
    Image.fromarray(FOREIGN[0]).save(tmp_path / "b.png")
    bare = "sys.modules |= dict.fromkeys(['keras', 'keras_vit', 'absl', 'onnx'])"
    code = f"import runpy, sys; {bare}; runpy.run_path({SCRIPT!r}, run_name='__main__')"
    line = [sys.executable, "-c", code, "--model=a.onnx", "a.png", "b.png"]
    out = subprocess.check_output(line, cwd=tmp_path, text=True)
    assert out == f"a.png is {kv.classify(known[0], OWN[0])[0].labels[0]}\nb.png is unknown\n"
