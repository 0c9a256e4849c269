import dataclasses
import threading
import tracemalloc

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit import inference
from tests.tiny import TINY_BIT, TINY_HYBRID, TINY_VIT, pixels, randomize, randomized, run

NAMES = list("abcde")
X = pixels((16, 16), count=7)


@pytest.fixture(scope="module")
def model():
    return randomized(TINY_VIT, class_names=NAMES)


@pytest.fixture
def photos(tmp_path):
    for index, image in enumerate(X):
        Image.fromarray(image.astype("uint8")).save(tmp_path / f"{index}.png")
    return sorted(tmp_path.iterdir())


def scores(results):
    return np.array([[score for _, _, score in sorted(result.top)] for result in results])


@pytest.mark.oldest_keras
def test_every_kind_of_input_gives_the_models_scores_in_order(model, photos):
    expected = run(model, X)
    kinds = (
        photos[0].parent,
        photos,
        X,
        [Image.open(p) for p in photos],
        iter(X),
        kv.data.from_arrays(X, [0] * 6 + [1]),
    )
    for images in kinds:
        np.testing.assert_allclose(scores(kv.classify(model, images, batch_size=7)), expected, atol=1e-6)
    results = kv.classify(model, photos, top=2)
    assert [r.source for r in results] == list(map(str, photos))
    assert [(i, name) for i, name, _ in results[3].top] == [
        (i, NAMES[i]) for i in np.argsort(-expected[3])[:2]
    ]
    np.testing.assert_array_equal(kv.prepare(model, photos), X)
    assert kv.classify(model, []) == [] and kv.embed(model, []).shape == (0, 32)


@pytest.mark.one_backend
def test_a_short_last_batch_keeps_the_shape(model, monkeypatch):
    shapes, predict = [], model.predict_on_batch
    monkeypatch.setattr(model, "predict_on_batch", lambda x: shapes.append(len(x)) or predict(x))
    for images, expected in ((iter(X), [4, 4]), (X[:5], [3, 3]), (X[0], [1]), (iter(X[:3]), [3])):
        shapes.clear()
        kv.classify(model, images, batch_size=4)
        assert shapes == expected


@pytest.mark.one_backend
def test_the_next_batch_is_decoded_while_the_model_runs(model, monkeypatch):
    decoded, prepare, predict = (
        threading.Semaphore(0),
        inference.loop.prepare_one_of_many,
        model.predict_on_batch,
    )
    monkeypatch.setattr(inference.loop, "prepare_one_of_many", lambda *a: (prepare(*a), decoded.release())[0])

    def predict_after_two_batches(x):
        assert all(decoded.acquire(timeout=30) for _ in range(8))
        return predict(x)

    monkeypatch.setattr(model, "predict_on_batch", predict_after_two_batches)
    assert next(inference.iter_classify(model, iter(pixels((16, 16), 12)), batch_size=4)).source == 0


@pytest.mark.one_backend
def test_memory_does_not_grow_with_the_number_of_files(model, photos):
    def peak(count):
        tracemalloc.start()
        assert sum(1 for _ in inference.iter_classify(model, (photos[0] for _ in range(count)))) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(32)
    # Keeping the 900 extra images would take 2.7 MB.
    assert peak(1000) < peak(100) + 500_000


@pytest.mark.one_backend
def test_an_unreadable_file_is_named_or_skipped_and_counted(model, photos):
    photos[2].write_bytes(photos[2].read_bytes()[:100])
    photos[5].write_text("not a picture")
    with pytest.raises(kv.data.ImageError, match=r"2\.png"):
        kv.classify(model, photos)
    with pytest.warns(UserWarning, match="Skipped 2 of 7"):
        results = kv.classify(model, photos, on_error="skip")
    assert [i for i, r in enumerate(results) if r.error and not r.top] == [2, 5] and "5.png" in results[
        5
    ].error
    good = [0, 1, 3, 4, 6]
    np.testing.assert_allclose(scores([results[i] for i in good]), run(model, X)[good], atol=1e-6)


@pytest.mark.one_backend
def test_scaled_floats_are_refused(model):
    with pytest.raises(ValueError, match=r"must be 0\.\.255"):
        kv.classify(model, X / 255)


