"""Scoring the model in the middle of a run, as it would be saved, without a trace in the run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.devices import cluster, seeds
from keras_vit.training import feeding
from keras_vit.training.optim.optimizers import inner_optimizer


@contextlib.contextmanager
def as_it_would_be_saved(model: keras.Model, has_trained: bool) -> Iterator[None]:
    """With any Polyak averages in place of the weights. Weights and dropout seeds are put back after."""
    averaged = has_trained and _has_averages(model)
    changed = [*seeds.seed_states(model), *(model.trainable_weights if averaged else ())]
    kept = [ops.copy(variable.value) for variable in changed]
    try:
        if averaged:
            take_averages(model)
        yield
    finally:
        for variable, value in zip(changed, kept, strict=True):
            variable.assign(value)
    seeds.spread_over_replicas(model, cluster.current())


def metrics_of(model: keras.Model, batches: Iterable[Any], must_stop: Callable[[], bool]) -> dict[str, float]:
    """The metrics as the log names them. `must_stop` is asked after each batch."""

    def ask(batch: int, logs: Any = None) -> None:
        if must_stop():
            model.stop_evaluating = True

    watch = keras.callbacks.LambdaCallback()
    watch.on_test_batch_end = ask
    found = feeding.evaluate(model, batches, [watch])
    return {f"val_{name}": float(value) for name, value in found.items() if np.ndim(value) == 0}


def take_averages(model: keras.Model) -> None:
    """Replace the weights by their Polyak averages, if the optimiser keeps any."""
    model.optimizer.finalize_variable_values(model.trainable_weights)
    detach_from_averages(model)


def detach_from_averages(model: keras.Model) -> None:
    # JAX leaves a weight and its average in one buffer, and evaluate would free it under the optimiser.
    if keras.backend.backend() == "jax" and _has_averages(model):
        for variable in model.trainable_weights:
            variable.assign(ops.copy(variable.value))


def _has_averages(model: keras.Model) -> bool:
    optimizer = inner_optimizer(model)
    return bool(optimizer.use_ema or getattr(optimizer, "polyak", None))
