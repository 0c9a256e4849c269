"""Batch norm over the whole batch of all devices, in a form that a block can recompute."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from keras_vit._utils.tensors import Tensor

STATISTICS = ("moving_mean", "moving_variance")


@keras.saving.register_keras_serializable(package="keras_vit")
class BatchNorm(keras.layers.BatchNormalization):
    """Keras's layer for `(batch, height, width, channels)`, with a pure `normalize` and a separate `update`.

    The first batch replaces statistics that still have their initial values, so a short run ends with none
    of those left.

    Attributes:
        frozen_statistics: Use the stored statistics in training too. The scale and offset still learn.
        average_decay: Set for a run whose weights are averaged. The statistics are then a debiased average
            with this decay, in place of `momentum`.
    """

    average_decay: float | None = None

    def __init__(self, frozen_statistics: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frozen_statistics = frozen_statistics
        # A generator's state is the one variable that a run's checkpoints hold and a model's weights do not.
        self.batch_counter = keras.random.SeedGenerator(0)

    @property
    def is_live(self) -> bool:
        """Whether training uses, and stores, the batch's statistics. A frozen scale stops that too."""
        return bool(self.trainable and self.gamma.trainable and not self.frozen_statistics)

    def normalize(self, x: Tensor, training: bool) -> tuple[Tensor, list[Tensor]]:
        """The output, and the batch's mean and variance if they were used."""
        x = ops.cast(x, "float32")
        moments = _moments(x) if training and self.is_live else []
        mean, variance, offset, scale = (
            ops.cast(each, "float32")
            for each in (*(moments or (self.moving_mean, self.moving_variance)), self.beta, self.gamma)
        )
        if keras.backend.backend() == "torch":
            y = ops.batch_normalization(x, mean, variance, -1, offset, scale, self.epsilon)
        else:
            # There that op scales before it centres, which doubles the rounding error of a whole model.
            y = (x + ops.negative(mean)) * (scale / ops.sqrt(variance + self.epsilon)) + offset
        return ops.cast(y, self.compute_dtype), moments

    def update(self, moments: list[Tensor]) -> None:
        """Move the stored statistics towards those that `normalize` gave."""
        if not moments:
            return
        if self.average_decay:
            batches = ops.cast(self.batch_counter.next()[1], "float32") + 1
            weight = (self.average_decay - 1) / ops.expm1(batches * math.log(self.average_decay))
        else:
            weight = ops.where(ops.all(ops.equal(self.moving_variance, 1)), 1.0, 1 - self.momentum)
        for variable, value in zip((self.moving_mean, self.moving_variance), moments, strict=True):
            variable.assign(ops.multiply(variable, 1 - weight) + weight * ops.stop_gradient(value))

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        y, moments = self.normalize(inputs, training)
        self.update(moments)
        return y

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"frozen_statistics": self.frozen_statistics}


def _moments(x: Tensor) -> list[Tensor]:
    """JAX computes on the whole batch as it is; a replica of TensorFlow or torch sees its share alone."""
    backend, axes = keras.backend.backend(), [0, 1, 2]
    if backend == "tensorflow":
        import tensorflow as tf

        return list(ops.moments(x, axes, synchronized=tf.distribute.get_strategy().num_replicas_in_sync > 1))
    if backend == "torch":
        import torch.distributed as processes

        if processes.is_available() and processes.is_initialized() and processes.get_world_size() > 1:

            def total(values: Tensor) -> Tensor:
                processes.all_reduce(values := values.clone().contiguous())
                return values

            # Each process's loss depends on every image, so the gradient is summed too.
            summed = ops.custom_gradient(lambda own: (total(own), lambda _, upstream: total(upstream)))
            count = total(x.new_full((1,), math.prod(x.shape[:3])))
            mean = summed(x.sum(axes)) / count
            return [mean, summed((x - mean).square().sum(axes)) / count]
    return list(ops.moments(x, axes))
