"""Whole models in Keras's older `.h5` format."""

import json

import h5py
import numpy as np
import pytest

import keras_vit as kv
from tests.checkpoints.samples import BIT, VIT
from tests.tiny import pixels, randomize, randomized, run


@pytest.mark.parametrize("kind", ["named", "lora", "bit"])
def test_a_whole_model_comes_back(tmp_path, kind):
    model = randomized(BIT if kind == "bit" else VIT, class_names=list("abcde"))
    if kind == "lora":
        model = randomize(kv.with_lora(model, 2))
    model.compile("adam", "mse")
    model.save(tmp_path / "model.h5")
    loaded, images = kv.load_pretrained(tmp_path / "model.h5"), pixels(model.input_shape[1:3])
    assert kv.metadata_of(loaded) == kv.metadata_of(model)
    np.testing.assert_allclose(run(loaded, images), run(model, images), atol=1e-6)
    if kind == "named":
        assert kv.load_pretrained(tmp_path / "model.h5", classes=2).output_shape == (None, 2)


@pytest.mark.one_backend
def test_other_h5_files_get_their_cause(tmp_path):
    model, path = randomized(VIT), tmp_path / "model.h5"
    model.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="without their config"):
        kv.load_pretrained((tmp_path / "a.weights.h5").rename(path))
    model.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = json.dumps(json.loads(file.attrs["model_config"])).replace(
            '"depth": 2', '"depth": 1000000'
        )
    with pytest.raises(ValueError, match="claims 1,000,000 layers"):
        kv.load_pretrained(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"not a whole \.h5 file"):
        kv.load_pretrained(path)
