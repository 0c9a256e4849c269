import dataclasses
import json

import grain
import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.labels import imagenet_names, imagenet_wnids
from tests.tiny import TINY_VIT, randomized, run

metrics = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.one_backend

RNG = np.random.default_rng(0)
# Flat colours, which a random model tells apart better than noise.
X = np.broadcast_to(RNG.integers(0, 256, (30, 1, 1, 3), np.uint8), (30, 16, 16, 3))
NAMES = list("abcdefg")
CONFIG = dataclasses.replace(TINY_VIT, classes=7)


@pytest.fixture(scope="module")
def model():
    return randomized(CONFIG, class_names=NAMES)


def assert_per_class_figures(report, truth, guess, **options):
    expected = metrics.precision_recall_fscore_support(truth, guess, zero_division=0, **options)
    shares = np.where(expected[3], expected[:3], np.nan)
    np.testing.assert_allclose(
        [report.precision, report.recall, report.f1, report.support], [*shares, expected[3]]
    )
    assert 0 < report.accuracy == metrics.accuracy_score(truth, guess) < 1
    assert json.loads(json.dumps(report.to_dict()))["classes"][1]["name"] == "b"


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_single_label_figures_equal_scikit_learn(model):
    scores = run(model, X)
    truth = np.where(RNG.random(30) < 0.5, scores.argmax(1), RNG.integers(0, 7, 30))
    report = kv.evaluation.report(model, kv.data.from_arrays(X, truth, class_names=NAMES))
    assert_per_class_figures(report, truth, scores.argmax(1), labels=range(7))
    np.testing.assert_array_equal(
        report.confusion, metrics.confusion_matrix(truth, scores.argmax(1), labels=range(7))
    )
    assert report.top5_accuracy == metrics.top_k_accuracy_score(truth, scores, k=5, labels=range(7))
    assert report.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, scores.argmax(1)))
    assert f"accuracy {report.accuracy:.1%}" in str(report)


def test_multi_label_figures_equal_scikit_learn():
    model = randomized(CONFIG, class_names=NAMES, classifier_activation="sigmoid")
    guess = run(model, X) >= 0.4
    truth = guess ^ (RNG.random(guess.shape) < 0.1)
    report = kv.evaluation.report(
        model, kv.data.from_arrays(X, truth.astype(int), class_names=NAMES), threshold=0.4
    )
    assert_per_class_figures(report, truth, guess)
    np.testing.assert_array_equal(report.confusion, metrics.multilabel_confusion_matrix(truth, guess))


def test_classes_are_matched_by_name_in_any_order_and_number(model):
    guesses = [NAMES[i] for i in run(model, X).argmax(1)]
    names = sorted(set(guesses), reverse=True)
    data = kv.data.from_arrays(X, [names.index(name) for name in guesses], class_names=names)
    assert 1 < len(names) < 7
    assert kv.evaluation.report(model, data).accuracy == 1


def test_imagenet_folders_are_matched_by_wordnet_id():
    model = randomized(dataclasses.replace(TINY_VIT, classes=1000), class_names=imagenet_names())
    wnids = [imagenet_wnids()[i] for i in run(model, X).argmax(1)]
    assert kv.evaluation.report(model, kv.data.from_arrays(X, wnids)).accuracy == 1


def test_other_classes_are_refused(model):
    with pytest.raises(ValueError, match="does not know the class 'z'"):
        kv.evaluation.report(model, kv.data.from_arrays(X[:2], ["a", "z"]))
    with pytest.raises(ValueError, match="data has 2 classes and the model 7"):
        kv.evaluation.report(randomized(CONFIG), kv.data.from_arrays(X[:2], ["a", "b"]))
    with pytest.raises(ValueError, match="multi-label"):
        kv.evaluation.report(model, kv.data.from_arrays(X[:2], np.ones((2, 7), int), class_names=NAMES))


