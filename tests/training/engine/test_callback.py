"""What the loop reads from the device, and how it stops."""

import contextlib
import os
import signal
import time

import keras
import numpy as np
import pytest

from keras_vit.devices import collectives
from keras_vit.training import Diverged
from keras_vit.training.engine import interrupts
from keras_vit.training.optim.optimizers import AdamW
from tests.systems import not_on_windows
from tests.training import jobs

BACKEND = keras.backend.backend()


@contextlib.contextmanager
def host_reads(monkeypatch):
    """A list that grows whenever a value comes from the device or from the other processes."""
    with jobs.torch_operations() if BACKEND == "torch" else contextlib.nullcontext([]) as seen:

        def spy(owner, name):
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, **k: seen.append("read") or real(*a, **k))

        spy(collectives, "gather")
        tensor = type(keras.ops.zeros(()))
        names = {
            "jax": ("__array__", "__float__", "__int__", "__bool__", "item", "block_until_ready"),
            "torch": ("cpu", "numpy", "tolist"),
            "tensorflow": ("numpy", "__array__", "__float__"),
        }
        for name in names[BACKEND]:
            spy(tensor, name)
        spy(keras.ops, "convert_to_numpy")
        yield seen


class Marks(keras.callbacks.Callback):
    async_safe = True

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append("batch")


def test_only_logged_and_saved_steps_read_from_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_vit.training.engine.loop.LOG_EVERY", 5)
    model = jobs.linear(AdamW(0.01, clip_norm=1, accumulate=2, polyak=0.9))
    quiet = [
        keras.callbacks.ModelCheckpoint(tmp_path / "m.keras"),
        keras.callbacks.EarlyStopping("loss", mode="min"),
    ]
    options = dict(steps=12, steps_per_epoch=12, accumulate=2, checkpoint_every=8, run_dir=tmp_path / "run")
    with host_reads(monkeypatch) as seen:
        jobs.train_linear(model, callbacks=[Marks(seen), *quiet], **options)
    batches = " ".join(seen).split(" batch")[1:]
    assert len(batches) == 24
    reading = {n // 2 + 1 for n, text in enumerate(batches) if "read" in text or "_local_scalar" in text}
    assert reading - {1} == {5, 8, 10, 12}  # The first step compiles.
    assert [row["step"] for row in jobs.log_of(tmp_path / "run")] == [5, 8, 10, 12]


class InfiniteAtStepFour(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return keras.ops.where(step < 3, 0.1, np.inf)


def poisoned(step):
    x, y, w = jobs.rows_at(step)
    return (x * np.float32("nan") if step == 2 else x), y, w


@pytest.mark.parametrize("save_freq", ["epoch", 4])
def test_no_callback_saves_a_nan_of_an_unread_step(tmp_path, save_freq):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=save_freq)
    with pytest.raises(Diverged, match="loss became nan at step 3,"):
        jobs.train_linear(batch=poisoned, checkpoint_every=None, callbacks=[saver])
    spoiling = keras.optimizers.SGD(InfiniteAtStepFour())
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=save_freq)
    with pytest.raises(Diverged, match="weights stopped being finite at step 4"):
        jobs.train_linear(jobs.linear(spoiling), checkpoint_every=None, callbacks=[saver])
    assert not list(tmp_path.iterdir())


class SignalsAt(keras.callbacks.Callback):
    """Unlike `jobs.after_batches`, this leaves the steps unread."""

    async_safe = True

    def __init__(self, batch, *numbers):
        super().__init__()
        self.batch, self.numbers = batch, numbers

    def on_train_batch_begin(self, batch, logs=None):
        for number in self.numbers * (batch == self.batch):
            signal.raise_signal(number)


def averaging():
    return jobs.linear(AdamW(0.1, accumulate=2, polyak=0.5))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_an_unread_step_saves_and_the_run_continues_bit_for_bit(tmp_path, number, error):
    options = dict(accumulate=2, checkpoint_every=None)
    before = signal.getsignal(number)
    with pytest.raises(error):  # Twice, as under torchrun.
        jobs.train_linear(averaging(), run_dir=tmp_path, callbacks=[SignalsAt(2, number, number)], **options)
    assert os.listdir(tmp_path / "checkpoints") == ["00000002.npz"]
    assert signal.getsignal(number) == before
    resumed, _ = jobs.train_linear(averaging(), run_dir=tmp_path, **options)
    whole, _ = jobs.train_linear(averaging(), **options)
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(whole))