@pytest.mark.one_backend
@pytest.mark.parametrize("multi_label", [False, True])
def test_logits_become_the_heads_probabilities(multi_label):
    config = dataclasses.replace(TINY_VIT, multi_label=multi_label)
    expected = run(randomized(config), X)
    logits = randomized(config, classifier_activation=None)
    np.testing.assert_allclose(scores(kv.classify(logits, X)), expected, atol=1e-6)
    for result, row in zip(kv.classify(logits, X, top=None, threshold=0.3), expected, strict=True):
        assert sorted(name for _, name, _ in result.top) == [str(i) for i in np.flatnonzero(row >= 0.3)]


@pytest.mark.one_backend
def test_names_follow_a_wrapped_classifier_but_not_a_users_own_head(model):
    images = keras.Input((16, 16, 3))
    wrapped = keras.Model(images, model(keras.layers.RandomFlip()(images)))
    assert kv.classify(wrapped, X) == kv.classify(model, X)
    np.testing.assert_allclose(kv.embed(wrapped, X), kv.embed(model, X), atol=1e-6)
    own = keras.Model(images, keras.layers.Dense(5, "softmax")(model(images)))
    assert {name for _, name, _ in kv.classify(own, X)[0].top} == set("01234")
    np.testing.assert_allclose(kv.embed(own, X), run(model, X), atol=1e-6)


@pytest.mark.parametrize(
    "config", [dataclasses.replace(TINY_VIT, pre_logits=True), TINY_BIT], ids=["vit", "bit"]
)
def test_embed_gives_the_heads_input(config):
    model, x = randomized(config, classifier_activation=None), pixels(config.image_size)
    kernel, bias = model.get_layer("head").get_weights()
    np.testing.assert_allclose(kv.embed(model, x) @ kernel + bias, run(model, x), atol=1e-5)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "config",
    [dataclasses.replace(TINY_HYBRID, depth=1, distillation_token=True), TINY_BIT],
    ids=["hybrid", "bit"],
)
def test_a_classifiers_grid_is_its_backbones_output(config):
    model, x = randomized(config), pixels(config.image_size)
    expected = run(randomized(config, include_top=False), x)
    wrapped = keras.Sequential([keras.layers.RandomFlip(), model])
    np.testing.assert_allclose(kv.embed(wrapped, x, grid=True), expected, atol=1e-5)
    assert kv.embed(model, [], grid=True).shape == (0, *expected.shape[1:])
    with pytest.raises(ValueError, match=r'layer="head" .* has no grid'):
        kv.embed(model, x, "head", grid=True)


@pytest.mark.one_backend
@pytest.mark.parametrize("function", [kv.embed, kv.predict])
def test_a_skipped_image_keeps_its_row_as_nan(function, model, photos):
    expected = function(model, photos)
    photos[2].write_text("no")
    with pytest.raises(kv.data.ImageError, match=r"2\.png"):
        function(model, photos)
    expected[2] = np.nan
    with pytest.warns(UserWarning, match="Skipped 1 of"):
        np.testing.assert_allclose(function(model, photos, on_error="skip"), expected, atol=1e-6)
        np.testing.assert_array_equal(function(model, photos[2], on_error="skip"), expected[2:3])


@pytest.mark.one_backend
def test_embed_follows_the_weights_and_reads_other_layers():
    backbone = randomized(TINY_VIT, include_top=False)
    first = kv.embed(backbone, X)
    randomize(backbone, seed=1)
    tap = keras.Model(
        backbone.input, [backbone.get_layer(name).output for name in ("block_0", "encoder_norm")]
    )
    block, last = run(tap, X)
    np.testing.assert_allclose(kv.embed(backbone, X), last[:, 0], atol=1e-5)
    np.testing.assert_allclose(kv.embed(backbone, X, layer="block_0"), block[:, 0], atol=1e-5)
    assert np.abs(first - last[:, 0]).max() > 0.1


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: kv.classify(m, X, top=0), "top=0"),
        (lambda m: kv.classify(m, X, threshold=50), "threshold=50"),
        (lambda m: kv.classify(m, X, batch_size=0), "batch_size=0"),
        (lambda m: kv.classify(m, X, on_error="ignore"), 'on_error="ignore"'),
        (lambda m: kv.embed(m, X, layer="blocks"), 'layer="blocks" .* block_0'),
        (lambda m: kv.classify(randomized(TINY_VIT, include_top=False, pooling="token"), X), "has no head"),
        (lambda m: kv.classify(randomized(dataclasses.replace(TINY_VIT, classes=0)), X), "has no head"),
        (lambda m: kv.classify(randomized(TINY_BIT, include_top=False), X), "has no head"),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


