import dataclasses
import gc
import signal
import weakref

import keras
import numpy as np
import pytest

import keras_vit as kv
from benchmarks.reliability.threads_and_interrupts import right_from_threads, usable_after_interrupts
from keras_vit.devices import cluster
from keras_vit.inference.forward import _shared_sizes, forward
from tests.tiny import TINY_VIT, pixels, randomized, run

X = pixels((16, 16), count=32)


class Watch(keras.layers.Layer):
    def __init__(self, see):
        super().__init__()
        self.see = see

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        self.see(x)
        return x


def small(*more):
    plain = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3), keras.layers.Dense(3)
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 255), *plain, *more])


def test_threads_and_interrupts_leave_the_model_and_its_results_alone():
    model = randomized(dataclasses.replace(TINY_VIT, depth=1))
    assert right_from_threads(model, X[:2], calls=60, threads=4) == 60
    assert usable_after_interrupts(model, X[:2], interrupts=10) == 10


@pytest.mark.backends("jax", "torch")
@pytest.mark.parametrize(("presses", "finished"), [(1, [True]), (2, [])])
def test_a_first_ctrl_c_waits_for_the_batch_and_a_second_does_not(presses, finished):
    seen, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    def press(_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        seen.append(True)

    with pytest.raises(KeyboardInterrupt):
        kv.classify(small(Watch(press), keras.layers.Softmax()), X[0])
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler and seen == finished


@pytest.mark.backends("jax")
@pytest.mark.parametrize(
    ("platform", "side", "patch", "batch"),
    [
        ("cpu", 224, 14, 8),
        ("cpu", 224, 32, 16),
        ("cpu", 704, 16, 1),
        ("cpu", 32, 4, 16),
        ("gpu", 224, 14, 16),
    ],
)
def test_a_cpu_gets_few_large_images_at_once(platform, side, patch, batch, monkeypatch):
    here, traced = dataclasses.replace(cluster.current(), platform=platform), []
    monkeypatch.setattr(cluster, "current", lambda: here)
    layers = Watch(lambda x: traced.append(len(x))), kv.layers.PatchEmbedding(2, patch)
    model = keras.Sequential([keras.Input((side, side, 3)), *layers, keras.layers.GlobalAveragePooling1D()])
    images = pixels((side, side), count=2 if batch == 1 else 16)
    np.testing.assert_allclose(kv.predict(model, images), run(model, images), rtol=1e-3, atol=1e-2)
    assert traced[0] == batch


@pytest.mark.backends("jax")
def test_any_count_up_to_32_takes_one_of_six_compilations():
    traced = []
    model = small(Watch(lambda x: traced.append(len(x))))
    expected = run(model, X)
    traced.clear()
    for count in (13, *range(1, 33)):
        np.testing.assert_allclose(kv.predict(model, X[:count]), expected[:count], atol=1e-6)
    assert traced == [13, 1, 4, 8, 16, 32]
    for limit in (5, 32, 100):
        for count in range(1, limit):
            sizes = list(_shared_sizes(count, limit))
            assert max(sizes) <= limit and 0.75 * sum(sizes) <= count <= sum(sizes)


@pytest.mark.backends("jax")
def test_the_compiled_function_follows_the_model_and_does_not_keep_it():
    model = small(keras.layers.Dense(3))
    for thawed in (-1, -2):  # Layers of one shape, whose weights must not change places.
        model.trainable = False
        model.layers[thawed].trainable = True
        np.testing.assert_allclose(forward(model, X), model(X), atol=1e-6)
    model.add(keras.layers.Softmax())
    np.testing.assert_allclose(forward(model, X).sum(axis=1), 1, atol=1e-6)
    kv.embed(model, X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
