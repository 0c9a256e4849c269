import numpy as np
import pytest

from benchmarks.accuracy.interval import ONE_SET, Task, measure
from keras_vit.probes.ridge import Targets, fit_ridge
from keras_vit.training.workflows.auto import search as module
from keras_vit.training.workflows.auto.search import Choice, Search

pytestmark = pytest.mark.one_backend


def searching(features, labels, groups=None, weights=None, taps=4):
    count = len(labels)
    columns = dict(zip("abcdefghijklmnop", np.array_split(np.arange(features.shape[1]), taps), strict=False))
    groups, weights = (
        np.arange(count) if groups is None else groups,
        np.ones(count) if weights is None else weights,
    )
    targets = Targets.one_hot(labels, labels.max() + 1)
    sets = [(tap,) for tap in columns]
    return Search([features], [columns], [sets], np.arange(count), targets, weights, groups, False)


@pytest.mark.parametrize("width", [3, 60])
def test_left_out_groups_equal_scikit_learns_refits(width):
    linear = pytest.importorskip("sklearn.linear_model")
    rng = np.random.default_rng(0)
    x, labels, weights = rng.normal(size=(30, width)), np.arange(30) % 3, rng.uniform(0.5, 2, 30)
    groups, rows = (
        rng.permutation(np.repeat(np.arange(8), [1, 1, 2, 2, 3, 4, 8, 9])),
        rng.permutation(30)[:20],
    )
    ours = fit_ridge(
        x, Targets.one_hot(labels, 3), weights, leave_out=rows, penalty=7.0, groups=groups
    ).left_out
    design = np.c_[(x - x.mean(0)) / (x.std(0) + 1e-5), np.full(30, 100 * (7 / 1024) ** 0.5)]
    for row, scores in zip(rows, ours, strict=True):
        others = groups != groups[row]
        ridge = linear.Ridge(7.0, fit_intercept=False)
        ridge.fit(design[others], 2 * np.eye(3)[labels[others]] - 1, weights[others])
        np.testing.assert_allclose(scores, ridge.predict(design[[row]])[0], atol=1e-8)


def test_the_comparison_measures_the_regression_that_is_fitted():
    rng = np.random.default_rng(0)
    labels, groups, weights = np.arange(24) % 3, rng.integers(0, 9, 24), rng.uniform(0.5, 2, 24)
    x, weights = rng.normal(size=(24, 10)) + labels[:, None], weights / weights.mean()
    signs = 2 * np.eye(3)[labels] - 1
    base = np.array([np.average(signs[groups != g], 0, weights[groups != g]) for g in groups])
    for choice, error in searching(x, labels, groups, weights, taps=1).compare(labels >= 0).items():
        scores = fit_ridge(
            x, Targets.one_hot(labels, 3), weights, penalty=10 * choice.penalty, groups=groups
        ).left_out
        a, b = (np.sqrt(weights)[:, None] * (each - base) for each in (scores, signs))
        assert error == pytest.approx(1 - np.vdot(a, b) ** 2 / np.vdot(a, a) / np.vdot(b, b))


