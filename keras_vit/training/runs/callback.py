"""The callback that watches over `fit`: it logs, validates, saves, and stops on NaN or SIGTERM."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.training import feeding
from keras_vit.training.distributed import cluster, collectives, seeds
from keras_vit.training.runs import logs, state

LOG_EVERY = 50
CHECKPOINT_SECONDS = 300.0


class Diverged(ValueError):
    """The loss or the weights stopped being finite."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The length of a run. A step is one update, from `accumulate` batches of `batch_size` images."""

    steps: int
    steps_per_epoch: int
    batch_size: int
    accumulate: int

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step == self.steps


@dataclasses.dataclass(eq=False)
class Supervisor(keras.callbacks.Callback):
    """Runs one `fit` from `progress.step` to the end of the plan, with the user's callbacks inside it."""

    trainee: keras.Model  # `self.model` copies JAX's state back into the variables each time it is read.
    plan: Plan
    progress: state.Progress
    validation: Callable[..., Iterable[Any]] | None
    callbacks: Sequence[keras.callbacks.Callback]
    checkpoints: state.Checkpoints | None
    checkpoint_every: int | None
    files: logs.LogFiles | None
    console: logs.Console

    def __post_init__(self) -> None:
        super().__init__()
        self._cluster = cluster.current()
        self._batch = self.progress.step * self.plan.accumulate
        self._signalled = self._terminating = self._save_due = self._cut_short = False
        self._saved_at = self._row_began = time.monotonic()
        self._rate: float | None = None

    def fit(self, data: Any) -> None:
        plan = self.plan
        first = keras.callbacks.LambdaCallback(on_epoch_end=self._close_epoch)
        self.console.begin(self.progress.step)
        try:
            self.trainee.fit(
                data,
                steps_per_epoch=plan.steps_per_epoch * plan.accumulate,
                initial_epoch=self.progress.step // plan.steps_per_epoch,
                epochs=math.ceil(plan.steps / plan.steps_per_epoch),
                # The user's callbacks see the validation figures, and a checkpoint sees what they changed.
                callbacks=[first, *self.callbacks, self],
                shuffle=False,
                verbose=0,
            )
        finally:
            self.console.close()
        _detach_from_averages(self.trainee)

    def on_train_begin(self, logs: Any = None) -> None:
        seeds.spread_over_replicas(self.trainee, self._cluster)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._row_began = time.monotonic()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        seeds.seed_batch(self.progress.seed, self._batch, self._cluster)
        step, within = divmod(self._batch, self.plan.accumulate)
        if not within and (self._is_logged(step + 1) or self._is_saved(step + 1)):
            self._rate = self._current_rate()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step, within = divmod(self._batch + 1, self.plan.accumulate)
        self._batch += 1
        if not math.isfinite(logs["loss"]):
            raise self._diverged(f"The loss became {logs['loss']}", step + bool(within))
        if within:
            return
        self.progress.step = step
        self.console.advance(logs)
        self._agree()
        self._save_due |= self._is_saved(step)
        if self.trainee.stop_training:
            return
        if self.plan.ends_epoch(step):
            # fit's epochs have one length, but the first after a resume and the last may be shorter.
            # Stopping ends the epoch, and _close_epoch takes the request back.
            self._cut_short = self.trainee.stop_training = True
        elif self._save_due or self._terminating or self._is_logged(step):
            self._add_row(logs)
            self.model.reset_metrics()
            self._publish()
            self._save_if_due()
            self._row_began = time.monotonic()

    def _close_epoch(self, epoch: int, figures: dict[str, float]) -> None:
        if self._cut_short:
            self._cut_short = self.trainee.stop_training = False
        self._add_row(figures)
        self.validate()
        figures.update(logs.epoch_summaries(self.progress.rows)[-1] if self.progress.rows else {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.progress.rows:  # The figures that the user's callbacks added.
            row = self.progress.rows[-1]
            row |= {
                k: float(v) for k, v in (logs or {}).items() if k not in row and isinstance(v, numbers.Real)
            }
        self._publish()
        if self.progress.step < self.plan.steps and not self.trainee.stop_training:
            self._save_if_due()  # Otherwise the final checkpoint is about to be written.

    def _is_logged(self, step: int) -> bool:
        return step % LOG_EVERY == 0 or self.plan.ends_epoch(step)

    def _is_saved(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def _agree(self) -> None:
        """A signal and a clock are each process's own, but all must save at the same step."""
        if self.checkpoints:
            late = self.checkpoint_every is None and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
            votes = collectives.gather([self._signalled, late])
            self._terminating = bool(votes[:, 0].any())
            self._save_due |= bool(votes[:, 1].any())

    def _current_rate(self) -> float:
        return float(ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _add_row(self, figures: dict[str, Any]) -> None:
        rows, plan, step = self.progress.rows, self.plan, self.progress.step
        steps = step - (rows[-1]["step"] if rows else 0)
        rate, self._rate = self._rate, None
        if steps:
            seconds = max(time.monotonic() - self._row_began, 1e-9)
            rows.append(
                {
                    "step": step,
                    "epoch": math.ceil(step / plan.steps_per_epoch),
                    **{name: float(value) for name, value in figures.items() if np.ndim(value) == 0},
                    "learning_rate": self._current_rate() if rate is None else rate,
                    "images_per_second": steps * plan.accumulate * plan.batch_size / seconds,
                }
            )

    def _publish(self) -> None:
        if self.progress.rows:
            self.console.show(self.progress.rows[-1])
        self.write_log(now=False)

    def write_log(self, now: bool = True) -> None:
        with collectives.together():
            if self.files:
                self.files.write(self.progress.rows, now=now)

    def catch_up(self) -> None:
        """Do the validation that SIGTERM broke off, or that a run of no steps never comes to."""
        rows, step = self.progress.rows, self.progress.step
        if self.validation is None or (step == 0 and self.plan.steps) or not self.plan.ends_epoch(step):
            return
        if not rows:
            rows.append({"step": 0, "epoch": 0})
        if not logs.is_validated(rows[-1]):
            self.validate()
            self._publish()

    def validate(self) -> None:
        """Add the validation figures to the last row. They describe the model that would be saved now."""
        if self.validation is None or not self.progress.rows:
            return
        model = self.trainee

        def stop_if_signalled(batch: int, logs: Any = None) -> None:
            self._agree()
            if self._terminating:
                model.stop_evaluating = True

        if not self._terminating:
            watch = keras.callbacks.LambdaCallback()
            watch.on_test_batch_end = stop_if_signalled
            averaged = _has_averages(model) and self.progress.step > 0
            changed = [*seeds.seed_states(model), *(model.trainable_weights if averaged else ())]
            kept = [ops.copy(variable.value) for variable in changed]
            if averaged:
                take_averages(model)
            figures = feeding.evaluate(model, self.validation(shard=self._cluster.shard), [watch])
            for variable, value in zip(changed, kept, strict=True):
                variable.assign(value)
            seeds.spread_over_replicas(model, self._cluster)
        if self._terminating:
            self._save_if_due()
        self.progress.rows[-1].update({f"val_{k}": float(v) for k, v in figures.items() if np.ndim(v) == 0})

    def _save_if_due(self) -> None:
        if self._save_due or self._terminating:
            self.save()
        if self._terminating:
            self.console.close()
            self.console.say(f"SIGTERM: saved step {self.progress.step}. The same command continues from it.")
            sys.exit(128 + signal.SIGTERM)

    def save(self) -> None:
        """Write a checkpoint and the log, unless an update has spoilt the state since the last good loss."""
        if not self.checkpoints and not self.progress.finished:
            return
        self.set_model(self.trainee)
        floats = [v for v in state.state_of(self.model) if "float" in v.dtype]
        if not all(np.isfinite(ops.convert_to_numpy(ops.sum(v.value))) for v in floats):
            raise self._diverged("The weights stopped being finite", self.progress.step)
        if self.checkpoints:
            self.checkpoints.save(self.progress)
            self.write_log()
        self._save_due, self._saved_at = False, time.monotonic()

    def _diverged(self, what: str, step: int) -> Diverged:
        saved = self.checkpoints and self.checkpoints.has_saved
        kept = " The last checkpoint is untouched; new settings need a new run_dir." if saved else ""
        return Diverged(
            f"{what} at step {step}, so training stopped. Lower the learning rate, lengthen the "
            f"warm-up or clip the gradients, and check that the images are finite.{kept}"
        )

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """Within the block SIGTERM ends the step in hand, saves, and exits."""
        if not self.checkpoints or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        self._agree()
        if self._terminating:  # It came during the last save; the program must still end.
            sys.exit(128 + signal.SIGTERM)


def _has_averages(model: keras.Model) -> bool:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return bool(optimizer.use_ema or getattr(optimizer, "polyak", None))


def take_averages(model: keras.Model) -> None:
    """Replace the weights by their Polyak averages, if the optimiser keeps any."""
    model.optimizer.finalize_variable_values(model.trainable_weights)
    _detach_from_averages(model)


def _detach_from_averages(model: keras.Model) -> None:
    # JAX leaves a weight and its average in one buffer, and evaluate would free it under the optimiser.
    if keras.backend.backend() == "jax" and _has_averages(model):
        for variable in model.trainable_weights:
            variable.assign(ops.copy(variable.value))
