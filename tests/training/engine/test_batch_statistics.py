"""Batch norm's statistics under each way of training. Several devices are in distributed/."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.layers.batch_norm import BatchNorm
from keras_vit.models.weights import snapshot
from keras_vit.training.engine.batch_statistics import follow_recipe, norms_of
from tests.tiny import pixels, randomized
from tests.training import jobs

PLAIN = dict(steps=3, batch_size=8, learning_rate=0.05, crop=False, flip=False, verbose=0, workers=0)
IMAGES = jobs.images(8, 1)


def arrays(model):
    return dict(snapshot(model).arrays)


def moved(before, model, ending=""):
    """The layers in which a weight with that ending has changed."""
    after = arrays(model)
    return {n.partition("/")[0] for n in before if n.endswith(ending) and (before[n] != after[n]).any()}


def stem_moments(weights):
    """Of the first convolution on all the images, by NumPy."""
    x = np.pad(pixels((16, 16), 8, seed=1) / 127.5 - 1, ((0, 0), (0, 1), (0, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    y = np.einsum("nhwcij,ijcf->nhwf", windows, weights["stem/kernel"])
    return np.stack([y.mean((0, 1, 2)), y.var((0, 1, 2))])


def stem_statistics(weights):
    return np.stack([weights["stem/norm/moving_mean"], weights["stem/norm/moving_variance"]])


def test_the_layer_equals_kerass_but_the_first_batch_replaces_initial_statistics():
    first, second = np.random.default_rng(0).normal(2, 3, (2, 4, 3, 3, 5)).astype("float32")
    ours, theirs = BatchNorm(momentum=0.9), keras.layers.BatchNormalization(momentum=0.9)
    ours(first, training=True)
    np.testing.assert_allclose(
        ours.get_weights()[2:], [first.mean((0, 1, 2)), first.var((0, 1, 2))], rtol=1e-5
    )
    theirs.build(first.shape)
    theirs.set_weights(ours.get_weights())
    outputs = [keras.ops.convert_to_numpy(layer(second, training=True)) for layer in (ours, theirs)]
    np.testing.assert_allclose(*outputs, atol=1e-5)
    np.testing.assert_allclose(ours.get_weights(), theirs.get_weights(), atol=1e-5)


def test_a_large_mean_costs_no_precision():
    layer, x = BatchNorm(), np.float32(1000 + np.arange(8) / 8).reshape(2, 2, 2, 1)
    layer.build(x.shape)
    layer.moving_mean.assign([1000.0])
    np.testing.assert_allclose(keras.ops.convert_to_numpy(layer(x)), (x - 1000) / 1.001**0.5, atol=1e-6)


def test_a_run_that_is_recomputed_and_resumed_equals_a_plain_one_and_averages_its_statistics(tmp_path):
    options = PLAIN | dict(recipe="quick_zero_head", polyak=0.6, drop_path_rate=0.3)
    whole, seen = randomized(jobs.BATCH_NORMED), []
    start = arrays(whole)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: seen.append(arrays(watch.model))
    )
    kv.training.fine_tune(whole, IMAGES, callbacks=[watch], **options)
    expected = np.average([stem_moments(each) for each in seen], 0, [0.36, 0.6, 1])
    np.testing.assert_allclose(stem_statistics(arrays(whole)), expected, atol=1e-5)
    assert len(moved(start, whole, "moving_mean")) == 4  # They came back from the working copy.

    options |= dict(remat=True, run_dir=tmp_path)
    with pytest.raises(SystemExit):
        stop = jobs.after_batches(1, jobs.terminate)
        kv.training.fine_tune(randomized(jobs.BATCH_NORMED), IMAGES, callbacks=[stop], **options)
    kv.training.fine_tune(resumed := randomized(jobs.BATCH_NORMED), IMAGES, **options)
    np.testing.assert_allclose(jobs.weights(resumed), jobs.weights(whole), atol=1e-5)


@pytest.mark.backends("torch")  # It compiles nothing.
class TestWhatMoves:
    def test_last_blocks_leaves_the_earlier_statistics_alone_and_thaws_them_afterwards(self):
        start = arrays(model := randomized(jobs.BATCH_NORMED))
        kv.training.fine_tune(model, IMAGES, last_blocks=1, polyak=0.5, layer_decay=0.5, **PLAIN)
        assert moved(start, model, "moving_variance") == {"stage_0_unit_1", "top"}
        assert moved(start, model) == {"stage_0_unit_1", "top", "head"}
        assert all(norm.is_live and norm.average_decay is None for norm in norms_of(model))

    def test_a_probe_a_frozen_backbone_lora_and_a_teacher_keep_theirs(self):
        start = arrays(teacher := randomized(jobs.BATCH_NORMED))
        probed, adapted, backbone = (kv.with_head(teacher, 5) for _ in range(3))
        kv.training.fine_tune(probed, IMAGES, **PLAIN | dict(steps=0))
        kv.training.fine_tune(adapted, IMAGES, lora_rank=2, teacher=teacher, **PLAIN)
        backbone.trainable, backbone.get_layer("head").trainable = False, True
        own = keras.Model(backbone.input, backbone.output)
        kv.training.fine_tune(own, IMAGES, **PLAIN)
        assert moved(start, probed) == moved(start, backbone) == {"head"} and not moved(start, teacher)
        assert "stage_0_unit_0" in moved(start, adapted) and not moved(start, adapted, "moving_mean")

    def test_weight_decay_and_mixed_precision_leave_float32_statistics(self):
        start = arrays(model := randomized(jobs.BATCH_NORMED))
        options = PLAIN | dict(steps=1, weight_decay=1.0, precision="mixed_bfloat16", dropout_rate=0.2)
        kv.training.fine_tune(model, IMAGES, **options)
        expected = 0.9 * stem_statistics(start) + 0.1 * stem_moments(start)
        np.testing.assert_allclose(stem_statistics(arrays(model)), expected, atol=1e-3)

    def test_accumulation_is_exact_with_frozen_statistics(self):
        config = dataclasses.replace(jobs.BATCH_NORMED, frozen_statistics=True)
        start, whole, cut = arrays(randomized(config)), randomized(config), randomized(jobs.BATCH_NORMED)
        kv.training.fine_tune(whole, IMAGES, **PLAIN)
        kv.training.fine_tune(cut, IMAGES, accumulate=8, frozen_statistics=True, **PLAIN)
        np.testing.assert_allclose(jobs.weights(cut), jobs.weights(whole), atol=1e-5)
        assert len(moved(start, cut, "gamma")) == 4 and not moved(start, cut, "moving_mean")
        assert all(norm.is_live for norm in norms_of(cut))


def test_the_probe_sees_the_features_that_training_will():
    model, seen = kv.with_head(randomized(jobs.BATCH_NORMED), 5), []
    watch = keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.append(arrays(watch.model)))
    options = PLAIN | dict(steps=1, learning_rate=0.0, score_seen=True)
    loss = kv.training.fine_tune(model, IMAGES, IMAGES, callbacks=[watch], **options).history
    np.testing.assert_allclose(stem_statistics(seen[0]), stem_moments(seen[0]), atol=1e-4)
    assert loss["loss"] == pytest.approx(loss["val_loss"], abs=1e-2)


@pytest.mark.one_backend
def test_small_batches_are_warned_of_or_refused():
    model, recipe = randomized(jobs.BATCH_NORMED), kv.training.get_recipe("quick")
    with pytest.warns(UserWarning, match="sees 8 images at a time.*frozen_statistics=True"):
        follow_recipe(model, recipe.replace(accumulate=2))
    with pytest.raises(ValueError, match=r"one image at a time.*frozen_statistics=True"):
        follow_recipe(model, recipe.replace(accumulate=16))
