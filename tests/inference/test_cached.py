"""The three users of the cache: few-shot probes, `auto` and a teacher."""

import dataclasses
import errno
import io
import struct
import tracemalloc

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.data import reading
from keras_vit.inference import loop
from keras_vit.training.objectives.pseudo_labels import scores_of
from keras_vit.training.workflows.auto import backbone
from keras_vit.training.workflows.auto.images import Images
from tests.tiny import TINY_VIT, randomized

# Nothing here depends on the backend, and torch compiles nothing.
pytestmark = pytest.mark.backends("torch")

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), "uint8")


def network(seed=0, size=8, activation="tanh", first=None):
    keras.utils.set_random_seed(seed)
    layers = first or keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 3, activation=activation)
    head = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, bias_initializer="random_normal")
    return keras.Sequential([keras.Input((size, size, 3)), *layers, *head])


def auto(model, data, folder, on_error="raise"):
    return Images.read(
        data, backbone.backbones_of([model], data, False), folder, 3, on_error, False
    ).features[0]


def teacher(model, data, folder):
    return scores_of(model, data, False, 3, False, cache_dir=folder)


def few_shot(model, data, folder):
    return kv.evaluation.few_shot_transfer(model, data, data, [2], 4, cache_dir=folder)[2]


@pytest.fixture
def data(tmp_path):
    for index in range(8):
        Image.fromarray(PIXELS[index]).save(tmp_path / f"{index}.bmp")
    return kv.data.from_arrays([str(tmp_path / f"{i}.bmp") for i in range(8)], np.arange(8) % 2)


@pytest.fixture
def decoded(monkeypatch):
    seen, real = [], loop.prepare_one_of_many
    monkeypatch.setattr(loop, "prepare_one_of_many", lambda *a: seen.append(1) or real(*a))
    return seen


@pytest.mark.parametrize("use", [auto, teacher, few_shot])
def test_the_cache_is_used_for_the_same_model_and_content_only(use, data, decoded, tmp_path):
    def cost(model):
        expected = use(model, data, tmp_path / f"empty {len(list(tmp_path.iterdir()))}")
        decoded.clear()
        np.testing.assert_allclose(use(model, data, tmp_path / "cache"), expected, atol=1e-3)
        return len(decoded)

    assert [cost(network()), cost(network())] == [8, 0]
    Image.fromarray(PIXELS[8]).save(data.raw(3))  # The same name and size.
    assert cost(network()) == 1
    for path in tmp_path.glob("cache/*/*"):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    others = network(), network(seed=1), network(size=6), network(activation="relu")
    assert [cost(each) for each in others] == [8] * 4


@pytest.mark.parametrize("use", [auto, teacher, few_shot])
def test_an_edit_to_a_users_layer_or_other_preprocessing_is_noticed(use, data, decoded, tmp_path):
    def with_own(body):
        scope = {"keras": keras, "__name__": "script"}
        exec(f"class Own(keras.layers.Layer):\n    def call(self, x):\n        return {body}", scope)
        return network(first=scope["Own"]())

    def vit(**rule):
        config = dataclasses.replace(TINY_VIT, depth=1, classes=2)
        return randomized(config, preprocessing=kv.config.Preprocessing(**rule))

    costs = []
    for model in (*map(with_own, ["x / 2", "x / 2", "x / 3"]), vit(), vit(), vit(crop_fraction=0.5)):
        decoded.clear()
        use(model, data, tmp_path / "cache")
        costs.append(len(decoded))
    assert costs == [8, 0, 8] * 2


@pytest.mark.parametrize("use", [teacher, few_shot])
def test_it_changes_no_result(use, data, tmp_path):
    use(network(), data.subset([6, 1, 4, 3]), tmp_path / "cache")
    np.testing.assert_allclose(
        use(network(), data, tmp_path / "cache"), use(network(), data, None), atol=1e-3
    )


def test_an_interrupted_teacher_keeps_its_work_and_ends_the_same(data, decoded, tmp_path, monkeypatch):
    shapes, real = [], loop.forward

    def forward(model, batch, *more, **options):
        shapes.append(len(batch))
        if len(shapes) == 3:
            raise KeyboardInterrupt
        return real(model, batch, *more, **options)

    whole = teacher(network(), data, None)
    monkeypatch.setattr(loop, "forward", forward)
    with pytest.raises(KeyboardInterrupt):
        teacher(network(), data, tmp_path / "cache")
    np.testing.assert_array_equal(teacher(network(), data, tmp_path / "cache"), whole)
    assert shapes == [3] * 4


def test_a_file_that_changes_after_it_was_hashed_is_not_cached(data, tmp_path):
    one, digests = backbone.backbones_of([network()], data, False)[0], reading.content_digests(data)
    expected = auto(network(), data, tmp_path / "empty")
    Image.fromarray(PIXELS[8]).save(data.raw(5))
    with pytest.raises(kv.data.ImageError, match=r"5\.bmp: it changed while"):
        one.features(data, digests, tmp_path / "cache", 3, "raise", False)
    assert one.features(data, digests, tmp_path / "cache", 3, "skip", False)[1].sum() == 7
    Image.fromarray(PIXELS[5]).save(data.raw(5))
    np.testing.assert_allclose(auto(network(), data, tmp_path / "cache"), expected, atol=1e-6)


@pytest.mark.parametrize("side", [8, 30_000])
def test_a_large_file_is_never_held_in_memory(side, data, tmp_path, monkeypatch):
    monkeypatch.setattr(kv.data.images.decode, "_MAX_BYTES_IN_MEMORY", 2**20)
    model = network()
    with open(data.raw(0), "r+b") as file:
        file.seek(18), file.write(struct.pack("<ii", side, side)), file.truncate(2**25)
    tracemalloc.start()
    try:
        if side == 8:
            np.testing.assert_allclose(
                auto(model, data, tmp_path / "cache"), kv.embed(model, data), atol=1e-6
            )
        else:
            with pytest.raises(kv.data.ImageError, match=r"0\.bmp: it has more than"):
                auto(model, data, tmp_path / "cache")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_large_features_go_to_a_temporary_file_or_say_why_not(data, tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def writelines(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    expected = auto(network(), data, tmp_path / "cache")
    # Each entry is a hash and four features, which leaves no room for a picture.
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/**/*.*")) == 8 * (32 + 4 * 4)
    monkeypatch.setattr(backbone, "_MAX_BYTES_IN_MEMORY", 0)
    np.testing.assert_array_equal(auto(network(), data, tmp_path / "cache"), expected)
    monkeypatch.setattr(backbone.tempfile, "TemporaryFile", Full)
    with pytest.raises(OSError, match=r"temporary folder .*: No space left on device\. .*TMPDIR"):
        auto(network(), data, tmp_path / "cache")
