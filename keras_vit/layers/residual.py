"""What the blocks of every family share: dropout, stochastic depth and rematerialisation."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_vit.layers.base import Composite, overrides
from keras_vit.layers.seeds import Seeds

Masks = dict[str, Any]


def dropout(x: Any, rate: float, keep: Any) -> Any:
    """Zero `x` outside the boolean mask `keep` and rescale the rest. Without a mask, do nothing."""
    return x if keep is None else x * ops.cast(keep, x.dtype) / (1 - rate)


class _InTraining(keras.layers.Layer):
    """Gives a recomputation, in the backward pass, the `training` and the weight casts of the first one."""

    def __init__(self, function: Callable[[Any], Any], dtype: Any) -> None:
        super().__init__(dtype=dtype, name="in_training")
        self.function, self.built = function, True

    def call(self, x: Any, training: bool = True) -> Any:
        return self.function(x)


class ResidualBlock(Composite):
    """A block whose `transform` is a pure function of its input and of masks drawn beforehand.

    That keeps rematerialisation exact, where `keras.RematScope` draws again in the backward pass. The
    generator's state is a variable, so a resumed run drops what an uninterrupted one would.

    Attributes:
        remat: Recompute the block in the backward pass instead of keeping its activations.
    """

    remat = False

    def use_rates(self, *rates: float) -> None:
        """Give the block a generator if any of its dropout rates is above zero."""
        if any(rates):
            self.seed_generator = Seeds()

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        """The rate and shape of each mask that `transform` takes, by name."""
        raise NotImplementedError

    def transform(self, x: Any, masks: Masks) -> Any:
        raise NotImplementedError

    def call(self, x: Any, training: bool = False) -> Any:
        return self.run(x, training)

    def run(self, x: Any, training: bool, **others: Any) -> Any:
        """`transform`, in training with new masks. No gradient need reach the `others`."""
        if not training:
            return self.transform(x, {}, **others)
        masks = {
            name: keras.random.uniform(shape, dtype="float32", seed=self.seed_generator) >= rate
            for name, (rate, shape) in self.mask_shapes(ops.shape(x)).items()
            if rate
        }

        def transform(x: Any) -> Any:
            return self.transform(x, masks, **others)

        if not self.remat:
            return transform(x)
        if not (own := overrides(self)):
            return keras.remat(transform)(x)
        if self._has_own_state():
            warnings.warn(
                f"Your own {own[0]} draws random numbers or keeps statistics, which a second pass would "
                "change. It is not rematerialised, and takes its usual memory.",
                stacklevel=2,
            )
            return transform(x)
        return keras.remat(lambda x: _InTraining(transform, self.dtype_policy)(x, training=True))(x)

    def _has_own_state(self) -> bool:
        generators = len(self.variables) - len(self.weights) - hasattr(self, "seed_generator")
        return generators > 0 or (self.trainable and any("moving" in each.name for each in self.weights))
