"""Classifiers that say "unknown"."""

import csv
import functools
import json

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import keras_vit as kv
from keras_vit.models import surgery
from keras_vit.models.novelty import familiar_of, points_model, set_familiar
from keras_vit.probes import novelty
from keras_vit.probes.ridge import Targets
from keras_vit.training import fine_tune
from keras_vit.training.workflows.auto import backbone
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_EFFICIENTNET, TINY_VIT, randomized, run
from tests.training import toys
from tests.training.toys import NAMES, SHALLOW, classifier, colour_images

colours = functools.partial(toys.colours, strength=200)
OWN = colour_images(12, seed=1, strength=200)[0]
FOREIGN = np.stack(
    [np.full((16, 16, 3), colour, "uint8") for colour in (0, 255, (255, 0, 255), (0, 255, 255))]
)


def distances(model, images=FOREIGN):
    return [each.distance for each in kv.classify(model, images)]


def assert_tells(model):
    assert np.mean([each.unknown for each in kv.classify(model, OWN)]) < 0.2
    found = kv.classify(model, FOREIGN, top=None)
    assert all(each.unknown for each in found)
    scores = [[score for _, _, score in sorted(each.top)] for each in found]
    np.testing.assert_allclose(scores, run(model, FOREIGN.astype("float32")), atol=1e-5)


@pytest.fixture(scope="module")
def fitted():
    fine_tune(model := classifier(), colours(60), epochs=0, verbose=0)
    return model


@pytest.mark.one_backend
@pytest.mark.parametrize("seed", range(5))
def test_each_image_is_measured_against_the_centres_of_the_other_groups(seed):
    random = np.random.default_rng(seed)
    points, labels, groups = random.normal(size=(30, 5)), random.integers(0, 8, 30), random.integers(0, 9, 30)
    familiar, found = novelty.fit(points, Targets.one_hot(labels, 8), groups)
    for row in range(30):
        others = groups != groups[row]
        centres = [points[others & (labels == each)].mean(axis=0) for each in np.unique(labels[others])]
        assert found[row] * familiar.limit == pytest.approx(cdist(points[[row]], centres).min())


