"""A model with taps, as the release that added them stored it. Running this file stores one."""

from pathlib import Path

import numpy as np

import keras_vit as kv
from tests.tiny import pixels, randomize, run

FOLDER = Path(__file__).with_name("taps")
TAPS = ("block_0/token", "block_0/avg", "block_0/max", "pre_logits")


def test_a_stored_model_with_taps_gives_its_outputs():
    model = kv.load_pretrained(FOLDER / "model.keras")
    assert kv.metadata_of(model).config.taps == TAPS
    np.testing.assert_allclose(run(model, pixels((8, 8))), np.load(FOLDER / "outputs.npy"), atol=1e-5)


if __name__ == "__main__":
    sizes = dict(image_size=8, patch_size=4, width=8, depth=2, heads=2, mlp_width=8, classes=3)
    stored = randomize(kv.VisionTransformer(kv.ViTConfig(**sizes, taps=TAPS)))
    FOLDER.mkdir()
    stored.save(FOLDER / "model.keras")
    np.save(FOLDER / "outputs.npy", run(stored, pixels((8, 8))))
