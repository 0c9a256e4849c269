"""Watching layers, and taking gradients at them, while the whole model runs.

This needs no second graph, so it works however the ViT is nested and whatever comes before it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit import layers
from keras_vit._utils.tensors import Tensor, to_numpy
from keras_vit.inference.loop import iter_prepared
from keras_vit.inspection.encoder import Encoder

_OBSERVING = threading.Lock()  # A layer has one observer.


@contextlib.contextmanager
def observing(watched: Sequence[Any], observer: Callable[..., Any]) -> Iterator[None]:
    """Within the block, each of those layers shows `observer` its input, in this thread's calls alone."""
    thread = threading.get_ident()
    with _OBSERVING:
        try:
            for layer in watched:
                layer.observer = lambda *seen: observer(*seen) if threading.get_ident() == thread else None
            yield
        finally:
            for layer in watched:
                layer.observer = None


@contextlib.contextmanager
def intercepting(watched: list[Any], replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, each layer's `call` is `replacement(index, call, *arguments)`: Keras has no hook."""

    def replace(index: int, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: replacement(index, original, *args, **kwargs)

    own = [vars(layer).get("call") for layer in watched]
    try:
        for index, layer in enumerate(watched):
            vars(layer)["call"] = replace(index, layer.call)
        yield
    finally:
        for layer, original in zip(watched, own, strict=True):
            vars(layer).pop("call", None)
            if original is not None:
                vars(layer)["call"] = original


def run_eagerly(model: keras.Model, batch: np.ndarray) -> Any:
    """The model's output, computed outside any compiled function and with no record for gradients."""
    context: Any = contextlib.nullcontext()
    if keras.backend.backend() == "torch":
        import torch

        context = torch.no_grad()
    with context:
        return model(ops.convert_to_tensor(batch), training=False)


def batches_of(model: keras.Model, images: Any, batch_size: int) -> Iterator[np.ndarray]:
    batch = None
    for batch in iter_prepared(model, images, batch_size):
        if not model.built:  # Its first call runs every layer twice, which would confuse the watching.
            run_eagerly(model, batch)
        yield batch
    if batch is None:
        raise ValueError("images is empty; pass at least one.")


def watch_attention(
    model: keras.Model, encoder: Encoder, batch: np.ndarray, reduce: Callable[[np.ndarray], np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """`reduce` of each block's `(batch, heads, tokens, tokens)` attention, and the output's token weights."""
    reduced: list[np.ndarray] = []
    weights = np.tile(encoder.output_weights(), (len(batch), 1))

    def observe(layer: Any, x: Tensor, rotation: Tensor = None) -> None:
        if isinstance(layer, layers.AttentionPooling):
            probabilities = to_numpy(layer.attention_probabilities(x), "float32").mean(axis=(1, 2))
            weights[:, -probabilities.shape[1] :] = probabilities
        elif tuple(x.shape[:2]) == weights.shape and encoder.blocks.index(layer) == len(reduced):
            reduced.append(reduce(to_numpy(layer.attention_probabilities(x, rotation), "float32")))
        else:
            raise ValueError(
                f"The model {model.name!r} does not call its ViT once on each image at "
                f"{encoder.size[0]}x{encoder.size[1]}; inspect the ViT alone."
            )

    with observing([*encoder.blocks, *encoder.attention_poolings], observe):
        run_eagerly(model, batch)
    if not reduced:
        raise ValueError(
            f"The model {model.name!r} does not run its ViT's blocks eagerly; inspect the ViT alone."
        )
    return reduced, weights


def gradients_at(function: Callable[[list[Any]], Any], arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The gradient of a scalar function at `arrays`. Keras has no call for this."""
    tensors = [ops.convert_to_tensor(array) for array in arrays]
    if keras.backend.backend() == "jax":
        import jax

        gradients = jax.grad(function)(tensors)
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors)
            value = function(tensors)
        gradients = tape.gradient(value, tensors, unconnected_gradients="zero")
    else:
        import torch

        with torch.enable_grad():
            tensors = [tensor.requires_grad_() for tensor in tensors]
            gradients = torch.autograd.grad(function(tensors), tensors, materialize_grads=True)
    return [to_numpy(gradient, "float32") for gradient in gradients]
