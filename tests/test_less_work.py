"""Token merging, patch dropout and frozen blocks."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.layers.token_merging import merge_tokens
from tests.tiny import TINY_BIT, TINY_VIT, pixels, randomized, run

X = pixels((16, 16))
DEEP = dataclasses.replace(TINY_VIT, depth=3)


def merged_one_by_one(x, sizes, keys, count, prefix):
    """The method's steps as its paper lists them, for one image."""
    keys = keys / np.linalg.norm(keys, axis=1, keepdims=True)
    a, b = ([i for i in range(prefix, len(x)) if i % 2 == side] for side in (0, 1))
    partner = {i: max(b, key=lambda j: keys[i] @ keys[j]) for i in a}
    leaving = sorted(a, key=lambda i: -keys[i] @ keys[partner[i]])[:count]
    groups = [[i] for i in (*range(prefix), *a) if i not in leaving]
    groups += [[j, *(i for i in leaving if partner[i] == j)] for j in b]
    return [np.average(x[g], axis=0, weights=sizes[g]) for g in groups], [sizes[g].sum() for g in groups]


@pytest.mark.parametrize(("tokens", "count", "prefix"), [(17, 3, 1), (10, 4, 1), (12, 5, 2), (9, 2, 0)])
def test_merging_follows_the_method(tokens, count, prefix):
    rng = np.random.default_rng(tokens)
    x, keys = rng.normal(size=(2, 3, tokens, 6)).astype("float32")
    keys[2] = np.eye(6)[0]  # All ties, as on a blank image.
    sizes = rng.integers(1, 5, (3, tokens)).astype("float32")
    ours = merge_tokens(*map(keras.ops.convert_to_tensor, (x, sizes, keys)), count, prefix)
    expected = zip(
        *(merged_one_by_one(*each, count, prefix) for each in zip(x, sizes, keys, strict=True)), strict=True
    )
    for found, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(found), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "pooling", ["token", *(pytest.param(p, marks=pytest.mark.one_backend) for p in ("avg", "map"))]
)
def test_merging_equal_patches_changes_nothing(pooling):
    """Only if sizes weigh the means, the attention and the pooling."""
    model = randomized(
        dataclasses.replace(DEEP, positions="none", pooling=pooling), classifier_activation=None
    )
    images = np.tile(pixels((4, 4)), (1, 4, 4, 1))
    images[:, :4, :8] = pixels((4, 8), seed=1)
    merging = kv.with_token_merging(model, 3)
    np.testing.assert_allclose(run(merging, images), run(model, images), atol=1e-4)
    assert np.abs(run(merging, X) - run(model, X)).max() > 1e-3
    if pooling == "avg":
        unweighted = kv.with_token_merging(model, 3, proportional_attention=False)
        assert np.abs(run(unweighted, images) - run(model, images)).max() > 1e-3


def test_a_merging_model_trains_and_reloads(tmp_path):
    config = dataclasses.replace(
        TINY_VIT, dropout_rate=0.1, attention_dropout_rate=0.1, patch_dropout_rate=0.25
    )
    model = kv.with_token_merging(randomized(config), 4)
    for block in kv.models.blocks_of(model):
        block.remat = True
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    model.train_on_batch(X, np.array([0, 1]))
    for variable, old in zip(model.weights, before, strict=True):
        assert np.isfinite(new := variable.numpy()).all()
        assert (new != old).any() or variable.path.endswith("key/bias"), variable.path
    model.save(tmp_path / "merging.keras")
    np.testing.assert_allclose(
        run(keras.saving.load_model(tmp_path / "merging.keras"), X), run(model, X), atol=1e-6
    )


@pytest.mark.one_backend
def test_schedules_and_refusals():
    model = randomized(
        dataclasses.replace(DEEP, pooling="avg", class_token=True), include_top=False, pooling="avg"
    )

    def tokens(*args, **options):
        return [
            block.output[0].shape[1]
            for block in kv.models.blocks_of(kv.with_token_merging(model, *args, **options))
        ]

    assert (tokens(3), tokens([2]), tokens(3, decreasing=True), tokens(99)) == (
        [14, 11, 8],
        [15] * 3,
        [11, 8, 8],
        [9, 5, 3],
    )
    merging = kv.with_token_merging(model, 3)
    assert kv.metadata_of(kv.with_token_merging(merging, 0)) == kv.metadata_of(model)
    refused = {
        "pooled output": lambda: kv.with_features(merging, [0]),
        "one image size": lambda: kv.with_resolution(merging, None),
        "needs a ViT": lambda: kv.with_token_merging(randomized(TINY_BIT), 1),
        "3 blocks": lambda: kv.with_token_merging(model, [1] * 4),
        "r=-1": lambda: kv.with_token_merging(model, [-1]),
        "no place on the grid": lambda: kv.inspection.attention_rollout(merging, X),
        "cannot be averaged": lambda: kv.embed(merging, X, "block_1"),
    }
    for message, action in refused.items():
        with pytest.raises(ValueError, match=message):
            action()


@pytest.mark.backends("torch")
def test_sizes_stay_exact_in_half_precision():
    model = kv.with_token_merging(randomized(TINY_VIT, dtype="mixed_bfloat16"), 4)
    assert [each.dtype for each in model.get_layer("block_0").output] == ["bfloat16", "float32"]
    np.testing.assert_allclose(run(model, X), run(kv.with_config(model, dtype="float32"), X), atol=0.1)


def test_patch_dropout_keeps_the_prefix_and_draws_for_each_image():
    tokens, layer = (
        np.tile(np.arange(18, dtype="float32")[:, None], (4, 1, 3)),
        kv.layers.PatchDropout(0.75, 2),
    )
    kept = keras.ops.convert_to_numpy(layer(tokens, training=True))[:, :, 0]
    assert kept.shape == (4, 6) and (kept[:, :2] == [0, 1]).all() and (np.diff(kept) > 0).all()
    assert len(np.unique(kept, axis=0)) > 1
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(layer(tokens)), tokens)


@pytest.mark.backends("torch")
def test_patch_dropout_and_frozen_blocks_save_their_share_of_the_products():
    from torch.utils.flop_counter import FlopCounterMode

    images = kv.data.from_arrays(pixels((32, 32), 5), range(5))

    def flops(**settings):
        # The first step also builds.
        return run_of(2, **settings) - run_of(1, **settings)

    def run_of(steps, **settings):
        model = randomized(dataclasses.replace(TINY_VIT, image_size=32, depth=4, pooling="avg"))
        with FlopCounterMode(display=False) as counter:
            kv.training.train(
                model, images, None, kv.training.Recipe(steps=steps, batch_size=5), verbose=0, **settings
            )
        assert kv.metadata_of(model).config.patch_dropout_rate == 0
        return counter.get_total_flops()

    whole = flops()
    assert flops(patch_dropout_rate=0.5) < 0.55 * whole
    # Four blocks forward and one backward, at twice the cost, are half of four of each.
    assert flops(last_blocks=1) == pytest.approx(whole / 2, rel=0.1)


@pytest.mark.backends("jax")
def test_frozen_blocks_are_left_out_of_the_compiled_backward_pass():
    import jax

    def products(last_blocks):
        model = randomized(dataclasses.replace(TINY_VIT, depth=4, pooling="avg"))
        kv.training.freeze_all_but_last(model, last_blocks)
        state = [
            [v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables)
        ]
        step = jax.jit(jax.grad(lambda *arguments: model.stateless_call(*arguments)[0][0, 0]))
        return step.lower(*state, X).as_text().count("dot_general")

    # A block has eight products, and each has two more in the backward pass.
    assert products(3) - products(1) == 2 * 16
