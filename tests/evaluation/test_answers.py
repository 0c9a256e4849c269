import numpy as np
import pytest

import keras_vit as kv
from keras_vit.evaluation import Report
from keras_vit.evaluation.answers import Allowance, effective_size, wilson_interval

stats = pytest.importorskip("scipy.stats")
pytestmark = pytest.mark.one_backend


def data_of(labels, classes=2):
    images = np.zeros((len(labels), 2, 2, 3), "uint8")
    return kv.data.from_arrays(images, labels, class_names=list("abcdefghij"[:classes]))


def report_of(right, **options):
    return Report.from_probabilities(np.eye(2)[np.array(right, int)], data_of([1] * len(right)), **options)


def scipys(right, images):
    return pytest.approx(tuple(stats.binomtest(right, images).proportion_ci(method="wilson")), abs=1e-12)


@pytest.mark.parametrize(("right", "images"), [(0, 1), (1, 1), (0, 9), (1, 2), (7, 9), (9, 9), (183, 200)])
def test_without_groups_the_interval_is_scipys(right, images):
    result = report_of(np.arange(images) < right)
    assert result.interval == scipys(right, images)
    assert 0 <= result.interval[0] <= result.accuracy <= result.interval[1] <= 1
    assert report_of(np.arange(images) < right, groups=np.arange(images)).interval == result.interval


@pytest.mark.parametrize("right", [0, 14, 20])
@pytest.mark.parametrize("kind", ["groups", "duplicates"])
def test_copies_do_not_narrow_the_interval(right, kind):
    originals = np.arange(20).repeat(3)
    assert report_of(originals < right, **{kind: originals}).interval == scipys(right, 20)


def test_groups_and_duplicates_are_joined():
    result = report_of([1, 1, 1, 0], groups=list("aabc"), duplicates=[0, 1, 1, 2])
    assert len(set(result.groups[:3])) == 1 and "on 4 images in 2 groups" in result.summary()
    assert report_of([1, 1, 0], groups=list("aaa")).interval == wilson_interval(2 / 3, 1)


@pytest.mark.parametrize(("count", "likeness"), [(8, 0.6), (40, 0.6), (40, 0.01), (150, 0.9)])
def test_the_interval_holds_the_truth_95_times_in_100_with_groups(count, likeness):
    rng, truth, held, held_without = np.random.default_rng(0), 0.8, [], []
    for _ in range(600):
        groups = np.arange(count).repeat(rng.integers(1, 10, count))
        chances = rng.beta(*np.array([truth, 1 - truth]) * (1 / likeness - 1), count)
        right = rng.random(len(groups)) < chances[groups]
        for hits, size in ((held, effective_size(right, groups)), (held_without, len(right))):
            low, high = wilson_interval(right.mean(), size)
            hits.append(low <= truth <= high)
    # Three standard errors of 600 draws are 0.027. A few groups get more room, as their variance is rough.
    assert 0.923 < np.mean(held) < (0.977 if count > 10 else 0.99)
    assert likeness < 0.1 or np.mean(held_without) < 0.8


@pytest.mark.parametrize("sizes", [[30] * 5, [200] * 6, [100] + [3] * 20, [60, 60] + [1] * 60])
@pytest.mark.parametrize("likeness", [0.1, 0.3, 0.6])
def test_the_interval_holds_with_few_or_unequal_groups(sizes, likeness):
    rng, groups, held = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes), []
    for chances in rng.beta(*np.array([0.8, 0.2]) * (1 / likeness - 1), (600, len(sizes))):
        low, high = Allowance().interval(rng.random(len(groups)) < chances[groups], groups)
        held.append(low <= 0.8 <= high)
    assert np.mean(held) > 0.92


