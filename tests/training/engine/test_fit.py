"""The loop on one device, on each backend."""

import functools
import itertools
import json
import signal

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import data
from keras_vit.training import Diverged, feeding
from tests.tiny import run
from tests.training import jobs


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model = jobs.vit(dropout=0.2, depth=2)
    history = jobs.train_vit(model, run_dir=folder, settings={"seed": 3})
    return model, history.history, folder


def test_the_folder_holds_the_model_the_settings_and_the_log(whole_run):
    model, history, folder = whole_run
    np.testing.assert_array_equal(
        jobs.weights(keras.saving.load_model(folder / "model.keras")), jobs.weights(model)
    )
    own = dict(backend=keras.backend.backend(), steps=7, steps_per_epoch=3, batch_size=4, accumulate=2)
    stored = json.loads((folder / "settings.json").read_text())
    assert (stored["format"], stored["kind"], stored["run"], stored["settings"]["seed"]) == (
        2,
        "train",
        own,
        3,
    )
    log = jobs.log_of(folder)
    assert [(row["step"], row["epoch"]) for row in log] == [(3, 1), (6, 2), (7, 3)]
    for name in ("loss", "accuracy", "val_loss", "val_accuracy"):
        np.testing.assert_allclose([row[name] for row in log], history[name], rtol=1e-6)
    rates = [float(model.optimizer.schedule(step)) for step in (2, 5, 6)]
    np.testing.assert_allclose([row["learning_rate"] for row in log], rates, rtol=1e-6)
    assert all(row["images_per_second"] > 0 for row in log)


def test_validation_is_of_the_averaged_weights_and_leaves_the_padding_out(whole_run):
    model, history, _ = whole_run
    nine = jobs.images(9, 2)
    logits = run(model, np.stack([nine.image(i) for i in range(9)]).astype("float32"))
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(9), nine.labels]
    assert history["val_loss"][-1] == pytest.approx(losses.mean(), abs=1e-5)
    assert history["val_accuracy"][-1] == pytest.approx((logits.argmax(1) == nine.labels).mean())


def test_sigterm_saves_and_the_run_continues_bit_for_bit(whole_run, tmp_path):
    """Stopped in the middle of an accumulation, then during a validation."""
    model, history, _ = whole_run
    before = signal.getsignal(signal.SIGTERM)

    def signalling_validation(shard):
        jobs.terminate()
        return data.evaluation_batches(jobs.images(9, 2), model, batch_size=4)

    again = jobs.vit(dropout=0.2, depth=2)
    start = again.get_weights()
    stops = {
        1: dict(callbacks=[jobs.after_batches(1, jobs.terminate)]),
        3: dict(validation=signalling_validation),
    }
    for step, options in stops.items():
        with pytest.raises(SystemExit) as stopped:
            jobs.train_vit(again, run_dir=tmp_path, **options)
        assert stopped.value.code == 143
        assert jobs.log_of(tmp_path)[-1]["step"] == step
        assert (tmp_path / "checkpoints" / f"{step:08d}.npz").exists()
        assert not (tmp_path / "model.keras").exists()
        for variable in [*again.variables, *again.optimizer.variables]:  # Nothing survives but the folder.
            variable.assign(np.ones(variable.shape, variable.dtype))
        again.set_weights(start)
    resumed = jobs.train_vit(again, run_dir=tmp_path, on_fresh_start=pytest.fail).history

    np.testing.assert_array_equal(jobs.weights(again), jobs.weights(model))
    for name in ("loss", "accuracy", "val_loss", "val_accuracy", "learning_rate"):
        np.testing.assert_allclose(resumed[name], history[name], rtol=1e-5)
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_run_equals_one_plain_fit_with_keras_own_averaging():
    def model():
        return jobs.linear(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.8))

    plain = model()
    expected = plain.fit(
        (jobs.rows_at(step) for step in itertools.count()),
        steps_per_epoch=4,
        epochs=2,
        shuffle=False,
        verbose=0,
    )
    ours, history = jobs.train_linear(model(), steps=8, validation=lambda shard: [jobs.rows_at(99)])
    np.testing.assert_array_equal(jobs.weights(ours), jobs.weights(plain))
    np.testing.assert_allclose(history.history["loss"], expected.history["loss"], rtol=1e-6)
    # Evaluating must leave the optimiser's averages readable.
    assert feeding.evaluate(ours, [jobs.rows_at(99)])["loss"] == pytest.approx(
        history.history["val_loss"][-1]
    )
    assert all(np.isfinite(variable.numpy()).all() for variable in ours.optimizer.variables)


def test_a_dropout_without_a_seed_resumes_too(tmp_path):
    def model(seed):
        keras.utils.set_random_seed(seed)
        layers = [keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
        result = keras.Sequential(layers)
        result.compile("sgd", "mse")
        return result

    whole, _ = jobs.train_linear(model(0))
    with pytest.raises(SystemExit):
        jobs.train_linear(model(0), run_dir=tmp_path, callbacks=[jobs.after_batches(3, jobs.terminate)])
    resumed, _ = jobs.train_linear(model(1), run_dir=tmp_path)
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(whole))


def test_a_nan_loss_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    def poisoned(step):
        x, y, w = jobs.rows_at(step)
        return (x * np.float32("nan") if step == 3 else x), y, w

    with pytest.raises(Diverged, match=r"images are finite\.$"):
        jobs.train_linear(batch=poisoned, run_dir=tmp_path, checkpoint_every=5)
    with pytest.raises(Diverged, match=r"loss became nan at step 4.*last checkpoint is untouched"):
        jobs.train_linear(batch=poisoned, run_dir=tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["00000002.npz"]
    assert not (tmp_path / "model.keras").exists()
    resumed, _ = jobs.train_linear(run_dir=tmp_path)
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(jobs.train_linear()[0]))


def test_an_unreadable_image_is_named_whatever_the_backend(tmp_path):
    (tmp_path / "cat").mkdir()
    for index in range(4):
        Image.new("RGB", (2, 2)).save(tmp_path / "cat" / f"{index}.png")
    dataset = data.from_arrays(sorted((tmp_path / "cat").iterdir()), [0, 1, 0, 1])
    model = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    batches = functools.partial(data.training_batches, dataset, model, batch_size=4, workers=0)
    spoil = jobs.after_batches(1, lambda: (tmp_path / "cat" / "2.png").write_text("not an image"))
    with pytest.raises(data.ImageError, match=r"2\.png"):
        jobs.run(model, batches, steps=500, steps_per_epoch=500, batch_size=4, callbacks=[spoil], verbose=0)
