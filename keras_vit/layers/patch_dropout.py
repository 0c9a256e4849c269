"""Patch dropout (Liu et al., 2023): training on some of each image's patches."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import (
    Rate,
    Whole,
)
from keras_vit.layers.base import Composite
from keras_vit.layers.seeds import Seeds


def pick_patches(tokens: Any, prefix: int, indices: Any) -> Any:
    """The prefix, and behind it each image's patches at its `indices`."""
    picked = ops.take_along_axis(tokens[:, prefix:], indices[:, :, None], axis=1)
    picked = ops.reshape(picked, (-1, indices.shape[1], tokens.shape[2]))
    return ops.concatenate([tokens[:, :prefix], picked], axis=1) if prefix else picked


class PatchDropout(Composite):
    """In training, removes a random share of each image's patches, which makes the step cheaper.

    Args:
        rate: The share of patches to remove, from 0 to below 1.
        prefix_tokens: How many tokens, such as the class token, come before the patches. They always stay.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`, with a known number of tokens.
        training: Whether to remove any.

    Returns:
        The tokens that stay, in their order. In training that is fewer than the declared shape says, so they
        cannot be laid out as a grid.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.PatchDropout(0.5)(tokens)  # (None, 197, 768)
        ```
    """

    def __init__(self, rate: Rate, prefix_tokens: Whole = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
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
        return pick_patches(tokens, self.prefix_tokens, chosen)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