@pytest.mark.one_backend
@pytest.mark.parametrize("count", [20, 100, 1000])
def test_about_one_new_image_in_a_hundred_is_unknown(count):
    random, shares = np.random.default_rng(0), []
    for _ in range(20_000 // count):
        labels = np.arange(count + 500) % 4
        points = random.normal(size=(4, 50))[labels] + random.normal(size=(len(labels), 50))
        familiar, _ = novelty.fit(points[:count], Targets.one_hot(labels[:count], 4), None)
        shares.append(np.mean(novelty.distances(points[count:], familiar) > familiar.limit))
    assert 0.005 < np.mean(shares) < 0.03


def test_it_survives_saving_and_surgery_that_keeps_the_features(fitted, tmp_path):
    assert_tells(fitted)
    fitted.save(tmp_path / "model.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        kv.load_pretrained(tmp_path / "model.keras", pixel_max=4095),
        kv.merge_lora(kv.with_lora(fitted, 2)),
        keras.Sequential([keras.Input((16, 16, 3)), fitted]),
    ):
        np.testing.assert_allclose(distances(copy), distances(fitted), rtol=1e-3)


@pytest.mark.backends("torch")
def test_adapters_count_as_a_change_and_a_name_like_theirs_does_not(fitted):
    body = randomized(TINY_VIT, include_top=False, pooling="avg")
    flowers = keras.Sequential([keras.Input((16, 16, 3)), body, keras.layers.Dense(3)], name="flora")
    set_familiar(flowers, familiar_of(fitted))
    flowers.quantize("int8")
    assert familiar_of(flowers)
    adapted = kv.with_lora(fitted, 2)
    assert familiar_of(adapted)
    up = adapted.get_layer("block_0").attention.query_lora.up
    up.assign(keras.ops.ones(up.shape))
    assert familiar_of(adapted) is None


@pytest.mark.one_backend
def test_a_model_whose_features_have_changed_no_longer_says(fitted):
    trained = kv.with_config(fitted)
    assert familiar_of(trained)
    trained.compile("sgd", "sparse_categorical_crossentropy")
    trained.train_on_batch(OWN.astype("float32"), np.zeros(12, int))
    for other in (trained, kv.with_config(trained), kv.with_resolution(fitted, 24), kv.with_head(fitted, 3)):
        assert familiar_of(other) is None
    assert {(each.unknown, each.distance) for each in kv.classify(trained, FOREIGN)} == {(False, None)}
    assert kv.evaluation.report(trained, colours(6, seed=1)).unknown is None


@pytest.mark.one_backend
@pytest.mark.parametrize("blocks", [(), ("block_0",), ("block_0", "pre_logits")])
def test_auto_measures_as_its_model_does(blocks, monkeypatch):
    taps = [x for x in ("block_0/token", "block_0/avg", "pre_logits") if x.partition("/")[0] in blocks]
    monkeypatch.setattr(backbone, "_sets", lambda _: [*[tuple(taps)] * bool(taps), ("pre_logits",)])
    real = kv.training.workflows.auto.search.Search.compare
    first = lambda *given: dict(sorted(real(*given).items(), key=lambda x: list(x[0].taps) != taps))  # noqa: E731
    monkeypatch.setattr(kv.training.workflows.auto.search.Search, "compare", first)
    given = classifier(TINY_VIT)
    val = kv.data.from_arrays(np.concatenate([OWN, FOREIGN]), np.arange(16) % 3, class_names=NAMES)
    result = fine_tune(given, colours(60), val, verbose=0)
    assert list(kv.metadata_of(result.model).config.taps) == taps
    np.testing.assert_allclose(result.report.distances, distances(result.model, val), rtol=0.02)
    assert 4 / 16 <= result.report.unknown == kv.evaluation.report(result.model, val).unknown < 7 / 16
    assert_tells(given)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("kind", ["distilled", "efficientnet", "early taps", "late taps", "reused head"])
def test_auto_puts_the_centres_where_the_given_model_measures(kind):
    configs = {"distilled": TINY_VIT.changed(distillation_token=True), "efficientnet": TINY_EFFICIENTNET}
    model, train = classifier(configs.get(kind, TINY_VIT)), colours(30)
    if kind.endswith("taps"):
        model = surgery.with_taps(model, ["block_0/avg", *["pre_logits"] * (kind == "late taps")])
        model.get_layer("standardization").set_weights(
            [1 + x for x in model.get_layer("standardization").get_weights()]
        )
    if kind == "reused head":
        body = randomized(TINY_VIT, include_top=False, pooling="avg")
        model = keras.Sequential([keras.Input((16, 16, 3)), body, model.layers[-1]])
    fine_tune(model, train, verbose=0)
    points = run(points_model(model), colour_images(30, strength=200)[0].astype("float32"))
    centres = [points[train.labels == each].mean(axis=0) for each in range(3)]
    np.testing.assert_allclose(familiar_of(model).centres, centres, rtol=2e-3, atol=1e-3)


@pytest.mark.backends("torch")
def test_a_head_that_has_learned_other_images_or_has_another_output_beside_it_no_longer_says(fitted):
    model = kv.with_config(fitted)
    assert familiar_of(model)
    assert familiar_of(keras.Model(model.input, [model.output, model.layers[-2].output])) is None
    kv.training.start_from_probe(model, toys.colours(6), verbose=False)
    assert familiar_of(model) is None


@pytest.mark.one_backend
@pytest.mark.parametrize("val", [None, colours(30, seed=2)])
def test_a_model_of_your_own_learns_it_by_gradient_steps_and_its_run_reopens(val, tmp_path):
    body = randomized(SHALLOW["vit"], include_top=False, pooling="avg")
    model = keras.Sequential([keras.Input((16, 16, 3)), body, keras.layers.Dense(3, "softmax")])
    for _ in range(2):
        fine_tune(model, colours(60), val, steps=2, probe=False, run_dir=tmp_path, verbose=0)
    familiar = familiar_of(loaded := kv.load_pretrained(tmp_path))
    if val:
        assert_tells(loaded)
    else:  # No image shows how far new ones stray, so the limit reaches to the middle of the classes.
        middle = familiar.centres.mean(axis=0, keepdims=True)
        assert familiar.limit == pytest.approx(cdist(middle, familiar.centres).min(), rel=0.01)
        assert max(distances(loaded, OWN)) < min(distances(loaded))
    np.testing.assert_allclose(np.linalg.norm(run(points_model(loaded), OWN), axis=1), 1, rtol=1e-5)


@pytest.mark.one_backend
def test_the_command_names_no_class_for_an_unknown_image(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fitted.save("model.keras")
    for name, image in {"a.png": OWN[0], "b.png": OWN[1], "c.png": FOREIGN[0]}.items():
        Image.fromarray(image).save(name)

    def out(flags=""):
        line = f"classify a.png b.png c.png --model model.keras {flags}"
        assert execute(build_parser().parse_args(line.split())) == 0
        return capsys.readouterr().out

    assert out().count("unknown") == 1 and "unknown" not in out("--no_unknown")
    assert [each["unknown"] for each in json.loads(out("--json"))] == [False, False, True]
    assert list(csv.reader(out("--csv").splitlines()))[-1] == ["c.png", "", "", "", "unknown"]
    out("--out labels.csv")
    assert len(kv.data.from_csv("labels.csv")) == 2
