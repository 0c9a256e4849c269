"""Making `self.model` in a user's callbacks their own classifier, not the copy that is fitted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_vit.training.engine.trainee import copy_back, copy_in, restoring_flags

# These belong to the fit. Keras calls `state_sync`, `jax_state_sync` before 3.16, on each `self.model`.
_OF_THE_FIT = {
    *("optimizer", "loss", "metrics", "metrics_names", "get_metrics_result", "reset_metrics", "history"),
    *("evaluate", "test_on_batch", "compute_loss", "stop_training", "stop_evaluating"),
    *("state_sync", "jax_state_sync"),
}
_OF_THE_OPTIMISER = ("trainable_variables", "trainable_weights")
_SAVING = ("save", "export", "get_config", "to_json")
_LOADING = ("set_weights", "load_weights")


def seeing_the_classifier(
    callbacks: Sequence[keras.callbacks.Callback],
    model: keras.Model,
    working: keras.Model,
    restore_flags: Callable[[], None],
) -> list[keras.callbacks.Callback]:
    """`callbacks`, and after them one that gives them `model` while a view of `working` is fitted."""
    return [*callbacks, _Link(callbacks, model, working, restore_flags)] if callbacks else []


class _Link(keras.callbacks.Callback):
    """Keeps the user's model in step with the working copy, copying only when a callback looks at it."""

    async_safe = True  # It reads nothing of a step, so the loop need not wait for one.

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        classifier: keras.Model,
        working: keras.Model,
        restore_flags: Callable[[], None],
    ) -> None:
        super().__init__()
        self.classifier, self._working, self._restore_flags = classifier, working, restore_flags
        self._callbacks, self._stale = callbacks, True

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
        trainee = self.model  # On JAX, this brings the weights back from the train step.
        if name == "trainee":
            return trainee
        if name == "__class__":  # Any isinstance reads this, which must not cost a copy.
            return type(self.classifier)
        if name in _OF_THE_OPTIMISER:
            self._stale = True  # They may be assigned to, as SwapEMAWeights does.
            return getattr(trainee, name)
        if name in _OF_THE_FIT or not hasattr(self.classifier, name):
            return getattr(trainee, name)
        if self._stale:
            copy_back(self._working, self.classifier)
            self._stale = False
        value = getattr(self.classifier, name)
        if name in _SAVING or name in _LOADING:
            return functools.partial(self._save if name in _SAVING else self._load, value)
        return value

    def _save(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with restoring_flags([self.classifier, self.model]):
            self._restore_flags()  # What the run froze must not be saved as frozen.
            return method(*args, **kwargs)

    def _load(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        copy_in(self.classifier, self._working)


class _Classifier:
    """The user's model with the weights of the moment, and the optimiser, metrics and flags of the fit."""

    _link: _Link

    def __init__(self, link: _Link) -> None:
        object.__setattr__(self, "_link", link)

    def __getattribute__(self, name: str) -> Any:
        # Also `__class__`, so that `keras.saving.save_model` and our own functions take this for the model.
        return object.__getattribute__(self, "_link").read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.trainee, name, value)

    # Python finds these two on the class, while `self.__dir__` and `self.__call__` are the model's.
    def __dir__(self) -> list[str]:
        return [name for name in self.__dir__() if name not in _OF_THE_FIT]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)
