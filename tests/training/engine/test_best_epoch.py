"""The best epoch, early stopping and their metrics; and what a run of no steps leaves on disk."""

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.training.engine import loop
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.objectives.losses import ClassMean
from tests.training import jobs
from tests.training.toys import NAMES, changed, classifier, colour_images, colours, weights_of


def overfit(model=None, patience=None, **options):
    """The weights grow towards 2 and the validation asks for 1, so a middle epoch is best."""
    model = model or jobs.linear(kv.training.Momentum(0.03, momentum=0, polyak=0.5))
    x, y, weights = jobs.rows_at(99)
    return jobs.train_linear(
        model,
        **dict(steps=20, steps_per_epoch=2, checkpoint_every=None) | options,
        batch=lambda step: (x, y, weights),
        validation=lambda shard: [(x, y / 4, weights)],
        best=BestEpoch(model.weights, patience=patience, keeps_best=True),
    )


@pytest.fixture(scope="module")
def whole():
    return overfit(patience=3)


def test_the_run_stops_early_with_the_averaged_weights_of_its_best_epoch(whole):
    model, history = whole
    losses = history.history["val_loss"]
    assert 0 < history.kept_epoch == np.argmin(losses) == len(losses) - 4 < 6
    x, y, _ = jobs.rows_at(99)
    kernel, bias = model.get_weights()
    assert np.mean((x @ kernel + bias - y / 4) ** 2) == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.parametrize("epochs_after_best", [0, 1.5, 3])
def test_the_best_epoch_and_the_patience_survive_a_stop(whole, tmp_path, epochs_after_best):
    stop = jobs.after_batches(int(2 * (whole[1].kept_epoch + 1 + epochs_after_best)), jobs.terminate)
    with pytest.raises(SystemExit):
        overfit(patience=3, run_dir=tmp_path, callbacks=[stop])
    for _ in range(2):  # The second time it is finished.
        model, history = overfit(patience=3, run_dir=tmp_path)
        assert history.history["val_loss"] == whole[1].history["val_loss"]
        assert history.kept_epoch == whole[1].kept_epoch
        np.testing.assert_array_equal(jobs.weights(model), jobs.weights(whole[0]))
    saved = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_array_equal(jobs.weights(saved), jobs.weights(whole[0]))


@pytest.mark.one_backend
def test_without_patience_every_epoch_runs(whole):
    model, history = overfit()
    assert len(history.epoch) == 10
    np.testing.assert_array_equal(jobs.weights(model), jobs.weights(whole[0]))


@pytest.mark.one_backend
@pytest.mark.parametrize(("metric", "index"), [("auto", 2), ("f1", 0), ("loss", 4)])
def test_the_metric_decides_and_then_the_loss(metric, index):
    scores = [(0.8, 0.9, 3), None, (0.8, 0.5, 2), (0.8, 0.5, 2), (0.7, 0.5, 1)]
    rows = [dict(zip(("val_accuracy", "val_f1", "val_loss"), row or (), strict=False)) for row in scores]
    assert BestEpoch([], metric, keeps_best=True).index(rows) == index


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_class_means_equal_scikit_learns(multi_label):
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(size=(60, 4)).astype("float32"), rng.integers(0, 3, 60).astype("float32")
    truth = rng.random((60, 4)) < 0.3 if multi_label else rng.choice(3, 60, p=[0.7, 0.2, 0.1])
    targets = (truth if multi_label else np.eye(4)[truth]).astype("float32")
    pair = truth, logits >= 0 if multi_label else logits.argmax(1)
    how = dict(average="macro", sample_weight=weights)
    recall = metrics.recall_score(*pair, labels=range(4 if multi_label else 3), **how)
    for name, expected in (("balanced_accuracy", recall), ("f1", metrics.f1_score(*pair, **how))):
        metric = ClassMean(name, 4, multi_label)
        for rows in (slice(30), slice(30, None)):
            metric.update_state(
                *map(keras.ops.convert_to_tensor, (targets[rows], logits[rows], weights[rows]))
            )
        assert float(metric.result()) == pytest.approx(expected, abs=1e-6)


def test_fine_tune_hands_back_the_epoch_that_the_chosen_metric_prefers():
    # The validation labels are wrong, so that the more the model learns, the worse it scores.
    images, labels = colour_images(7, seed=1)
    val, model = kv.data.from_arrays(images, (labels + 1) % 3, class_names=NAMES), classifier()
    options = dict(probe=False, epochs=9, patience=2, metric="f1", dropout_rate=0.1, verbose=0)
    trained = kv.training.fine_tune(model, colours(30), val, **options)
    history, kept = trained.history, trained.kept_epoch
    assert len(trained.epoch) == kept + 3 < 9
    assert history["val_f1"][kept] == max(history["val_f1"])
    chosen = kv.predict(model, images)[range(7), val.labels]
    assert -np.log(chosen).mean() == pytest.approx(history["val_loss"][kept], abs=1e-4)
    assert history["val_loss"][-1] > history["val_loss"][kept] + 0.01


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(keep_best=True), "validation images"),
        (dict(patience=0), "at least 1"),
        (dict(metric="auc"), "balanced_accuracy"),
        (dict(objective="mae", metric="f1"), 'metric="loss"'),
    ],
)
def test_what_cannot_choose_an_epoch_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        kv.training.fine_tune(classifier(), colours(3), **options)


@pytest.mark.one_backend
def test_a_run_of_no_steps_stores_its_weights_once(tmp_path, monkeypatch):
    def probe():
        model = classifier()
        options = dict(epochs=0, dropout_rate=0.1, run_dir=tmp_path, verbose=0)
        assert kv.training.fine_tune(model, colours(9), colours(3, seed=1), **options).history["val_loss"]
        return model

    first = weights_of(probe())
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    with np.load(checkpoint) as archive:
        assert archive.files == ["progress.json"]
    with monkeypatch.context() as patch:
        patch.setattr(loop.Supervisor, "validate", pytest.fail)
        assert not changed(first, probe())
    (tmp_path / "model.keras").unlink()  # As after a kill between the last two writes.
    probe()
    assert not changed(first, kv.load_pretrained(tmp_path))
