"""Patch dropout (Liu et al., 2023): training on some of each image's patches."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit.checks import check_rate, whole_number
from keras_vit.layers.base import Composite
from keras_vit.layers.seeds import Seeds


@keras.saving.register_keras_serializable(package="keras_vit")
class PatchDropout(Composite):
    """In training, removes a random share `rate` of each image's patches from `(batch, tokens, width)`.

    The prefix tokens stay. The output is shorter than its declared shape, so it cannot be laid out as a grid.
    """

    def __init__(self, rate: float, prefix_tokens: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_rate("rate", rate)
        self.rate = rate
        self.prefix_tokens = whole_number("prefix_tokens", prefix_tokens, minimum=0)
        self.seed_generator = Seeds()

    def call(self, tokens: Any, training: bool = False) -> Any:
        if not training or not self.rate:
            return tokens
        if tokens.shape[1] is None:
            raise ValueError("Patch dropout needs to know the number of tokens; train at one image size.")
        patches = tokens.shape[1] - self.prefix_tokens
        kept = max(round(patches * (1 - self.rate)), 1)
        draws = keras.random.uniform(
            (ops.shape(tokens)[0], patches), dtype="float32", seed=self.seed_generator
        )
        chosen = ops.sort(ops.argsort(draws, axis=1)[:, :kept], axis=1)
        picked = ops.take_along_axis(tokens[:, self.prefix_tokens :], chosen[:, :, None], axis=1)
        picked = ops.reshape(picked, (-1, kept, tokens.shape[2]))
        return ops.concatenate([tokens[:, : self.prefix_tokens], picked], axis=1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
