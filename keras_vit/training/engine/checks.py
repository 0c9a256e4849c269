"""Refusing what Keras would train wrongly, or not at all, on several devices."""

from __future__ import annotations

import keras

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit.devices import cluster, sharding
from keras_vit.layers import PatchEmbedding
from keras_vit.models.graph.lookup import find_layers
from keras_vit.training.optim.optimizers import inner_optimizer


def check_batch_size(batch_size: int, accumulate: int = 1) -> None:
    """Refuse a batch, one of the `accumulate` in an update, that the replicas cannot share equally."""
    replicas = cluster.current().replicas
    if whole_number("batch_size", batch_size) % replicas:
        update, unit = batch_size * accumulate, replicas * accumulate
        cut = f", cut by {option('accumulate', accumulate)} into batches of {batch_size}," * (accumulate > 1)
        raise ValueError(
            f"{option('batch_size', update)}{cut} cannot be shared equally among {replicas} replicas; "
            f"use a multiple of {unit}, such as {update + -update % unit}."
        )


def check_model(model: keras.Model) -> None:
    """Refuse a compiled model that would train wrongly, or not at all, under the distribution in force."""
    active = keras.distribution.distribution()
    here = cluster.current()
    if here.backend == "tensorflow":
        _check_tensorflow(model)
        return
    if here.backend == "jax":
        if active is None and here.processes > 1:
            raise ValueError(
                f"JAX runs in {here.processes} processes but no distribution is set, so each would train "
                "its own model. Call keras_vit.training.distribute() before building the model."
            )
        if any(len(v.value.sharding.device_set) != here.devices for v in model.weights):
            raise ValueError(_BUILT_TOO_EARLY)
    elif here.processes > 1:
        cluster.check_keras_distributes_torch()
        # The patch embedding's kernel has four axes too, but is applied as a product.
        products = {id(v) for layer in find_layers(model, PatchEmbedding) for v in layer.weights}
        filters = [v for v in model.weights if len(v.shape) == 4 and id(v) not in products]
        if here.layout != "data" and any(v.name == "kernel" for v in filters):
            raise ValueError(
                f"{option('layout', here.layout)} cannot train a hybrid, a ResNet or an EfficientNet on "
                "torch, whose convolutions and norms fail on sharded tensors; use "
                f"{option('layout', 'data')}, or set KERAS_BACKEND=jax."
            )
    if isinstance(active, sharding.FullySharded | sharding.TensorParallel):
        split = [v for v in model.weights if active.split_axis(v) is not None]
        if not split:
            other = "sharded" if here.layout == "tensor" else "data"
            raise ValueError(
                f"{option('layout', here.layout)} finds no weight of this model to split; use "
                f"{option('layout', other)}."
            )
        if here.backend == "torch" and not all(hasattr(v.value, "placements") for v in split):
            raise ValueError(_BUILT_TOO_EARLY)


_BUILT_TOO_EARLY = (
    "The model was not built under the distribution now in force. "
    "Call keras_vit.training.distribute() first, then build or load the model."
)


def _check_tensorflow(model: keras.Model) -> None:
    import tensorflow as tf

    if keras.distribution.distribution() is not None:
        raise ValueError(
            "keras.distribution has no effect on TensorFlow; call keras_vit.training.distribute() instead."
        )
    strategy = tf.distribute.get_strategy()
    cluster.check_one_host(strategy)
    if not all(strategy.extended.variable_created_in_scope(v.value) for v in model.weights):
        raise ValueError(_BUILT_TOO_EARLY)
    if strategy.num_replicas_in_sync == 1:
        return
    optimizer = inner_optimizer(model)
    if optimizer.global_clipnorm or optimizer.clipnorm or optimizer.clipvalue:
        raise ValueError(
            f"Under tf.distribute, {type(optimizer).__name__} would clip each replica's gradients before "
            "they are summed, which is not the clipping asked for. Use keras_vit.training.AdamW or "
            "Momentum with clip_norm=, or set KERAS_BACKEND to jax or torch."
        )
    if optimizer.gradient_accumulation_steps:
        raise ValueError(
            f"{type(optimizer).__name__} cannot accumulate gradients under tf.distribute. Use "
            f"keras_vit.training.AdamW or Momentum with {option('accumulate')}, or set KERAS_BACKEND to jax "
            "or torch."
        )
