"""Files and logits that Google's own code produced, with every weight random."""

import numpy as np
import pytest

import keras_vit as kv
from tests.checkpoints.samples import npz_arrays, save_quietly
from tests.tiny import run


@pytest.mark.parametrize("kind", ["token", "average", "pre_logits", "hybrid"])
def test_vit_jax_files_give_its_logits_and_are_written_back_as_they_were(shared_data, tmp_path, kind):
    path = shared_data / f"authors/vit_jax_{kind}.npz"
    expected = npz_arrays(path.with_stem(f"{path.stem}_expected"))
    model = kv.load_pretrained(path, classifier_activation=None)
    logits = run(model, expected["pixels"].astype("float32"))
    print(f"largest difference: {np.abs(logits - expected['logits']).max():.1e}")
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)

    # Flax numbers its layers differently from release to release, so compare the values alone.
    ours, theirs = npz_arrays(save_quietly(model, tmp_path / "again.npz", "npz")), npz_arrays(path)
    assert sorted(array.tobytes() for array in ours.values()) == sorted(
        map(np.ndarray.tobytes, theirs.values())
    )
