"""What the blocks of every family share: dropout, stochastic depth and rematerialisation."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import check_rate
from keras_vit.layers.base import Composite
from keras_vit.layers.seeds import Seeds

Masks = dict[str, Any]


def dropout(x: Any, rate: float, keep: Any) -> Any:
    """Zero `x` outside the boolean mask `keep` and rescale the rest. Without a mask, do nothing."""
    return x if keep is None else x * ops.cast(keep, x.dtype) / (1 - rate)


class ResidualBlock(Composite):
    """A block whose `transform` is a pure function of its input and of masks drawn beforehand.

    That keeps rematerialisation exact, where `keras.RematScope` draws again in the backward pass. The
    generator's state is a variable, so a resumed run drops what an uninterrupted one would.

    Attributes:
        remat: Recompute the block in the backward pass instead of keeping its activations.
    """

    remat = False

    def use_rates(self, **rates: float) -> None:
        """Check the block's dropout rates, and give it a generator if any is above zero."""
        for name, rate in rates.items():
            check_rate(name, rate)
        if any(rates.values()):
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

        return keras.remat(transform)(x) if self.remat else transform(x)
