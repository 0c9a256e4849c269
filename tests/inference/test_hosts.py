"""A teacher in two processes, which run this file."""

import dataclasses

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.devices import collectives
from keras_vit.training.objectives.pseudo_labels import scores_of
from tests.tiny import TINY_VIT, pixels, randomized
from tests.training.launch import launch

X = pixels((16, 16), 7)


def teacher():
    return randomized(dataclasses.replace(TINY_VIT, depth=1))


@pytest.mark.backends("jax")
def test_hosts_that_see_different_caches_get_the_same_scores(tmp_path):
    launch([__file__], tmp_path, 2)
    expected = kv.predict(teacher(), X)
    for rank in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), [expected] * 4, atol=1e-3)
    assert [len(list(tmp_path.glob(f"{name}/*/*"))) for name in ("shared", "host_1")] == [1, 0]


if __name__ == "__main__":
    kv.training.distribute("data", verbose=False)
    rank, model, images = collectives.rank_and_count()[0], teacher(), kv.data.unlabelled(X)
    folders = [f"host_{rank}", "shared"] * 2
    np.save(f"{rank}.npy", [scores_of(model, images, False, 3, False, cache_dir=x) for x in folders])