@pytest.mark.parametrize(
    ("cheap", "costly", "expected"),
    [("ab", "ab", [1]), ("", "ab", [0]), ("a", "b", [1, 0]), ("ab", "", [1])],
)
def test_the_cheaper_backbone_is_taken_unless_the_gain_is_clear(cheap, costly, expected):
    rng, labels = np.random.default_rng(0), np.arange(200) % 4
    facts = {"a": 10.0 * (labels % 2), "b": 10.0 * (labels // 2)}
    features = [rng.normal(size=(200, 8)) for _ in range(2)]
    for x, known in zip(features, (costly, cheap), strict=True):
        for column, name in enumerate(known):
            x[:, column] += facts[name]
    how = np.arange(200), Targets.one_hot(labels, 4), np.ones(200), np.arange(200), False
    search = Search(features, [{"x": np.arange(8)}] * 2, [[("x",)]] * 2, *how, [3, 1], [(0, 1)])
    choice = next(iter(search.compare(labels >= 0)))
    assert [index for index, _ in choice.reads] == expected
    assert np.mean(search.held_out(rng.permutation(200) % 3).argmax(1) == labels) > 0.95


def test_a_gain_within_its_standard_error_is_not_paid_for():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    x = rng.normal(size=(200, 4)) + 0.5 * labels[:, None]
    how = np.arange(200), Targets.one_hot(labels, 2), np.ones(200), np.arange(200), False
    features = [x, x + 0.05 * rng.normal(size=x.shape)]
    for costs in ([1, 3], [3, 1]):
        search = Search(features, [{"x": np.arange(4)}] * 2, [[("x",)]] * 2, *how, costs, [(0, 1)])
        assert next(iter(search.compare(labels >= 0))).reads == [(costs.index(1), ("x",))]


def test_class_sizes_count_only_where_chance_cannot_explain_them():
    rng = np.random.default_rng(0)
    even, uneven = rng.integers(0, 100, 1000), rng.choice(10, 1000, p=np.arange(1, 11) / 55)
    assert np.bincount(even, module.evening_weights(even)).std() < 0.25 * np.bincount(even).std()
    np.testing.assert_allclose(
        np.bincount(uneven, module.evening_weights(uneven)), np.bincount(uneven), atol=3
    )
    assert (module.evening_weights(np.array([0, 0, 0, 2])) == 1).all()


@pytest.mark.parametrize(("compared", "classes"), [(1024, 3), (64, 20)])
def test_the_informative_tap_is_chosen_and_calibrated(compared, classes, monkeypatch):
    monkeypatch.setattr(module, "_MAX_COMPARED", compared)
    rng, labels = np.random.default_rng(0), np.arange(300) % classes
    x = rng.normal(size=(300, 80))
    x[:, 40:60] += 2.5 * np.eye(20)[labels]
    search = searching(x.astype("float32"), labels)
    assert next(iter(search.compare(labels >= 0))).taps == ("c",)
    answers = search.held_out(rng.permutation(300) % 3)
    assert (accuracy := np.mean(answers.argmax(1) == labels)) > 0.55
    assert answers.max(1).mean() == pytest.approx(accuracy, abs=0.08)


def test_a_folds_labels_have_no_part_in_its_answers():
    rng, labels, folds = np.random.default_rng(0), np.arange(40) % 2, np.arange(40) // 10
    x, flipped = rng.normal(size=(40, 64)), np.where(folds == 0, 1 - labels, labels)
    first, second = (searching(x, each, taps=16).held_out(folds) for each in (labels, flipped))
    np.testing.assert_array_equal(first[:10], second[:10])
    assert not np.allclose(first[10:], second[10:])


def test_copies_in_one_group_earn_nothing():
    rng = np.random.default_rng(0)
    groups = np.arange(120) // 3
    x, labels = rng.normal(size=(40, 200))[groups], groups % 2
    everything = labels >= 0
    assert min(searching(x, labels).compare(everything).values()) < 0.2
    search = searching(x, labels, groups)
    assert min(search.compare(everything).values()) > 0.7
    choice = Choice(0, ("a",), 0.3)
    assert search.predict(choice, search.fit(choice, everything), np.arange(120)).max(1).mean() < 0.9


def test_the_interval_holds_on_noise():
    found = measure(Task([15, 15], 0), 50)
    assert found["held"] > 0.91 and 0.4 < found["width"] < 0.5  # Independent answers would give 0.33.


@pytest.mark.parametrize("signal", [0, 0.55])
def test_two_images_a_class_are_scored_as_new_images_are(signal):
    found = measure(Task([2] * 30, signal, sets=ONE_SET), 12)
    assert found["reported"] == pytest.approx(found["true"], abs=0.08 if signal else 0.02)
    assert found["held"] > 0.9


def test_two_classes_of_few_groups_are_not_flattered():
    found = measure(Task([4, 4], 0.35, sets=ONE_SET), 80)
    assert -0.06 < found["reported"] - found["true"] < 0.02


def test_classes_of_one_image_are_learned_and_the_interval_allows_for_them():
    found = measure(Task([10] * 3 + [1] * 30, 0.8, sets=ONE_SET), 3)
    assert found["true"] > 0.8 and found["reported"] > 0.95 and found["held"] == 1
