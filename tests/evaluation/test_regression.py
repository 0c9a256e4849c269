import csv
import dataclasses
import json

import numpy as np
import pytest
from sklearn import linear_model, metrics, preprocessing

import keras_vit as kv
from keras_vit.evaluation import RegressionReport
from keras_vit.evaluation.answers import Allowance
from keras_vit.probes import ridge, values

pytestmark = pytest.mark.one_backend


def report_of(labels, predictions, groups=None, names=None):
    images = np.broadcast_to(np.uint8(200), (len(labels), 4, 4, 3))
    data = kv.data.from_arrays(images, labels, regression=True, groups=groups, class_names=names)
    return RegressionReport(data, np.reshape(predictions, data.values.shape), np.arange(len(labels)))


def test_the_metrics_are_scikit_learn_s():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(50, 3)) * [1, 1e5, 1e-4] + [1e9, 1e6, 0]
    predictions = labels + rng.normal(size=(50, 3)) * [0.5, 2e5, 1e-5]
    predictions[7, 2] += 1e-3
    report = report_of(labels, predictions)
    for key, metric in {"mae": metrics.mean_absolute_error, "r2": metrics.r2_score}.items():
        assert getattr(report, key) == pytest.approx(metric(labels, predictions))
        expected = metric(labels, predictions, multioutput="raw_values")
        np.testing.assert_allclose([each[key] for each in report.columns], expected, rtol=1e-6)
    assert report.worst[0] == 7


@pytest.mark.parametrize(("groups", "size"), [(60, 1), (20, 5)])
def test_the_intervals_cover_the_truth_also_with_groups(groups, size):
    rng, covered, ids = np.random.default_rng(0), [], np.repeat(np.arange(groups), size)
    for _ in range(300):
        labels = 2 * rng.normal(size=groups)[ids]
        errors = 0.8 * rng.normal(size=groups)[ids] + 0.6 * rng.normal(size=len(ids))
        report = report_of(labels, labels + errors, ids)
        pairs = (report.mae_interval, np.sqrt(2 / np.pi)), (report.r2_interval, 0.75)
        covered.append([low < truth < high for (low, high), truth in pairs])
    assert np.mean(covered, axis=0) == pytest.approx(0.955, abs=0.035)


def test_cross_validation_widens_the_r2_interval_of_a_model_that_knows_nothing():
    labels = np.random.default_rng(0).normal(size=60)
    plain = report_of(labels, np.zeros(60))
    nested = dataclasses.replace(plain, allowance=Allowance(variance=1.3))
    assert np.ptp(nested.r2_interval) > 0.3 > 2 * np.ptp(plain.r2_interval)


@pytest.mark.parametrize("width", [5, 60])
def test_the_ridge_is_scikit_learn_s_and_leaves_whole_groups_out(width):
    rng, groups = np.random.default_rng(0), np.arange(30) // 3
    x = preprocessing.scale(rng.normal(size=(30, width)))
    y = x[:, :2] * [1, 1e6] + rng.normal(size=(30, 2))
    found = ridge.fit_ridge(x, ridge.Values(y), groups=groups)
    padded = np.column_stack([x, np.full(30, ridge.CONSTANT_FEATURE)])
    others = linear_model.Ridge(ridge.PENALTY, fit_intercept=False).fit(padded[3:], y[3:])
    np.testing.assert_allclose(found.left_out[:3], others.predict(padded[:3]), rtol=1e-3)


def test_the_head_learns_any_units_and_gives_noise_its_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 20))
    y = np.column_stack([1e6 + 1e3 * x[:, 0], 1e-5 * x[:, 1], rng.normal(size=400)])
    kernel, bias = values.value_head(x[:100], y[:100], None)
    scores = metrics.r2_score(y[100:], x[100:] @ kernel + bias, multioutput="raw_values")
    assert scores[:2].min() > 0.999 and scores[2] > -0.08


def test_the_files_hold_every_image_and_keep_names_as_text(tmp_path):
    labels = np.column_stack([np.arange(20.0), np.full(20, 1e6)])
    report = report_of(labels, labels + np.arange(20)[:, None] / 10, names=["<b>x", "=y"])
    page = report.save(tmp_path, note="Held out.").read_text("utf-8")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["mae"] == pytest.approx(0.95) and stored["columns"][1]["r2"] is None
    assert [each["index"] for each in stored["worst"][:2]] == [19, 18]
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert len(rows) == 20 and (rows[19]["prediction_=y"], rows[19]["error_rank"]) == ("1000001.9", "1")
    assert page.count("<circle") == 40 and page.count("<img") == 12 and "<b>x" not in page
    assert "0.95" in str(report)


def test_too_few_groups_have_no_interval_and_no_error_has_no_width(tmp_path):
    few = report_of([1.0], [2.0])
    assert few.to_dict()["mae_interval"] == [None, None] and "unknown" in few.save(tmp_path).read_text(
        "utf-8"
    )
    exact = report_of([1.0, 2, 3, 4], [1, 2, 3, 4])
    assert (exact.mae_interval, exact.r2_interval) == ((0, 0), (1, 1))
