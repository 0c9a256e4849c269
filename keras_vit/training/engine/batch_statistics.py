"""Measuring batch normalisation's stored statistics, so that they match the trained weights."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.streams import opened
from keras_vit.devices import cluster, collectives
from keras_vit.layers import ConvNorm, MBConv
from keras_vit.layers.batch_norm import BatchNorm
from keras_vit.models.graph.lookup import find_layers
from keras_vit.training import feeding
from keras_vit.training.recipes.recipe import Recipe

_MEASURED_IMAGES = 256
# So near 1 that every batch counts alike.
_EVEN_DECAY = 1 - 1e-7


def norms_of(model: keras.Model) -> list[BatchNorm]:
    parts = (part for layer in find_layers(model, (ConvNorm, MBConv)) for _, part in layer.parts())
    return [part for part in parts if isinstance(part, BatchNorm)]


def follow_recipe(model: keras.Model, recipe: Recipe) -> None:
    """Average the statistics as the recipe averages the weights, and check that its batches can give any."""
    norms = norms_of(model)
    _start_averaging(norms, recipe.polyak ** (1 / recipe.accumulate) if recipe.polyak else None)
    if not any(norm.is_live for norm in norms) or not recipe.total_steps(1):
        return
    size = recipe.batch_size // recipe.accumulate
    way_out = f"pass {option('frozen_statistics', True)}, which trains with the stored statistics."
    if size == 1:
        raise ValueError(
            f"{option('batch_size', recipe.batch_size)} with {option('accumulate', recipe.accumulate)} gives "
            "batch norm one image at a time, which is too few for its statistics. Use larger batches, or "
            f"{way_out}"
        )
    if recipe.accumulate > 1:
        warnings.warn(
            f"With {option('accumulate', recipe.accumulate)}, batch norm sees {size} images at a time, so "
            f"the run does not equal one with whole batches of {recipe.batch_size}. For one that does, "
            f"{way_out}",
            stacklevel=4,
        )


def measure(model: keras.Model, batches: Callable[..., Iterable[Any]], batch_size: int) -> None:
    """Replace the statistics that training will move by those of its first batches.

    A probe that is fitted afterwards sees the features that the first steps will see.
    """
    if not (norms := [norm for norm in norms_of(model) if norm.is_live]):
        return
    decay, runner = norms[0].average_decay, _AsInTraining(model)
    runner.compile()
    _start_averaging(norms, _EVEN_DECAY)
    with opened(batches(start_step=0, shard=cluster.current().shard)) as iterator:
        # A list, since TensorFlow may read the first batches twice.
        feeding.evaluate(runner, list(itertools.islice(iterator, -(-_MEASURED_IMAGES // batch_size))))
    _start_averaging(norms, decay)


def _start_averaging(norms: list[BatchNorm], decay: float | None) -> None:
    for norm in norms:
        norm.average_decay, state = decay, norm.batch_counter.state
        collectives.assign(state, np.zeros(state.shape, state.dtype))


class _AsInTraining(keras.Model):
    """`evaluate` on this runs the model as `fit` would, on all devices, and learns nothing."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(dtype="float32", name="as_in_training")
        self.inner, self.built = model, True

    def call(self, images: Any) -> Any:
        return self.inner(images, training=True)

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any) -> Any:
        return keras.ops.zeros(())