def test_class_numbers_are_positions_also_when_some_are_absent(model):
    guesses = run(model, X).argmax(1)
    assert kv.evaluation.report(model, kv.data.from_arrays(X, list(map(str, guesses)))).accuracy == 1


@pytest.mark.parametrize(("classes", "labels"), [(1, ("no", "yes")), (["faulty"], ("good", "faulty"))])
def test_one_sigmoid_decides_between_two_classes(classes, labels):
    model = randomized(CONFIG, classes=classes)
    scores = run(model, X)[:, 0]
    threshold = float(np.median(scores))
    data = kv.data.from_arrays(X, [labels[int(score > threshold)] for score in scores])
    report = kv.evaluation.report(model, data, threshold=threshold)
    assert (report.class_names, report.accuracy) == (labels, 1)


@pytest.mark.one_backend
def test_a_smaller_tasks_numbered_classes_are_refused(model):
    with pytest.raises(ValueError, match="0 to 2, and the model has 7"):
        kv.evaluation.report(model, kv.data.from_arrays(X[:3], [0, 1, 2]))


def test_a_report_of_21843_classes_lists_only_the_confusions_that_occur():
    names = [f"c{index}" for index in range(21843)]
    model = randomized(dataclasses.replace(CONFIG, depth=1, classes=21843), class_names=names)
    first, second = run(model, X[:2]).argmax(1).tolist()
    data = kv.data.from_arrays(X[[0, 1, 1]], [names[first], "c5", "c5"])
    values = json.loads(json.dumps(kv.evaluation.report(model, data).to_dict()))
    assert values["confusion"] is None
    assert values["confusion_counts"] == sorted([[first, first, 1], [5, second, 2]])


def test_a_users_logits_are_sigmoids_on_multi_label_data_as_in_training():
    ours = randomized(CONFIG, classifier_activation=None)
    truth = (run(ours, X) >= 0).astype(int)
    own = keras.Model(ours.input, ours.get_layer("head").without_activation()(ours.layers[-2].output))
    names = ["\x1b[2J", *NAMES[1:]]
    report = kv.evaluation.report(
        own, kv.data.from_arrays(X, truth | np.eye(30, 7, dtype=int), class_names=names)
    )
    assert report.precision[truth.any(0)].min() == 1 and "\x1b" not in str(report)


def pipeline(kind, images, labels):
    pairs = list(zip(np.array(images), labels, strict=True))
    if kind == "grain":
        return grain.MapDataset.source(pairs).batch(4)
    if kind == "torch":
        return pytest.importorskip("torch").utils.data.DataLoader(pairs, 4)
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((images, labels)).batch(4)


@pytest.mark.parametrize("kind", ["grain", "torch", "tensorflow"])
def test_a_users_pipeline_gets_the_report_of_a_data_set(model, kind):
    labels = np.where(np.arange(30) % 2, run(model, X).argmax(1), np.arange(30) % 7)
    expected = kv.evaluation.report(model, kv.data.from_arrays(X, labels, class_names=NAMES))
    assert kv.evaluation.report(model, pipeline(kind, X, labels)).to_dict() == expected.to_dict()


def test_a_pipeline_is_multi_label_if_any_image_is(model):
    targets = np.eye(7, dtype=int)[np.arange(30) % 7]
    targets[-1, :3] = 1
    tagger = randomized(CONFIG, class_names=NAMES, classifier_activation="sigmoid")
    expected = kv.evaluation.report(tagger, kv.data.from_arrays(X, targets, class_names=NAMES))
    assert kv.evaluation.report(tagger, pipeline("grain", X, targets)).to_dict() == expected.to_dict()
    with pytest.raises(ValueError, match="data is multi-label"):
        kv.evaluation.report(model, pipeline("grain", X, targets))
    with pytest.raises(ValueError, match="come to an end"):
        kv.evaluation.report(tagger, pipeline("grain", X, targets).repeat())