def test_calibration_equals_scikit_learn_and_coverage_equals_counting():
    rng = np.random.default_rng(1)
    scores = rng.dirichlet([0.3] * 4, 300)
    scores[:40] = [0, 0, 0, 1]  # Equal confidences cannot be told apart by a threshold.
    labels = np.array([rng.choice(4, p=row) for row in scores])
    answers = Report.from_probabilities(scores, data_of(labels, 4)).answers
    right, confidence = scores.argmax(1) == labels, scores.max(1)
    expected = pytest.importorskip("sklearn.calibration").calibration_curve(right, confidence, n_bins=10)
    found = [(each["accuracy"], each["confidence"]) for each in answers.calibration()]
    np.testing.assert_allclose(np.transpose(found), expected)
    curve = answers.coverage(np.ones(300, bool))
    assert (curve[0]["answered"], curve[-1]["answered"]) == (1, 40 / 300) and len(curve) > 15
    for point in curve:
        kept = right[confidence >= point["min_confidence"]]
        assert (point["answered"], point["accuracy"]) == (len(kept) / 300, kept.mean())


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_the_lowest_that_reach_their_goals(seed):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet([0.3] * 3, 200).round(2)  # With ties.
    labels = np.array([rng.choice(3, p=row / row.sum()) for row in scores])
    result = Report.from_probabilities(scores, data_of(labels, 3))
    right, confidence = scores.argmax(1) == labels, scores.max(1)
    for row in result.thresholds:
        counts = [np.sum(confidence >= x) for x in confidence if right[confidence >= x].mean() >= row["goal"]]
        assert row["answered"] == max(counts, default=0)
        if counts:
            assert np.sum(confidence >= row["min_confidence"]) == row["answered"]
            assert tuple(row["interval"]) == scipys(row["right"], row["answered"])
    for row in result.to_dict()["classes"][1]["thresholds"]:
        has, own = labels == 1, scores[:, 1]
        flagged = own >= max(x for x in own if (own[has] >= x).mean() >= row["goal"])
        assert np.array_equal(own >= row["threshold"], flagged)
        assert (row["missed"], row["false_alarms"]) == (np.sum(has & ~flagged), np.sum(flagged & ~has))


def test_swapped_labels_come_first_among_the_suspects():
    rng = np.random.default_rng(2)
    truth = rng.integers(0, 10, 500)
    scores = kv.inference.api.probabilities(
        8 * np.eye(10)[truth] + 8**0.5 * rng.normal(size=(500, 10)), False
    )
    labels = np.where(np.arange(500) < 50, (truth + rng.integers(1, 10, 500)) % 10, truth)
    result = Report.from_probabilities(scores, data_of(labels, 10))
    assert result.accuracy < 0.85 and (result.suspects[:100] < 50).sum() >= 40
    assert sorted(result.suspects) == np.flatnonzero(scores.argmax(1) != labels).tolist()


def test_a_multi_label_answer_is_as_sure_as_all_its_classes_together():
    data = data_of(np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]]), 3)
    scores = [[0.9, 0.2, 0.35], [0.1, 0.1, 0.32], [0.9, 0.05, 0.5]]
    result = Report.from_probabilities(scores, data, threshold=0.3)
    np.testing.assert_allclose(result.answers.confidence, [0.252, 0.2592, 0.4275])
    np.testing.assert_allclose(result.answers.label_probability, [0.35, 0.68, 0.05])
    assert (result.suspects.tolist(), result.answers.disputed[1:].tolist()) == ([2, 1], [2, 1])


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (np.ones((2, 3)), {}, r"shape \(2, 3\), but .* needs \(2, 2\)"),
        ([[2.0, -1], [0, 1]], {}, "give logits a softmax"),
        ([[np.nan, 1], [0, 1]], {}, "from 0 to 1"),
        (np.eye(2), {"duplicates": [0]}, "a number for each of the 2 images"),
        (np.eye(2), {"threshold": 1}, "threshold=1"),
    ],
)
def test_bad_probabilities_are_refused(scores, options, message):
    with pytest.raises(ValueError, match=message):
        Report.from_probabilities(scores, data_of([0, 1]), **options)
