"""A user's callbacks in a run. Their `self.model` is the user's classifier, not the view that is fitted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_vit.training.engine.trainee import Trainee

# These belong to the fit. Keras calls `state_sync`, `jax_state_sync` before 3.16, on each `self.model`.
_OF_THE_FIT = {
    *("optimizer", "loss", "metrics", "metrics_names", "get_metrics_result", "reset_metrics", "history"),
    *("evaluate", "test_on_batch", "compute_loss", "stop_training", "stop_evaluating"),
    *("state_sync", "jax_state_sync"),
}
_OF_THE_OPTIMISER = ("trainable_variables", "trainable_weights")
_SAVING = ("save", "export", "get_config", "to_json")
_LOADING = ("set_weights", "load_weights")


def check(callbacks: Any) -> None:
    if not isinstance(callbacks, list | tuple):
        raise ValueError(f"callbacks must be a list of Keras callbacks, not a {type(callbacks).__name__}.")
    for callback in callbacks:
        # Keras would fail only when the rate is first set, which may be hours in.
        if isinstance(callback, keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler):
            raise ValueError(
                f"callbacks has a {type(callback).__name__}, but the recipe's schedule sets the learning "
                "rate. Change learning_rate and decay instead, or use model.fit with a constant learning "
                "rate."
            )


def acts_on_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether it may read the metrics, or save the model, in the middle of an epoch."""
    hooks, base = ["on_batch_end", "on_train_batch_end"], keras.callbacks.Callback
    if not getattr(callback, "async_safe", False):
        hooks += ["on_batch_begin", "on_train_batch_begin"]
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_freq == "epoch":
        base = keras.callbacks.ModelCheckpoint
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(base, hook) for hook in hooks
    )


class Link(keras.callbacks.Callback):
    """Comes after `callbacks` and gives them the user's model, which it updates only when one looks at it."""

    async_safe = True  # It reads nothing of a step, so the loop need not wait for one.

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], trainee: Trainee) -> None:
        super().__init__()
        self.classifier, self._trainee, self._callbacks, self._stale = trainee.model, trainee, callbacks, True

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        for callback in self._callbacks:
            if not isinstance(callback, keras.callbacks.BackupAndRestore):  # It stores the fit's own state.
                callback.set_model(_Classifier(self))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._stale = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stale = True  # After the last epoch, fit swaps in any Polyak averages.

    def on_train_end(self, logs: Any = None) -> None:
        self.read("weights")  # Now, so that a later look at a callback's model does not undo later training.

    def read(self, name: str) -> Any:
        compiled = self.model  # On JAX, this brings the weights back from the train step.
        if name == "compiled":
            return compiled
        if name == "__class__":  # Any isinstance reads this, which must not cost a copy.
            return type(self.classifier)
        if name in _OF_THE_OPTIMISER:
            self._stale = True  # They may be assigned to, as SwapEMAWeights does.
            return getattr(compiled, name)
        if name in _OF_THE_FIT or not hasattr(self.classifier, name):
            return getattr(compiled, name)
        if self._stale:
            self._trainee.commit()
            self._stale = False
        value = getattr(self.classifier, name)
        if name in _SAVING or name in _LOADING:
            return functools.partial(self._save if name in _SAVING else self._load, value)
        return value

    def _save(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._trainee.as_given():
            return method(*args, **kwargs)

    def _load(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        self._trainee.load()


class _Classifier:
    """The user's model with the weights of the moment, and the optimiser, metrics and flags of the fit."""

    _link: Link

    def __init__(self, link: Link) -> None:
        object.__setattr__(self, "_link", link)

    def __getattribute__(self, name: str) -> Any:
        # Also `__class__`, so that `keras.saving.save_model` and our own functions take this for the model.
        return object.__getattribute__(self, "_link").read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.compiled, name, value)

    # Python finds these two on the class, while `self.__dir__` and `self.__call__` are the model's.
    def __dir__(self) -> list[str]:
        return [name for name in self.__dir__() if name not in _OF_THE_FIT]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)
