import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, softmax

import keras_vit as kv
from keras_vit.probes import calibration
from keras_vit.probes.calibration import calibrated_head
from keras_vit.probes.ridge import Targets, fit_ridge
from tests.training.toys import NAMES, classifier, colour_images

pytestmark = pytest.mark.one_backend
CENTRES = np.random.default_rng(0).normal(size=(5, 64))


def features_of(targets, signal, seed):
    return 3 + signal * targets @ CENTRES + np.random.default_rng(seed).normal(size=(len(targets), 64))


def head_for(features, targets, weights=None, multi_label=False):
    return calibrated_head(features, Targets.of_blocks([targets]), weights, multi_label)


def one_hot(rows):
    return np.eye(5)[np.arange(rows) % 5]


@pytest.mark.parametrize("signal", [0.15, 0.3])
def test_confidence_matches_accuracy_on_new_images(signal):
    targets, truth = one_hot(300), one_hot(4000)
    features, new = features_of(targets, signal, 1), features_of(truth, signal, 2)
    kernel, bias = head_for(features, targets)
    probabilities, raw = (
        softmax(new @ kernel + bias, axis=1),
        fit_ridge(features, Targets.of_blocks([targets])).scores(new),
    )
    accuracy = np.mean(probabilities.argmax(1) == truth.argmax(1))
    np.testing.assert_array_equal(probabilities.argmax(1), raw.argmax(1))
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.06)
    assert softmax(raw, axis=1).max(1).mean() < accuracy - 0.15


def test_rare_labels_are_found_and_calibrated():
    targets, truth = (
        1.0 * (np.random.default_rng(s).random((n, 5)) < 0.15) for s, n in ((1, 300), (2, 4000))
    )
    kernel, bias = head_for(features_of(targets, 0.5, 3), targets, multi_label=True)
    probabilities = expit(features_of(truth, 0.5, 4) @ kernel + bias)
    assert probabilities.mean() == pytest.approx(0.15, abs=0.02)
    assert truth[probabilities > 0.5].mean() == pytest.approx(
        probabilities[probabilities > 0.5].mean(), abs=0.06
    )
    assert (probabilities > 0.5)[truth > 0].mean() > 0.6


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_handful_of_uneven_images_does_not_give_the_commonest_class(multi_label):
    targets = np.eye(5)[[0] * 12 + [1, 2, 3, 4] * 3]
    kernel, bias = head_for(features_of(targets, 1, 1), targets, multi_label=multi_label)
    logits = features_of(one_hot(500), 1, 2) @ kernel + bias
    decisions = logits > 0 if multi_label else logits == logits.max(axis=1, keepdims=True)
    assert (decisions == one_hot(500)).all(axis=1).mean() > 0.8


def test_weights_raise_the_recall_of_a_rare_class():
    targets, truth = np.eye(5)[np.r_[np.arange(200) % 4, [4] * 8]], np.eye(5)[[4] * 500]
    features, new = features_of(targets, 0.25, 1), features_of(truth, 0.25, 2)

    def recall(weights):
        kernel, bias = head_for(features, targets, weights)
        return np.mean((new @ kernel + bias).argmax(1) == 4)

    assert recall(targets @ (1 / targets.sum(0))) > recall(None) + 0.1


@pytest.mark.parametrize(("rows", "lowest", "highest"), [(5, 0.8, 0.9), (50, 0.95, 0.999)])
def test_few_images_without_a_mistake_do_not_give_certainty(rows, lowest, highest):
    features = features_of(one_hot(rows), 5, 1)
    kernel, bias = head_for(features, one_hot(rows))
    confidence = softmax(features @ kernel + bias, axis=1)[one_hot(rows) > 0].mean()
    assert lowest < confidence < highest


def test_a_nearly_constant_feature_gets_no_large_weight():
    features = features_of(one_hot(50), 1, 1)
    features[:, 0] *= 1e-4
    kernel, _ = head_for(features, one_hot(50))
    assert np.abs(kernel[0]).max() < np.abs(kernel[1:]).max()


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_sample_of_the_images_gives_the_scale_of_all(multi_label, monkeypatch):
    targets = one_hot(2000)
    features = features_of(targets, 0.25, 1)
    exact = head_for(features, targets, multi_label=multi_label)
    monkeypatch.setattr(calibration, "_MAX_SCORES", 0)
    sampled = head_for(features, targets, multi_label=multi_label)
    assert 0 < np.abs(sampled[0] / exact[0] - 1).max() < 0.3  # The noise of 256 images.
    first, second = (features @ kernel + bias for kernel, bias in (exact, sampled))
    assert np.mean(first.argmax(1) == second.argmax(1)) > 0.98
    assert expit(second).mean() == pytest.approx(expit(first).mean(), abs=0.02)


def test_the_probes_of_21843_classes_need_nothing_of_images_by_classes():
    rng, labels = np.random.default_rng(0), np.arange(2 * 21843) % 21843
    centres = rng.normal(size=(21843, 48)).astype("float32")
    features = centres[labels] + rng.normal(0, 0.1, (len(labels), 48)).astype("float32")
    tracemalloc.start()
    kernel, bias = calibrated_head(features, Targets.one_hot(labels, 21843))
    (accuracy,) = kv.evaluation.few_shot(features, labels, centres[:100], labels[:100], [1], 1)[1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**29  # The targets alone would take 7 GiB.
    probabilities = softmax(centres[:100] @ kernel + bias, axis=1)
    assert accuracy > 0.9 and probabilities[range(100), range(100)].mean() > 0.8


def test_the_probe_names_a_damaged_image_and_goes_on():
    model, (images, labels) = classifier(), colour_images(12)
    data = kv.data.from_arrays([b"not a picture", *images[1:]], labels, class_names=NAMES)
    with pytest.warns(UserWarning, match="unreadable image. Image 0: Cannot|Skipped 1 of 12"):
        kv.training.start_from_probe(model, data, verbose=False)
    assert [result.top[0][0] for result in kv.classify(model, images)] == list(labels)
