"""Gradients written so that JAX and TensorFlow pass over memory less often on a CPU. Their values stay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import keras
from keras import ops

from keras_vit._utils.tensors import Tensor


def before_updates(x: Tensor, kernels: list[Tensor]) -> Tensor:
    """`x`, with zero times its gradient added to those of the `kernels`, on JAX.

    XLA copies each kernel in each step, unless its update has to wait for every product that reads it.
    """
    import jax

    tied: Any = jax.custom_jvp(lambda x, kernels: x)

    @tied.defjvp
    def _(inputs: Any, changes: Any) -> tuple[Tensor, Tensor]:
        return inputs[0], changes[0] + ops.cast(0 * sum(each.sum() for each in changes[1]), x.dtype)

    return tied(x, kernels) if kernels else x


def standardized(x: Tensor, epsilon: float) -> Tensor:
    """`x` with mean 0 and variance 1 along its last axis, on JAX. Its gradient keeps one array, not three."""
    import jax

    def output_and_scale(x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
        return centred * scale, scale

    function: Any = jax.custom_jvp(lambda x: output_and_scale(x)[0])

    @function.defjvp
    def _(inputs: Any, changes: Any) -> tuple[Tensor, Tensor]:
        y, scale = output_and_scale(inputs[0])
        change = changes[0] * scale
        return y, change - change.mean(-1, keepdims=True) - y * (change * y).mean(-1, keepdims=True)

    return function(x)


@functools.cache
def recomputed(function: Callable[..., Tensor], *settings: Hashable) -> Callable[[Tensor], Tensor]:
    """`function(x, *settings)` as one compiled pass in each direction, which keeps only `x` between them."""

    def plain(x: Tensor) -> Tensor:
        return function(x, *settings)

    if keras.backend.backend() == "jax":
        return keras.remat(plain)
    import tensorflow as tf

    compiled = tf.function(jit_compile=True, autograph=False, reduce_retracing=True)
    forward, backward = compiled(plain), compiled(lambda x, dy: tf.gradients(plain(x), x, dy)[0])
    return tf.custom_gradient(lambda x: (forward(x), lambda dy: backward(x, dy)))
