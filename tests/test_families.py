"""Everything works on the later families, with the values of a NumPy model.

`test_saving.py` and `training/distributed/` put the same configs on other backends and on several devices.
"""

import dataclasses
import functools
import itertools

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.training import fine_tune
from tests.numpy_vit import reference
from tests.tiny import LATER, T2T, pixels, randomized, run
from tests.training.toys import NAMES, changed, colour_images, colours, weights_of

close = functools.partial(np.testing.assert_allclose, atol=1e-4)
FAMILIES = LATER | T2T


# The other backends run T2T-ViT's stem in its own tests, and on its authors' checkpoints.
@pytest.fixture(
    scope="module",
    params=[*LATER, *(pytest.param(kind, marks=pytest.mark.backends("torch")) for kind in T2T)],
)
def model(request):
    return randomized(FAMILIES[request.param])


@pytest.fixture
def config(model):
    return kv.metadata_of(model).config


@pytest.fixture
def images(config):
    return pixels(config.image_size)


def test_embed_gives_the_familys_embedding_and_the_patches_alone(model, images):
    expected = reference(model, images)
    close(kv.embed(model, images), expected.features)
    close(kv.embed(model, images, grid=True), expected.grid)


@pytest.mark.backends("torch")
def test_backbones_and_feature_maps_hold_the_patches_alone(model, config, images):
    expected = reference(model, images)
    close(run(kv.with_features(model, [0, -1]), images), expected.maps)
    backbone = randomized(config, include_top=False)
    close(run(backbone, images), reference(backbone, images).grid)
    if config.positions != "rope":  # Here the registers have not joined yet.
        close(kv.embed(model, images, "position_embedding", grid=True), expected.positioned)
        if config.pooling != "token":
            close(kv.embed(model, images, "position_embedding"), expected.positioned.mean(axis=(1, 2)))


def test_any_resolution(model, config):
    size = (22, 13) if config.drop_edge else (20, 12)
    images, free = pixels(size), kv.with_resolution(model, None)
    expected = reference(model, images).scores
    assert free.input_shape == (None, None, None, 3)
    close(run(free, images), expected)
    close(run(kv.with_resolution(model, size), images), expected)


@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [
        # Compiling is slow, so JAX and TensorFlow train only the one whose remat sees a rotation.
        pytest.param(*case, marks=[] if case == ("dinov3", 0) else pytest.mark.backends("torch"))
        for case in itertools.product(FAMILIES, (0, 2))
    ],
)
def test_a_new_head_fine_tunes(family, lora_rank):
    """Wholly, in bfloat16 with remat, or through LoRA."""
    model = randomized(dataclasses.replace(FAMILIES[family], depth=1))
    new = kv.with_head(model, NAMES)
    before, val = weights_of(new), colours(6, seed=1)
    assert changed(weights_of(model), new) == {"head/dense/kernel", "head/dense/bias"}
    options = dict(lora_rank=2) if lora_rank else dict(precision="mixed_bfloat16", remat=True)
    options |= dict(epochs=3, batch_size=6, learning_rate=0.05, probe=bool(lora_rank), crop=False, verbose=0)
    history = fine_tune(new, colours(12), val, **options).history
    wanted = ("head/", "block_0/attention/query/k", "block_0/attention/value/k") if lora_rank else ("",)
    never = ("key/bias", "fixed_table", "random_features")
    # A softmax ignores a shift of all its keys.
    assert changed(before, new) - {name for name in before if "key/bias" in name} == {
        name for name in before if name.startswith(wanted) and not name.endswith(never)
    }
    scores = reference(new, kv.prepare(new, val)).scores
    loss = -np.log(scores[np.arange(6), colour_images(6, seed=1)[1]]).mean()
    assert history["val_loss"][-1] == pytest.approx(loss, abs=1e-4 if lora_rank else 0.03)
    assert loss < np.log(3) - 0.1


@pytest.mark.backends("torch")
def test_inspection_takes_no_register_for_a_patch(model, config, images):
    expected, inspection = reference(model, images), kv.inspection
    close(inspection.attention_maps(model, images), expected.attention)
    rollout = expected.rollout / expected.rollout.max(axis=(1, 2), keepdims=True)
    close(inspection.attention_rollout(model, images), rollout)
    centres = 4 * np.indices((4, 4)).reshape(2, -1).T
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    among_patches = expected.attention[..., -16:, -16:]
    close(inspection.attention_distance(model, images), (among_patches * distances).sum(-1).mean((0, 3)))
    assert np.isfinite(inspection.on_photo(model, images[0], rollout[0])).sum() == 16 * 16
    first, second = inspection.class_map(model, images[[0, 0]], [0, 1])
    assert first.shape == (4, 4) and first.max() == 1 and np.abs(first - second).max() > 0.1
    if config.positions == "rope":
        with pytest.raises(ValueError, match="rope"):
            inspection.position_similarity(model)
        return
    table = (expected.positioned - expected.patches)[0]
    table /= np.linalg.norm(table, axis=-1, keepdims=True)
    close(inspection.position_similarity(model), np.einsum("abd,ijd->abij", table, table))


def test_merging_equal_patches_changes_nothing_or_is_refused(model, config):
    if config.positions == "rope":
        with pytest.raises(ValueError, match='Token merging does not go with positions="rope"'):
            kv.with_token_merging(model, 3)
        return
    if config.tokens_to_token:  # Its tokens are equal only far from the border.
        config = kv.metadata_of(model := kv.with_resolution(model, 32)).config
    merging = kv.with_token_merging(model, 3)
    (table,) = merging.get_layer("position_embedding").weights
    table.assign(np.zeros(table.shape, "float32"))
    # One row of patches differs from the other three, so that their sizes matter.
    images = np.zeros((2, *config.image_size, 3), "float32") + pixels((1, 1))
    images[:, :4] = pixels((1, 1), seed=1)
    left = [merging.get_layer(name).output[0].shape[1] for name in ("block_0", "block_1")]
    assert left == [config.tokens.count - 3, config.tokens.read or config.tokens.count - 6]
    close(run(merging, images), reference(merging, images).scores)
    with pytest.raises(ValueError, match="Merged tokens have no place on the grid"):
        kv.embed(merging, images, grid=True)


# Exporting is slow, so each backend's converter gets a family or two.
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=pytest.mark.backends(backend))
        for family, backend in zip(
            [*LATER, "performer"], ("tensorflow", "jax", "torch", "tensorflow"), strict=True
        )
    ],
)
def test_onnx(family, tmp_path):
    pytest.importorskip("onnxruntime")
    converter = {"jax": "jax2onnx", "tensorflow": "tf2onnx", "torch": "onnxscript"}
    pytest.importorskip(converter[keras.backend.backend()])
    shallow, images = (
        randomized(dataclasses.replace(FAMILIES[family], depth=1)),
        pixels(FAMILIES[family].image_size),
    )
    file = kv.load_exported(kv.export_model(shallow, tmp_path / "model.onnx").path)
    close(file.predict_on_batch(images), reference(shallow, images).scores)
