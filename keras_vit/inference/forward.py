"""A model's output for one batch: safe from any number of threads, and when Ctrl-C is pressed."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.devices import cluster, collectives

_FUNCTIONS: weakref.WeakKeyDictionary[keras.Model, _JaxFunction] = weakref.WeakKeyDictionary()
_PREPARING = threading.Lock()
# Two programs that each wait for all devices can block each other.
_ON_SEVERAL_DEVICES = threading.Lock()


def forward(model: keras.Model, batch: np.ndarray, batch_size: int = 0, *, together: bool = False) -> Any:
    """`model.predict_on_batch(batch)` for any number of images and of devices.

    Args:
        batch_size: On JAX, a batch of fewer images is run in sizes that other such batches share.
        together: Every process of a run passes this same batch, and gets the whole output.
    """
    count, distribution = len(batch), keras.distribution.distribution()
    if getattr(model.predict_on_batch, "__func__", None) is not keras.Model.predict_on_batch:
        return model.predict_on_batch(batch)  # An exported file's, or the user's own.
    if distribution and distribution.num_processes > 1 and not together:  # It would wait for the others.
        raise ValueError(
            "Images cannot be streamed through a model that spans several processes; load the run's "
            "model.keras in one process, or use keras_vit.training.feeding.predict."
        )
    if distribution or together:
        batch = _padded(batch, count + -count % cluster.current().replicas)
    with _finishing_before_ctrl_c():
        if keras.backend.backend() == "torch" and together and cluster.current().processes > 1:
            outputs = _across_torch_processes(model, batch)
        elif keras.backend.backend() != "jax":
            with _PREPARING:  # Or each thread would trace its own.
                model.make_predict_function()
            outputs = model.predict_on_batch(batch)
        else:
            with _PREPARING:
                if not model.built:
                    model(batch[:1])
                function = _FUNCTIONS.get(model)
                if function is None or function.layers != len(model.layers):  # A Sequential can grow.
                    function = _FUNCTIONS[model] = _JaxFunction(model, len(batch))
            outputs = function(model, batch, 0 if distribution else batch_size)
    return keras.tree.map_structure(lambda output: output[:count], outputs)


def _across_torch_processes(model: keras.Model, batch: np.ndarray) -> np.ndarray:
    import torch

    here = cluster.current()
    index, shards = here.shard
    share = np.split(batch, shards)[index]
    with torch.no_grad():
        # predict would wrap a whole copy of the model for training, which a frozen one refuses.
        own = model(share, training=False) if here.layout == "data" else model.predict_on_batch(share)
    return np.concatenate(collectives.gather(to_numpy(own))[:: here.processes // shards])


class _JaxFunction:
    """Keras's own function donates the weights, so the model has none while it runs, or if it is stopped."""

    def __init__(self, model: keras.Model, first_count: int) -> None:
        import jax

        self.layers, self._first_count, reference = len(model.layers), first_count, weakref.ref(model)

        def step(values: list[Any], images: Any) -> Any:
            # All variables in one list, whose order stays when layers are frozen.
            model: Any = reference()
            flags = [variable.trainable and model.trainable for variable in model.variables]
            state = [
                [x for x, flag in zip(values, flags, strict=True) if flag == kind] for kind in (True, False)
            ]
            return model.predict_step(state, (images,))[0]

        self._eager, self._compiled = step, jax.jit(step)

    def __call__(self, model: keras.Model, batch: np.ndarray, batch_size: int) -> Any:
        import jax

        step = self._compiled if model.jit_compile and not model.run_eagerly else self._eager
        values, parts, start = [variable.value for variable in model.variables], [], 0
        distribution = keras.distribution.distribution()
        layout = distribution and distribution.get_data_layout(batch.shape).backend_layout
        # Many programs use one count only, and so compile once.
        whole = len(batch) == self._first_count or len(batch) >= batch_size
        spread = values and isinstance(values[0], jax.Array) and len(values[0].devices()) > 1
        with _ON_SEVERAL_DEVICES if spread else contextlib.nullcontext():
            for size in [len(batch)] if whole else _shared_sizes(len(batch), batch_size):
                part = _padded(batch[start : start + size], size)
                if layout:  # Unlike device_put, this sends nothing between hosts.
                    part = jax.make_array_from_callback(part.shape, layout, part.__getitem__)
                parts.append(step(values, part if layout else jax.device_put(part)))
                start += size
            return keras.tree.map_structure(lambda *each: np.concatenate([*map(to_numpy, each)]), *parts)


def _shared_sizes(count: int, limit: int) -> Iterator[int]:
    """Sizes from 1, 4, 8, 16 and so on up to `limit` that hold `count` images, at most a quarter padding."""
    while count > 0:
        above = max(1 << (count - 1).bit_length(), 4)
        size = above if 3 * above <= 4 * count and above <= limit else 1 if count < 4 else above // 2
        yield size
        count -= size


def _padded(batch: np.ndarray, size: int) -> np.ndarray:
    return batch if len(batch) == size else np.pad(batch, ((0, size - len(batch)), (0, 0), (0, 0), (0, 0)))


@contextlib.contextmanager
def _finishing_before_ctrl_c() -> Iterator[None]:
    """Hold back a first Ctrl-C. Raised as Keras enters or leaves a scope, it would leave that scope open."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler:
            raise KeyboardInterrupt
