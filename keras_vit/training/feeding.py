"""Feeding batches to `fit`, `evaluate` and `predict`, with exact results on any number of devices."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit.data.pipeline.batches import check_ignores_padding
from keras_vit.data.streams import opened
from keras_vit.devices import cluster, collectives
from keras_vit.devices.prefetch import Batches, Prefetcher
from keras_vit.inference.forward import forward


@contextlib.contextmanager
def feed(prefetcher: Prefetcher, one_shape: bool = True) -> Iterator[Any]:
    """Yield something for `fit` or `evaluate` that delivers each of the batches once, in order.

    Given a grain data set, Keras would start its workers three times to look at the first batches.
    """
    with contextlib.closing(prefetcher):
        if keras.backend.backend() == "tensorflow":
            with _as_tf_dataset(prefetcher, one_shape) as dataset:
                yield dataset
        else:
            yield iter(prefetcher)


@contextlib.contextmanager
def _as_tf_dataset(source: Iterable[Any], one_shape: bool) -> Iterator[Any]:
    import tensorflow as tf

    batches = iter(source)
    first = next(batches)
    unused = [itertools.chain([first], batches)]
    del batches
    errors = []

    def generate() -> Iterator[Any]:
        try:
            # Under a strategy Keras reads ahead and then starts again.
            yield from unused.pop() if unused else source
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            errors.append(error)
            raise

    signature = keras.tree.map_structure(
        lambda x: tf.TensorSpec(x.shape if one_shape else (None, *x.shape[1:]), x.dtype), first
    )
    # There is nothing to tune, and an iterator that is dropped waits for the tuner's sleep of up to a minute.
    options = tf.data.Options()
    options.autotune.enabled = False
    try:
        yield tf.data.Dataset.from_generator(generate, output_signature=signature).with_options(options)
    except tf.errors.OpError:
        if errors:  # TensorFlow buries an unreadable image's message in an error of its own.
            raise errors[0] from None
        raise
    finally:
        # A strategy adds an iterator for each device, with a tuner that no option turns off. Its sleeps
        # lengthen for as long as it lives, and Keras leaves it in a cycle.
        if cluster.current().replicas > 1:
            gc.collect()


class KeepWeights(keras.callbacks.Callback):
    """A context, and a callback for the call inside it, that leaves a JAX model its weights after an error.

    Keras takes the weights out of the variables before it fetches a batch or compiles a step, and does not
    put them back if either fails.
    """

    def __enter__(self) -> Self:
        self._restore = contextlib.ExitStack()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()
        _ = self.model  # Reading this brings the weights back from the last step.

    def on_train_begin(self, logs: Any = None) -> None:
        self._guard("train_function", self.model.optimizer.variables)

    def on_test_begin(self, logs: Any = None) -> None:
        self._guard("test_function", [])

    def _guard(self, name: str, optimizer_variables: list[keras.Variable]) -> None:
        if keras.backend.backend() != "jax":
            return
        model = self.model
        step = getattr(model, name)
        variables = [*model.trainable_variables, *model.non_trainable_variables, *optimizer_variables]
        variables += model.metrics_variables

        def guarded(state: Any, batches: Any) -> Any:
            try:
                return step(state, batches)
            except BaseException:
                for variable, value in zip(variables, itertools.chain(*state), strict=True):
                    if not value.is_deleted():
                        variable.assign(value)
                raise

        setattr(model, name, guarded)
        self._restore.callback(setattr, model, name, step)


def evaluate(
    model: keras.Model, batches: Iterable[Any], callbacks: Sequence[keras.callbacks.Callback] = ()
) -> dict[str, float]:
    """Run `model.evaluate` on any number of devices, leaving the last batch's padding out of the loss.

    Where there is padding, the metrics must have been compiled as `weighted_metrics`.

    Args:
        model: A compiled Keras model.
        batches: This process's share of `kv.data.evaluation_batches`.
        callbacks: Keras callbacks.

    Returns:
        A dict of the loss and the metrics.

    Example:

    ```python
    shard = kv.training.distribute().shard
    model, val = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
    model.compile(loss="categorical_crossentropy", weighted_metrics=["accuracy"])
    kv.training.feeding.evaluate(model, kv.data.evaluation_batches(val, model, batch_size=64, shard=shard))
    ```
    """
    # By position, because TensorFlow may read the first batches twice.
    counts: dict[int, tuple[int, int]] = {}

    def counted() -> Batches:
        with opened(batches) as iterator:
            for position, batch in enumerate(iterator):
                weights = batch[2] if len(batch) == 3 else np.ones(1)
                counts[position] = len(weights), int(np.count_nonzero(weights))
                yield batch
        if not counts:
            raise ValueError("The validation data holds no batch; give it images or leave it out.")

    with feed(Prefetcher(counted), cluster.current().replicas > 1) as data, KeepWeights() as guard:
        logs = model.evaluate(data, verbose=0, return_dict=True, callbacks=[guard, *callbacks])
    rows, real = collectives.gather(np.sum(list(counts.values()), axis=0)).sum(axis=0)
    if real < rows:
        check_ignores_padding(model)
    # These two divide by all rows.
    if getattr(model.loss, "reduction", "mean") in ("mean", "sum_over_batch_size"):
        logs["loss"] *= float(rows / max(real, 1))
    return logs


def predict(model: keras.Model, images: np.ndarray, batch_size: int = 32) -> np.ndarray:
    """Run a model on any number of images, on any number of devices.

    Keras's own `predict` fails, and on JAX loses the weights, when the devices cannot share the last batch
    equally.

    Args:
        model: A Keras model with one output.
        images: An array of `(images, height, width, channels)`. Every process passes the same one.
        batch_size: How many images all the devices get at once. It is rounded up so that they share it
            equally.

    Returns:
        The output for every image, such as `(images, classes)`, on every process.

    Example:

    ```python
    model = kv.ViTB16()
    scores = kv.training.feeding.predict(model, kv.prepare(model, "photos/"))
    ```
    """
    if not (count := len(images)):
        raise ValueError("images is empty; pass at least one.")
    size = whole_number("batch_size", batch_size)
    images = np.pad(np.asarray(images, "float32"), ((0, -count % size), (0, 0), (0, 0), (0, 0)))
    batches = np.split(images, len(images) // size)
    return np.concatenate([forward(model, batch, together=True) for batch in batches])[:count]
