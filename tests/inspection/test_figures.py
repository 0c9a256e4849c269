import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit import inspection
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_BIT, TINY_VIT, pixels, randomized

# Uncompiled operations, as in inspection, are quickest on torch.
pytestmark = pytest.mark.backends("torch")
WIDE = dataclasses.replace(TINY_VIT, image_size=(8, 16))


def test_similarity_and_components_equal_scikit_learn():
    decomposition, pairwise = (
        pytest.importorskip(f"sklearn.{name}") for name in ("decomposition", "metrics.pairwise")
    )
    model = randomized(WIDE)
    table = model.get_layer("position_embedding").table.numpy()[0, 1:]
    expected = pairwise.cosine_similarity(table).reshape(2, 4, 2, 4)
    np.testing.assert_allclose(inspection.position_similarity(model), expected, atol=1e-6)
    filters = model.get_layer("patch_embedding").kernel.numpy().reshape(48, 32).T
    expected = decomposition.PCA(28, svd_solver="full").fit(filters.astype("float64")).components_
    np.testing.assert_allclose(inspection.filter_components(model), expected.reshape(28, 4, 4, 3), atol=1e-5)
    assert inspection.filter_components(randomized(TINY_BIT)).shape == (7, 7, 7, 3)


@pytest.mark.parametrize("seed", range(8))
def test_a_map_lands_on_the_pixels_that_the_model_saw(seed):
    rng = np.random.default_rng(seed)
    rule = kv.Preprocessing(keep_aspect=bool(seed % 2), crop_fraction=rng.uniform(0.6, 1))
    spec, size = kv.data.InputSpec((32, 48), preprocessing=rule), rng.integers(100, 250, 2)
    # Each pixel holds its own row and column, and so the prepared image is a map of where it came from.
    photo = np.stack([*np.indices(size), np.zeros(size)], axis=-1).astype("float32")
    prepared = kv.prepare(spec, photo)[0]
    for axis in (0, 1):
        heat = inspection.on_photo(spec, photo, prepared[..., axis])
        seen = np.argwhere(~np.isnan(heat))[:, axis]
        assert np.nanmedian(np.abs(heat - photo[..., axis])) < 0.05
        cell = np.ptp(seen) / spec.size[axis]
        assert (
            abs(seen.min() - prepared[..., axis].min()) < cell > abs(seen.max() - prepared[..., axis].max())
        )


@pytest.mark.parametrize("config", [WIDE, TINY_BIT], ids=["vit", "bit"])
def test_the_command_writes_figures_whose_names_stay_text(config, tmp_path, monkeypatch, capsys):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    randomized(config, class_names=["=1+1", "$x$", r"$\no$", "7", "e"]).save("tiny.keras")
    for folder in "ab":
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels((30, 20), 1)[0].astype("uint8")).save(tmp_path / folder / "$y$.png")
    line = r"inspect a b --out out --model tiny.keras --format svg --json --class $x$ --class $\no$ --class 7"
    assert execute(build_parser().parse_args(line.split())) == 0
    result = json.loads(capsys.readouterr().out)
    names = [
        "1_$y$_attention",
        "2_$y$_attention",
        "filters",
        *(["positions", "distances"] * (config is WIDE)),
    ]
    assert result["figures"] == [f"out/{name}.svg" for name in names]
    drawn = (tmp_path / result["figures"][0]).read_text("utf-8")
    assert all(f">{text}</text>" in drawn for text in ("$y$.png", "class: $x$", r"class: $\no$"))
    model = kv.load_pretrained("tiny.keras")
    np.testing.assert_allclose(
        result["photos"][0]["maps"]["class: 7"], inspection.class_map(model, "a", 3)[0], atol=1e-6
    )