@pytest.mark.one_backend
def test_decode_predictions_names_classes_as_keras_does():
    scores = np.zeros((1, 1000))
    scores[0, [285, 0, 999]] = 0.5, 0.3, 0.2
    assert kv.decode_predictions(scores, top=3) == [
        [("n02124075", "Egyptian_cat", 0.5), ("n01440764", "tench", 0.3), ("n15075141", "toilet_tissue", 0.2)]
    ]
    with pytest.raises(ValueError, match=r"\(1, 10\)"):
        kv.decode_predictions(scores[:, :10])


@pytest.mark.one_backend
def test_a_users_logits_become_probabilities_and_operations_count_as_their_layers():
    ours = randomized(TINY_VIT, class_names=NAMES, classifier_activation=None)
    logits = run(ours, X)
    softmax = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    for output in (ours.get_layer("head").output, keras.ops.softmax(ours.output)):
        np.testing.assert_allclose(
            scores(kv.classify(keras.Model(ours.input, output), X)), softmax, atol=1e-6
        )
    sliced = kv.classify(keras.Model(ours.input, ours.output[:, 3:]), X)
    assert {name for _, name, _ in sliced[0].top} == {"0", "1"}
    binary = randomized(TINY_VIT, classes=1, classifier_activation=None)
    np.testing.assert_allclose(scores(kv.classify(binary, X)), 1 / (1 + np.exp(-run(binary, X))), atol=1e-6)


@pytest.mark.one_backend
def test_a_wrapped_model_embeds_as_it_does_alone():
    backbone = randomized(TINY_VIT, include_top=False)
    wrapped = keras.Sequential([keras.layers.RandomFlip(), backbone])
    for layer in ("pre_logits", "block_0"):
        np.testing.assert_allclose(kv.embed(wrapped, X, layer), kv.embed(backbone, X, layer), atol=1e-6)


@pytest.mark.one_backend
def test_pixels_are_rescaled_exactly_once():
    bare, images = randomized(TINY_VIT, include_preprocessing=False), keras.Input((16, 16, 3))
    np.testing.assert_allclose(kv.prepare(bare, X), X / 127.5 - 1, atol=1e-6)
    stem = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(3, 1)])
    for model in (
        keras.Sequential([images, keras.layers.Rescaling(1 / 127.5, -1), bare]),
        keras.Model(images, bare(images / 127.5 - 1)),
        kv.VisionTransformer(TINY_VIT, stem=stem, include_preprocessing=False),
    ):
        np.testing.assert_array_equal(kv.prepare(model, X), X)


@pytest.mark.one_backend
def test_a_regression_head_gives_values_and_no_classes():
    model = randomized(dataclasses.replace(TINY_VIT, depth=1, classes=2, regression=True))
    kernel, bias = model.get_layer("head").get_weights()
    np.testing.assert_allclose(kv.predict(model, X), kv.embed(model, X) @ kernel + bias, atol=1e-5)
    assert kv.predict(model, []).shape == (0, 2)
    data = kv.data.from_arrays(X[:2], [0, 1])
    for refuses in (kv.classify, kv.evaluation.report, kv.training.fine_tune):
        with pytest.raises(ValueError, match="regression head"):
            refuses(model, data)


def test_a_model_that_gives_maps_predicts_them():
    backbone = randomized(dataclasses.replace(TINY_VIT, depth=1), include_top=False)
    model = keras.Model(backbone.input, keras.layers.UpSampling2D(2)(keras.layers.Dense(2)(backbone.output)))
    expected = run(model, X)
    assert expected.ndim == 4 and kv.predict(model, []).shape == (0, *expected.shape[1:])
    with pytest.warns(UserWarning, match="Skipped 1 of"):
        maps = kv.predict(model, [b"no picture", *X], batch_size=3, on_error="skip")
    np.testing.assert_allclose(maps[1:], expected, atol=1e-4)
    assert np.isnan(maps[0]).all()
    with pytest.raises(ValueError, match="must have one output"):
        kv.predict(keras.Model(model.input, [model.output, backbone.output]), X)


@pytest.mark.one_backend
def test_a_head_that_was_never_trained_gives_no_classes_and_no_score(model):
    new, data = kv.with_head(model, ["a", "b"]), kv.data.from_arrays(X[:2], ["a", "b"])
    for refuses in (kv.classify, kv.evaluation.report, kv.evaluation.real_accuracy):
        with pytest.raises(ValueError, match=r"never trained.*fine_tune"):
            refuses(new, data)
    with pytest.raises(ValueError, match=r"teacher .* never trained"):
        kv.training.with_pseudo_labels(data, X, new)
    assert kv.embed(new, data).any()
