"""The callback that watches over `fit`: it logs, validates, saves, and stops on NaN or a signal.

It reads nothing from the device, and asks the other processes nothing, in a step that is neither logged nor
saved. Only a user's callback that acts on every batch makes it do so.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit._utils.tensors import to_numpy
from keras_vit.devices import cluster, collectives, seeds
from keras_vit.devices.prefetch import Batches, Prefetcher
from keras_vit.training import feeding
from keras_vit.training.engine import logs, user_callbacks
from keras_vit.training.engine.checkpoints import Checkpoints, Plan, Progress, state_of
from keras_vit.training.engine.interrupts import Interrupts, terminated
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.engine.validation import as_it_would_be_saved, detach_from_averages, metrics_of

LOG_EVERY = 50
CHECKPOINT_SECONDS = 300.0
# Several processes learn of a signal at a logged step, so slow steps are logged about this often.
AGREE_SECONDS = 10.0


class Diverged(ValueError):
    """Raised when the loss or the weights become NaN or infinite in training. It is a `ValueError`.

    Example:

    ```python
    train = kv.data.from_folder("parts/")
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    try:
        kv.training.fine_tune(model, train, learning_rate=10)
    except kv.training.Diverged as error:
        print(error)
    ```
    """


@dataclasses.dataclass(frozen=True)
class Monitoring:
    """The arguments of `train` that watch a run and decide no weight."""

    callbacks: Sequence[keras.callbacks.Callback] = ()
    checkpoint_every: int | None = None
    tensorboard: bool = False
    verbose: int | str = "auto"
    report: bool = False
    unknown: bool = False

    def __post_init__(self) -> None:
        check_choice("verbose", self.verbose, ("auto", 0, 1, 2))
        if self.checkpoint_every is not None:
            whole_number("checkpoint_every", self.checkpoint_every)
        user_callbacks.check(self.callbacks)


@dataclasses.dataclass(eq=False)
class Supervisor(keras.callbacks.Callback):
    """Runs one `fit` from `progress.step` to the end of the plan, with the user's callbacks inside it."""

    trainee: Trainee
    plan: Plan
    progress: Progress
    validation: Callable[..., Iterable[Any]] | None
    monitoring: Monitoring
    checkpoints: Checkpoints | None
    files: logs.LogFiles | None
    console: logs.Console

    def __post_init__(self) -> None:
        super().__init__()
        self.compiled = self.trainee.compiled  # Reading `self.model` copies JAX's state into the variables.
        given = self.monitoring.callbacks
        self.callbacks = [*given, user_callbacks.Link(given, self.trainee)] if given else []
        self.best, self.checkpoint_every = self.trainee.best, self.monitoring.checkpoint_every
        self._cluster = cluster.current()
        self._batch = self._first_batch = self.progress.step * self.plan.accumulate
        self._interrupts = Interrupts(saving=self.checkpoints is not None)
        self._stop: BaseException | None = None
        self._save_due = self._worth_saving = self._cut_short = self._saved_early = False
        self._saved_at = self._row_began = self._agreed_at = time.monotonic()
        self._save_seconds = self._waited = 0.0
        self._agreed_step, self._next_agreement = self.progress.step, 0
        self._rate: float | None = None
        self._losses: list[Any] = []
        # On a CPU a read costs nothing, and the bar would otherwise show no loss for minutes.
        watched = any(map(user_callbacks.acts_on_batches, self.callbacks))
        watched |= self.console.has_bar and self._cluster.platform == "cpu"
        self._watched = bool(collectives.gather(watched).any())

    def fit(self, open_batches: Callable[[], Batches]) -> None:
        plan = self.plan
        self._input = Prefetcher(open_batches, self._interrupts.raise_if_urgent)
        first = keras.callbacks.LambdaCallback(on_epoch_end=self._close_epoch)
        epochs, length = math.ceil(plan.steps / plan.steps_per_epoch), plan.steps_per_epoch * plan.accumulate
        self.console.begin(self.progress.step)
        try:
            with feeding.feed(self._input) as data, feeding.KeepWeights() as guard:
                # The user's callbacks see the validation metrics, and a checkpoint sees what they changed.
                hooks = keras.callbacks.CallbackList(
                    [guard, first, *self.callbacks, self],
                    add_history=True,
                    model=self.compiled,
                    verbose=0,
                    epochs=epochs,
                    steps=length,
                )
                hooks.on_train_batch_end = self._end_batch  # The list would read every metric first.
                self.compiled.fit(
                    data,
                    steps_per_epoch=length,
                    initial_epoch=self.progress.step // plan.steps_per_epoch,
                    epochs=epochs,
                    callbacks=hooks,
                    shuffle=False,
                    verbose=0,
                )
        except (KeyboardInterrupt, SystemExit):
            detach_from_averages(self.compiled)
            raise
        finally:
            vars(self.compiled).pop("get_metrics_result", None)
            self.console.close()
        detach_from_averages(self.compiled)

    def on_train_begin(self, logs: Any = None) -> None:
        seeds.spread_over_replicas(self.compiled, self._cluster)
        self._updates_before = int(to_numpy(self.compiled.optimizer.iterations)) - self.progress.step
        self._scheduled_rate()  # JAX compiles it now, and not while the device waits.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._begin_row()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._interrupts.raise_if_urgent()
        seeds.seed_batch(self.progress.seed, self._batch, self._cluster)
        step, within = divmod(self._batch, self.plan.accumulate)
        if not within and self._is_planned(step + 1) and not self._schedule:
            self._rate = self._current_rate()
        due = self._save_due or self._is_planned(step + 1)  # A long validation may leave a save due.
        read = self._watched or (within + 1 == self.plan.accumulate and due)
        if self._cluster.backend == "torch" and self._cluster.processes > 1 and not read:
            # Keras's step would sum the metrics over the processes.
            vars(self.compiled)["get_metrics_result"] = dict

    def _end_batch(self, batch: int, outputs: dict[str, Any]) -> None:
        vars(self.compiled).pop("get_metrics_result", None)
        self._batch += 1
        step, within = divmod(self._batch, self.plan.accumulate)
        self._losses.append(outputs.get("loss"))
        self._input.dispatched(outputs)
        alone = self._cluster.processes == 1
        failure = self._input.wait_for(
            self._batch - self._first_batch, give_up=lambda: alone and bool(self._interrupts.pending)
        )
        self._interrupts.raise_if_urgent()
        figures = self._read(outputs) if self._watched else None
        if figures is not None:
            self._call_users(batch, figures)
        if within:
            return
        self.progress.step = step
        self.console.advance(figures)
        logged = self._is_logged(step)
        if alone or self._watched or self._is_planned(step):
            self._agree()
        # The error comes with the next batch, when Keras can no longer give the state to save.
        self._save_due |= self._is_saved(step) or (alone and failure is not None)
        if not (logged or self._save_due or self._stop or self.compiled.stop_training):
            return
        figures = figures or self._read(outputs)
        if self.compiled.stop_training:
            return
        if self.plan.ends_epoch(step):
            # fit's epochs have one length, but the first after a resume and the last may be shorter.
            # Stopping ends the epoch, and _close_epoch takes the request back.
            self._cut_short = self.compiled.stop_training = True
        else:
            self._add_row(figures)
            self.model.reset_metrics()
            self._publish()
            self._save_if_due()
            self._begin_row()

    def _read(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The metrics as numbers. The loss is a running mean, so it still shows a NaN of an unread step."""
        figures = {name: _number(value) for name, value in sorted(outputs.items())}
        losses, self._losses = self._losses, []
        if not math.isfinite(figures["loss"]):
            sound = sum(loss is None or math.isfinite(_number(loss)) for loss in losses)
            step = (self._batch - len(losses) + sound) // self.plan.accumulate + 1
            raise self._diverged(f"The loss became {figures['loss']}", step)
        return figures

    def _call_users(self, batch: int, figures: dict[str, Any]) -> None:
        periods = [getattr(callback, "save_freq", None) for callback in self.callbacks]
        if any(isinstance(n, int) and (self._batch - self._first_batch) % n == 0 for n in periods):
            self._check_weights(math.ceil(self._batch / self.plan.accumulate))
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs=figures)
        self._interrupts.raise_if_urgent()

    def _close_epoch(self, epoch: int, figures: dict[str, float]) -> None:
        if self._cut_short:
            self._cut_short = self.compiled.stop_training = False
        self._add_row(figures)
        if self.callbacks:  # They may save the model.
            self._check_weights(self.progress.step)
        self.validate()
        if self.is_out_of_patience():
            self.compiled.stop_training = True
        figures.update(logs.epoch_summaries(self.progress.rows)[-1] if self.progress.rows else {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.progress.rows:  # The figures that the user's callbacks added.
            row = self.progress.rows[-1]
            added = {name: value for name, value in (logs or {}).items() if name not in row}
            row |= {name: float(value) for name, value in added.items() if isinstance(value, numbers.Real)}
        self._publish()
        self._save_due |= self._saved_early and bool(self.callbacks)
        if self.progress.step < self.plan.steps and not self.compiled.stop_training:
            self._save_if_due()  # Otherwise the final checkpoint is about to be written.

    def is_out_of_patience(self) -> bool:
        return self.best.is_out_of_patience(self.progress.rows)

    def keep_the_best(self) -> None:
        """At the end: take the weights of the best epoch, or the probe's if those validate better."""
        progress, best = self.progress, self.best
        kept = progress.rows[best.index(progress.rows)] if progress.rows else {}
        if self.callbacks and self.validation and not best.keeps_best and best.loses(kept, progress.probe):
            kept = self._evaluate(self.validation)  # EarlyStopping may have put better weights back.
        if best.loses(kept, progress.probe):
            self.console.say("Training validated worse than the probe, so the probe is kept.")
        else:
            progress.probe = None
        if best.keeps_best or progress.probe:
            best.put_back()
        best.values = []

    def _is_logged(self, step: int) -> bool:
        return step % LOG_EVERY == 0 or step == self._next_agreement or self.plan.ends_epoch(step)

    def _is_saved(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def _is_planned(self, step: int) -> bool:
        return self._is_logged(step) or self._is_saved(step)

    def _agree(self) -> None:
        """A signal and a clock are each process's own, but all must save at the same step."""
        self._interrupts.raise_if_urgent()
        if not self.checkpoints:
            return
        now, step, pending = time.monotonic(), self.progress.step, self._interrupts.pending
        unsaved, steps = now - self._saved_at, step - self._agreed_step
        votes = np.array(
            [
                isinstance(pending, SystemExit),
                pending is not None,
                self.checkpoint_every is None and unsaved > CHECKPOINT_SECONDS,
                self._save_seconds < max(unsaved / 10, 0.5),  # Short epochs must not be spent saving.
                (now - self._agreed_at) / max(steps, 1),
            ]
        )
        if self._cluster.processes > 1:
            votes = collectives.gather(votes).max(axis=0)
        terminating, stopping, late, worth_saving, step_seconds = votes.tolist()
        if stopping:
            self._stop = pending or (terminated() if terminating else KeyboardInterrupt())
        self._save_due |= bool(late)
        self._worth_saving = bool(worth_saving and self.plan.steps)
        if steps and self._cluster.processes > 1 and not self._watched:
            ahead = math.ceil(AGREE_SECONDS / max(step_seconds, 1e-6))
            self._next_agreement = step + ahead if ahead < LOG_EVERY else 0
        self._agreed_at, self._agreed_step = now, step

    def _begin_row(self) -> None:
        self._row_began, self._waited = time.monotonic(), self._input.waited

    @property
    def _schedule(self) -> Any:
        """That of our optimisers, unless loss scaling may skip updates."""
        return getattr(self.compiled.optimizer, "schedule", None)

    def _scheduled_rate(self) -> float | None:
        """The last step's rate, found without the optimiser's state, which JAX is slow to give back."""
        updates = max(self._updates_before + self.progress.step - 1, 0)
        return float(to_numpy(self._schedule(ops.convert_to_tensor(updates)))) if self._schedule else None

    def _current_rate(self) -> float:
        return float(to_numpy(self.model.optimizer.learning_rate))

    def _add_row(self, figures: dict[str, Any]) -> None:
        rows, plan, step = self.progress.rows, self.plan, self.progress.step
        steps = step - (rows[-1]["step"] if rows else 0)
        rate, self._rate = self._scheduled_rate() if self._rate is None else self._rate, None
        if not steps:
            return
        seconds = max(time.monotonic() - self._row_began, 1e-9)
        row: logs.Row = {"step": step, "epoch": math.ceil(step / plan.steps_per_epoch)}
        row |= {name: float(value) for name, value in figures.items() if np.ndim(value) == 0}
        row["learning_rate"] = self._current_rate() if rate is None else rate
        row["images_per_second"] = steps * plan.accumulate * plan.batch_size / seconds
        row["input_wait"] = (self._input.waited - self._waited) / seconds
        if peak := self.trainee.peak_images_per_second:
            row["flops_utilization"] = row["images_per_second"] / peak
        rows.append(row)

    def _publish(self) -> None:
        if self.progress.rows:
            self.console.show(self.progress.rows[-1])
        self.write_log(now=False)

    def write_log(self, now: bool = True) -> None:
        with collectives.together():
            if self.files:
                self.files.write(self.progress.rows, now=now)

    def catch_up(self) -> None:
        """Do the validation that was broken off, or that a run of no steps never comes to."""
        rows, step = self.progress.rows, self.progress.step
        if self.validation is None or (step == 0 and self.plan.steps) or not self.plan.ends_epoch(step):
            return
        if not rows:
            rows.append({"step": 0, "epoch": 0})
        if not logs.is_validated(rows[-1]):
            self._agree()
            self.validate()
            self._publish()

    def validate(self) -> None:
        """Add the validation figures to the last row. They describe the model that would be saved now."""
        if self.validation is None or not self.progress.rows:
            return
        self._saved_early = self._save_due = self._save_due or self._worth_saving
        self._save_if_due()
        try:
            figures = self._evaluate(self.validation)
        except Exception:
            if self._cluster.processes == 1 and not self._saved_early:
                self.save()
            raise
        self._interrupts.raise_if_urgent()
        if self._stop:
            self._save_if_due()
        self.progress.rows[-1].update(figures)

    def _evaluate(self, batches: Callable[..., Iterable[Any]]) -> dict[str, float]:
        def must_stop() -> bool:
            self._agree()
            return bool(self._stop)

        with as_it_would_be_saved(self.compiled, has_trained=self.progress.step > 0):
            figures = metrics_of(self.compiled, batches(shard=self._cluster.shard), must_stop)
            if not self._stop:
                self.best.offer([*self.progress.rows[:-1], figures], self.progress.probe)
        return figures

    def _save_if_due(self) -> None:
        if self._save_due or self._stop:
            self.save(again=self._save_due and bool(self.callbacks))
        if self._stop:
            cause = "Interrupted" if isinstance(self._stop, KeyboardInterrupt) else "SIGTERM"
            self.console.close()
            self.console.say(f"{cause}: saved step {self.progress.step}. The same command continues from it.")
            raise self._stop

    def save(self, again: bool = False) -> None:
        """Write a checkpoint and the log. `again` replaces the step's own, which callbacks may outdate."""
        began = time.monotonic()
        if self.checkpoints or self.progress.finished:
            self._check_weights(self.progress.step)
        if self.checkpoints:
            if self.checkpoints.save(self.progress, again):
                self._saved_at = time.monotonic()
                self._save_seconds = self._saved_at - began
            self.write_log()
        self._save_due = False

    def _check_weights(self, step: int) -> None:
        """A loss is computed before its update, so it says nothing of the last one."""
        self.set_model(self.compiled)
        # One at a time: on virtual devices, many sums of sharded weights at once can block each other.
        sums = (ops.sum(v.value) for v in state_of(self.model) if "float" in v.dtype)
        if not all(np.isfinite(to_numpy(total)) for total in sums):
            raise self._diverged("The weights stopped being finite", step)

    def _diverged(self, what: str, step: int) -> Diverged:
        saved = bool(self.checkpoints and self.checkpoints.has_saved)
        kept = f" The last checkpoint is untouched; new settings need a new {option('run_dir')}." * saved
        return Diverged(
            f"{what} at step {step}, so training stopped. Lower the learning rate, lengthen the "
            f"warm-up or clip the gradients, and check that the images are finite.{kept}"
        )

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Within the block, SIGTERM and Ctrl-C wait for the step in hand and its checkpoint."""
        with self._interrupts.held():
            yield
        self._agree()
        if self._stop:  # It came during the last save; the program must still end.
            raise self._stop


def _number(value: Any) -> Any:
    array = to_numpy(value)
    return float(array) if array.ndim == 0 else array
