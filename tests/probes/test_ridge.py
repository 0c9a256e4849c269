import numpy as np
import pytest

from keras_vit.evaluation import few_shot
from keras_vit.probes.ridge import Targets, fit_ridge

pytestmark = pytest.mark.one_backend


def blobs(rows, width, seed=0):
    centres = np.random.default_rng(9).normal(size=(4, width)) * 2 / np.sqrt(width)
    labels = np.arange(rows) % 4
    noise = np.random.default_rng(seed).normal(size=(rows, width))
    return (centres[labels] + noise) * np.linspace(0.1, 5, width) + 3, labels


def design(features, support):
    return np.c_[(features - support.mean(0)) / (support.std(0) + 1e-5), np.full(len(features), 100)]


def sklearn_ridge():
    return pytest.importorskip("sklearn.linear_model").Ridge(alpha=1024, fit_intercept=False)


@pytest.mark.parametrize(("rows", "width"), [(12, 40), (60, 10)])
@pytest.mark.parametrize("weighted", [False, True])
def test_ridge_and_its_leave_one_out_scores_equal_scikit_learn(rows, width, weighted):
    (x, labels), (test, _) = blobs(rows, width), blobs(7, width, seed=1)
    weights = np.random.default_rng(2).uniform(0.2, 3, rows) if weighted else np.ones(rows)
    ours, signs = (
        fit_ridge(x, Targets.one_hot(labels, 4), weights if weighted else None),
        2 * np.eye(4)[labels] - 1,
    )
    theirs = sklearn_ridge().fit(design(x, x), signs, weights)
    np.testing.assert_allclose(ours.scores(test), theirs.predict(design(test, x)), atol=1e-9)
    for row in (0, 5):
        rest = np.arange(rows) != row
        without = sklearn_ridge().fit(design(x, x)[rest], signs[rest], weights[rest])
        np.testing.assert_allclose(ours.left_out[row], without.predict(design(x, x)[[row]])[0], atol=1e-9)


def test_few_shot_draws_the_reference_support_sets():
    (x, labels), (test, test_labels) = blobs(80, 16), blobs(400, 16, seed=1)
    expected = {1: [], 10: []}
    for k, accuracies in expected.items():
        for seed in range(2):
            rng = np.random.default_rng(seed)
            rows = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:k] for c in range(4)])
            ridge = sklearn_ridge().fit(design(x[rows], x[rows]), 2 * np.eye(4)[labels[rows]] - 1)
            accuracies.append(np.mean(ridge.predict(design(test, x[rows])).argmax(1) == test_labels))
    assert few_shot(x, labels, test, test_labels, shots=(1, 10), seeds=2) == expected
    names = np.array(list("abcd"))
    assert few_shot(x, names[labels], test, names[test_labels], shots=(1, 10), seeds=2) == expected


def test_few_shot_refuses_what_it_cannot_score():
    x, labels = blobs(12, 5)
    with pytest.raises(ValueError, match="class 0 has 3"):
        few_shot(x, labels, x, labels)
    with pytest.raises(ValueError, match="class 4"):
        few_shot(x, labels, x, labels + 1, shots=[1])
    with pytest.raises(ValueError, match="wide"):
        few_shot(x, labels, x[:, :3], labels, shots=[1])
    with pytest.raises(ValueError, match="test_features holds NaN"):
        few_shot(x, labels, x * np.nan, labels, shots=[1])
    with pytest.raises(ValueError, match=r"\(images,\)"):
        few_shot(x, np.eye(4)[labels], x, labels)