@pytest.mark.one_backend
def test_a_second_ctrl_c_does_not_wait_for_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "_SAME_PRESS_SECONDS", -1)
    model, twice = jobs.linear(), SignalsAt(1, signal.SIGINT, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        jobs.train_linear(model, run_dir=tmp_path, callbacks=[twice])
    assert not (tmp_path / "checkpoints").exists() and jobs.weights(model).any()


@not_on_windows("interval timer")
def test_interrupts_at_any_moment_of_training_or_validation_leave_a_usable_model():
    model, rng = averaging(), np.random.default_rng(0)
    options = dict(accumulate=2, steps_per_epoch=2, checkpoint_every=None)
    options["validation"] = lambda shard: [jobs.rows_at(99)] * 3
    jobs.train_linear(model, **options)
    timer = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.04))
    )
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(100 if BACKEND == "jax" else 10):
            with pytest.raises(KeyboardInterrupt):
                jobs.train_linear(model, steps=10**6, callbacks=[timer], **options)
            assert all(np.isfinite(v.numpy()).all() for v in [*model.weights, *model.optimizer.variables])
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("bad", [3, 4])  # Within an epoch, and as the first batch of one.
def test_a_batch_that_fails_costs_neither_the_model_nor_a_step(tmp_path, bad):
    def batch(step):
        if step == bad:
            raise OSError("gone")
        return jobs.rows_at(step)

    model = jobs.linear()
    with pytest.raises(OSError, match="gone"):
        jobs.train_linear(model, batch, run_dir=tmp_path, checkpoint_every=None)
    assert os.listdir(tmp_path / "checkpoints") == [f"{bad:08d}.npz"]
    np.testing.assert_array_equal(jobs.weights(model), jobs.weights(jobs.train_linear(steps=bad)[0]))


@pytest.mark.backends("jax")
def test_a_batch_that_fails_leaves_a_checkpoint_where_keras_reads_ahead(tmp_path, monkeypatch):
    def batch(step):
        if step == 4:
            raise OSError("gone")
        return jobs.rows_at(step)

    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    with pytest.raises(OSError, match="gone"):
        jobs.train_linear(batch=batch, run_dir=tmp_path, checkpoint_every=None)
    assert os.listdir(tmp_path / "checkpoints") == ["00000003.npz"]
    resumed, _ = jobs.train_linear(run_dir=tmp_path, checkpoint_every=None)
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(jobs.train_linear()[0]))


def test_the_run_is_saved_before_it_is_validated(tmp_path):
    saved = []

    def failing(shard):
        saved.extend(os.listdir(tmp_path / "checkpoints"))
        yield from [jobs.rows_at(99)] * 3
        raise OSError("gone")

    model, options = averaging(), dict(accumulate=2, checkpoint_every=None)
    with pytest.raises(OSError, match="gone"):
        jobs.train_linear(model, validation=failing, run_dir=tmp_path, **options)
    assert saved == ["00000004.npz"] and jobs.weights(model).any()
    options["validation"] = lambda shard: [jobs.rows_at(99)]
    resumed, history = jobs.train_linear(averaging(), run_dir=tmp_path, **options)
    whole, expected = jobs.train_linear(averaging(), **options)
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(whole))
    assert history.history["val_loss"] == expected.history["val_loss"]


@pytest.mark.one_backend
def test_a_checkpoint_holds_what_callbacks_changed_after_the_validation(tmp_path):
    def run(*more, **options):
        model = jobs.linear()
        shift = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.weights[1].assign_add(1.0))
        options |= dict(validation=lambda shard: [jobs.rows_at(99)], checkpoint_every=None)
        return jobs.weights(jobs.train_linear(model, callbacks=[shift, *more], **options)[0])

    with pytest.raises(ZeroDivisionError):
        run(jobs.after_batches(5, lambda: 1 / 0), run_dir=tmp_path)
    np.testing.assert_array_equal(run(run_dir=tmp_path), run())


@pytest.mark.one_backend
def test_the_log_has_the_wait_for_input_and_the_share_of_the_peak(tmp_path):
    def slow(step):
        time.sleep(0.05 * (step > 5))
        return jobs.rows_at(step)

    options = dict(steps=12, steps_per_epoch=4, checkpoint_every=None, peak_images_per_second=1e6)
    jobs.train_linear(batch=slow, run_dir=tmp_path, **options)
    log = jobs.log_of(tmp_path)
    assert log[0]["input_wait"] < log[-1]["input_wait"] <= 1
    assert [row["flops_utilization"] for row in log] == pytest.approx(
        [row["images_per_second"] / 1e6 for row in log], rel=1e-5
    )
