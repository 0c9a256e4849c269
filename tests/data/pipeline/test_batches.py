import itertools
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import prepare
from keras_vit.config import Preprocessing
from keras_vit.data import (
    Augmentation,
    InputSpec,
    RandAugment,
    evaluation_batches,
    from_arrays,
    training_batches,
)
from keras_vit.data.pipeline import batches as batches_module
from keras_vit.training import feeding

one_backend = pytest.mark.one_backend

SPEC = InputSpec(8)
NOISE = from_arrays(np.random.default_rng(0).integers(0, 256, (10, 12, 14, 3), np.uint8), np.arange(10) % 3)
# Image i is all 20 * i and has class i, so pixels tell what the targets must be.
SHADES = 20 * np.arange(10)
PLAIN = from_arrays(np.broadcast_to(SHADES.reshape(10, 1, 1, 1), (10, 8, 8, 3)), range(10))
EVERYTHING = Augmentation(randaugment=RandAugment(), erasing=0.5, mixup=0.8, cutmix=1, repeats=2)


def take(count, data=NOISE, batch_size=6, **options):
    return list(itertools.islice(training_batches(data, SPEC, batch_size=batch_size, **options), count))


def joined(batches):
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def assert_same(batches, others):
    for left, right in zip(joined(batches), joined(others), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


@one_backend
@pytest.mark.parametrize("batch_size", [1, 4, 25])
def test_each_epoch_is_a_new_order_of_every_image(batch_size):
    images, targets, weights = joined(take(100 // batch_size, PLAIN, batch_size))
    assert images.dtype == targets.dtype == weights.dtype == np.float32 and (weights == 1).all()
    np.testing.assert_array_equal(images[:, 0, 0, 0], targets @ SHADES)
    epochs = targets.argmax(axis=1).reshape(10, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 10
    other_seed = joined(take(10, PLAIN, 10, seed=1))[1].argmax(axis=1).reshape(10, 10)
    assert len(np.unique(np.concatenate([epochs, other_seed]), axis=0)) == 20


@one_backend
def test_workers_pieces_shards_and_resuming_change_nothing(monkeypatch):
    options = dict(augmentation=EVERYTHING, class_weights="balanced", seed=3)
    whole = take(8, workers=0, **options)
    assert_same(take(8, workers=3, **options), whole)
    assert_same(take(3, start_step=5, **options), whole[5:])
    for count in (2, 6):
        shards = [take(8, shard=(index, count), **options) for index in range(count)]
        assert_same([joined(parts) for parts in zip(*shards, strict=True)], whole)
    monkeypatch.setattr("keras_vit.data.pipeline.batches._PIECE_BYTES", 1700)
    assert_same(take(8, **options), whole)
    assert_same(take(1, start_step=7, shard=(1, 2), **options), [[x[3:] for x in whole[7]]])


@one_backend
def test_a_late_step_is_reached_without_the_earlier_ones():
    assert_same(take(1, start_step=10**12 + 1), take(2, start_step=10**12)[1:])


@one_backend
def test_an_image_is_augmented_anew_each_time():
    images = joined(take(5, NOISE.subset([0]), 2, augmentation=Augmentation(randaugment=RandAugment())))[0]
    assert len(np.unique(images, axis=0)) == 10


@one_backend
def test_repeats_share_a_batch_but_are_not_neighbours():
    labels = np.array(
        [batch[1].argmax(axis=1) for batch in take(5, PLAIN, augmentation=Augmentation(repeats=3))]
    )
    assert (labels == np.tile(labels[:, :2], 3)).all() and sorted(labels[:, :2].ravel()) == list(range(10))


@one_backend
def test_mixup_blends_with_the_batch_rolled_by_one():
    shares = []
    for plain, mixed in zip(
        take(60, PLAIN, 5), take(60, PLAIN, 5, augmentation=Augmentation(mixup=1)), strict=True
    ):
        shares.append(share := mixed[1].max())
        for before, after in zip(plain, mixed, strict=True):
            np.testing.assert_allclose(
                after, share * before + (1 - share) * np.roll(before, 1, axis=0), atol=1e-4
            )
    # The larger of a uniform draw and its complement is uniform from a half to one.
    assert min(shares) >= 0.5 and np.mean(shares) == pytest.approx(0.75, abs=0.05)


@one_backend
def test_cutmix_targets_are_the_shares_of_area():
    images, targets, _ = joined(take(20, PLAIN, 5, augmentation=Augmentation(cutmix=1)))
    np.testing.assert_allclose((images[..., None] == SHADES).mean(axis=(1, 2, 3)), targets, atol=1e-6)
    assert (targets.max(axis=1) < 1).mean() > 0.7


@one_backend
def test_with_both_each_batch_gets_one():
    batches = take(100, PLAIN, 2, augmentation=Augmentation(mixup=1, cutmix=1))
    assert 35 < sum(np.isin(images, SHADES).all() for images, _, _ in batches) < 65


@one_backend
def test_class_weights_follow_their_images_through_mixing():
    per_class = np.arange(10.0)
    _, targets, weights = joined(take(4, PLAIN, class_weights=per_class))
    np.testing.assert_array_equal(weights, targets @ per_class)
    shares = joined(take(4, PLAIN, augmentation=Augmentation(mixup=1)))[1]
    _, targets, weights = joined(take(4, PLAIN, augmentation=Augmentation(mixup=1), class_weights=per_class))
    np.testing.assert_allclose(weights[:, None] * targets, shares * per_class, atol=1e-5)


@one_backend
def test_evaluation_pads_and_shards_in_order():
    assert [len(batch[0]) for batch in evaluation_batches(PLAIN, SPEC, batch_size=4)] == [4, 4, 2]
    batches = evaluation_batches(PLAIN, SPEC, batch_size=4, pad=True)
    images, targets, weights = joined(batches)
    assert weights.tolist() == [1] * 10 + [0] * 2
    assert images[:10, 0, 0, 0].tolist() == SHADES.tolist() and (targets == np.eye(12, 10)).all()
    shards = [evaluation_batches(PLAIN, SPEC, batch_size=4, shard=(index, 2)) for index in range(2)]
    assert_same([joined(parts) for parts in zip(*shards, strict=True)], batches)


@one_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(shard=(0, 4)), "multiple of 4"),
        (dict(shard=(2, 2)), "index below the count"),
        (dict(batch_size=0), "batch_size"),
        (dict(start_step=-1), "start_step"),
        (dict(data=NOISE.subset([])), "empty"),
        (dict(data=(NOISE, NOISE)), "one Dataset"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        take(1, **options)


def test_fit_learns_and_plain_metrics_count_the_images_alone():
    data = from_arrays([PLAIN.raw(index) for index in (0, 1, 7, 8, 9)], [0, 0, 1, 1, 1])
    layers = [keras.layers.Rescaling(0.01, -1), keras.layers.GlobalAveragePooling2D()]
    head = keras.layers.Dense(2, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, head])
    model.compile(keras.optimizers.SGD(0.5), "categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        training_batches(data, model, batch_size=4), steps_per_epoch=3, epochs=2, shuffle=False, verbose=0
    )
    one_wrong = from_arrays([data.raw(index) for index in range(5)], [0, 0, 1, 1, 0])
    pixels, targets = prepare(model, data), one_wrong.targets(range(5))
    expected = model.evaluate(pixels, targets, return_dict=True, verbose=0)
    batches = evaluation_batches(one_wrong, model, batch_size=4)
    assert expected["accuracy"] == pytest.approx(0.8)
    assert model.evaluate(batches, return_dict=True, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert feeding.evaluate(model, batches) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="weighted_metrics"):
        evaluation_batches(one_wrong, model, batch_size=4, shard=(0, 2))
    padded = evaluation_batches(one_wrong, SPEC, batch_size=4, pad=True)
    with pytest.raises(ValueError, match="weighted_metrics"):
        feeding.evaluate(model, padded)
    model = keras.Sequential([model])  # JAX would reuse the former step for as long as that is uncollected.
    model.compile(loss="categorical_crossentropy", weighted_metrics=["accuracy"])
    assert feeding.evaluate(model, padded) == pytest.approx(expected, rel=1e-5)


def test_keras_layers_mix_targets_and_replay_on_resuming():
    layers = [keras.layers.Pipeline([keras.layers.MixUp(alpha=1.0)]), keras.layers.GaussianNoise(0.5)]
    options = dict(data=PLAIN, augmentation=Augmentation(layers=layers))
    batches = take(3, workers=2, **options)
    images, targets, _ = joined(batches)
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), targets @ SHADES, atol=0.2)
    assert (targets.max(axis=1) < 0.99).mean() > 0.5 and images.std(axis=(1, 2, 3)).min() > 0.3
    assert_same(take(1, start_step=2, workers=0, **options), batches[2:])


@one_backend
def test_layers_must_keep_the_size():
    with pytest.raises(ValueError, match="must keep it"):
        take(1, augmentation=Augmentation(layers=[lambda images: images[:, :4]]))


@one_backend
def test_a_script_without_a_main_guard_runs_once_and_ends(tmp_path):
    (tmp_path / "script.py").write_text(
        "import numpy as np\n"
        "from keras_vit import data\n"
        "photos = data.from_arrays(np.zeros((4, 99, 99, 3), np.uint8), range(4))\n"
        "batches = iter(data.training_batches(photos, data.InputSpec(80), batch_size=2, workers=2))\n"
        "print(next(batches)[0].shape)\n"
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout) == (0, "(2, 80, 80, 3)\n"), done.stderr


def with_filter(**rule):
    return InputSpec(8, 3, Preprocessing(**rule))


FLOATS_LAST = from_arrays([NOISE.raw(0), NOISE.raw(1) / 2], [0, 1])


@one_backend
@pytest.mark.parametrize(
    ("data", "spec", "augmentation", "dtype"),
    [
        (NOISE, SPEC, {}, "uint8"),
        (NOISE, SPEC, dict(crop="pad", randaugment=RandAugment(), cutmix=1), "uint8"),
        (NOISE, with_filter(antialias=False), dict(randaugment=RandAugment()), "uint8"),
        (NOISE, with_filter(antialias=False), dict(interpolation="bicubic"), "uint8"),
        (from_arrays([Image.fromarray(NOISE.raw(0))], [0]), InputSpec(8, 1), {}, "uint8"),
        (NOISE, with_filter(antialias=False), {}, "float32"),
        (NOISE, with_filter(interpolation="area"), {}, "float32"),
        (NOISE, InputSpec(8, rescale=True), {}, "float32"),
        (NOISE, SPEC, dict(mixup=1), "float32"),
        (NOISE, SPEC, dict(erasing=1), "float32"),
        (NOISE, SPEC, dict(layers=[lambda images: images / 2]), "float32"),
        (FLOATS_LAST, SPEC, {}, "float32"),
    ],
)
def test_uint8_is_given_only_where_it_changes_no_value(data, spec, augmentation, dtype):
    options = dict(batch_size=4, augmentation=Augmentation(**augmentation))
    small, usual = (
        joined(itertools.islice(training_batches(data, spec, uint8=uint8, **options), 4))
        for uint8 in (True, False)
    )
    assert (small[0].dtype, usual[0].dtype) == (dtype, "float32")
    assert_same([[small[0].astype("float32"), *small[1:]]], [usual])
    small, usual = (joined(evaluation_batches(data, spec, batch_size=4, uint8=x))[0] for x in (True, False))
    assert (small == usual).all() and (augmentation or small.dtype == dtype)


@one_backend
def test_pieces_are_joined_off_the_callers_thread(monkeypatch):
    threads, join = set(), batches_module._join
    monkeypatch.setattr(batches_module, "_PIECE_BYTES", 1700)
    monkeypatch.setattr(
        batches_module, "_join", lambda *x: threads.add(threading.current_thread()) or join(*x)
    )
    take(3)
    assert threads and threading.current_thread() not in threads


@one_backend
def test_layers_get_the_whole_batch_before_it_is_rescaled(monkeypatch):
    monkeypatch.setattr(batches_module, "_PIECE_BYTES", 1700)
    flipped, plain = (
        next(iter(training_batches(NOISE, InputSpec(8, rescale=True), batch_size=6, augmentation=each)))[0]
        for each in (Augmentation(layers=[lambda images: 255 - images[::-1]]), Augmentation())
    )
    np.testing.assert_allclose(flipped, -plain[::-1], atol=1e-6)
