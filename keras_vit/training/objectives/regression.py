"""Training a head that predicts numbers, whatever their units."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.tensors import to_numpy
from keras_vit.probes import head


class ScaledHead:
    """A stand-in for the head of `model`, on the same body, whose weights are of one size in any units.

    No learning rate suits both the body and a kernel that gives prices. So the stand-in trains, and `commit`
    folds the mean and the deviation of `values`, (images, columns), into the model's own head.
    """

    def __init__(self, model: keras.Model, values: np.ndarray) -> None:
        if not head.head_layers(model):
            raise ValueError(
                "A regression needs a model that ends in a keras_vit head or a Dense with a bias."
            )
        self._model, body = model, head.before_head(model)
        self._mean, self._deviation = values.mean(axis=0), values.std(axis=0)
        # The squared error curves with the number of features, and the recipes' rates would overshoot.
        self._scale = self._deviation / math.sqrt(max(body.outputs[0].shape[-1] / 8, 1))
        columns = values.shape[1]
        self._dense = keras.layers.Dense(columns, None, True, "zeros", dtype="float32", name="scaled_head")
        outputs = self._dense(body.outputs[0]) * self._scale.astype("float32") + self._mean.astype("float32")
        self._trained = keras.Model(body.inputs[0], outputs)
        self._dense.trainable = head.head_layers(model)[0].kernel.trainable
        self.load()

    def compiled(self, optimizer: Any) -> keras.Model:
        """The loss is half the mean squared error, in deviations. `mae` is in the labels' units."""
        deviation = self._deviation.astype("float32")

        def loss(values: Any, outputs: Any) -> Any:
            return ops.mean(ops.square(ops.divide(outputs - values, deviation)), axis=-1) / 2

        self._trained.compile(optimizer, loss, weighted_metrics=[keras.metrics.MeanAbsoluteError("mae")])
        return self._trained

    def commit(self) -> None:
        kernel, bias = (to_numpy(each) * self._scale for each in self._dense.weights)
        head.set_head(self._model, kernel, bias + self._mean)

    def load(self) -> None:
        """A head that was never trained starts at the mean."""
        if not head.has_new_head(self._model):
            own = head.head_layers(self._model)[0]
            self._dense.kernel.assign((to_numpy(own.kernel) / self._scale).astype("float32"))
            self._dense.bias.assign(((to_numpy(own.bias) - self._mean) / self._scale).astype("float32"))
