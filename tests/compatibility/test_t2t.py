"""A stored T2T-ViT opens whole. `python -m tests.compatibility.test_t2t`, on JAX, wrote the files."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import keras_vit as kv
from tests.compatibility import stored
from tests.tiny import T2T, randomized

FOLDER = Path(__file__).parent / "t2t"


@pytest.mark.backends("torch")
@pytest.mark.parametrize("kind", T2T)
def test_a_stored_t2t_vit_opens_whole(kind):
    expected = json.loads((FOLDER / f"{kind}.json").read_text())
    found = stored.facts(kv.load_pretrained(FOLDER / f"{kind}.keras"))
    np.testing.assert_allclose(found["outputs"], expected["outputs"], atol=2e-5)
    assert found["trainable"] == expected["trainable"]
    assert found["metadata"]["config"].items() >= expected["metadata"]["config"].items()


if __name__ == "__main__":
    FOLDER.mkdir()
    for kind, config in T2T.items():
        small = dict(image_size=16, width=8, heads=2, mlp_width=8, depth=1, token_width=4, classes=3)
        model = randomized(dataclasses.replace(config, **small))
        model.get_layer("patch_embedding").first.mlp.trainable = False
        model.save(FOLDER / f"{kind}.keras")
        (FOLDER / f"{kind}.json").write_text(json.dumps(stored.facts(model)) + "\n")
