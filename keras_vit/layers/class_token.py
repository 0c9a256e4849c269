"""Learned tokens in front of the patches."""

from __future__ import annotations

from typing import Any

from keras import ops

from keras_vit._utils.checks import Count, Whole
from keras_vit.layers import initializers
from keras_vit.layers.base import Composite


class ClassToken(Composite):
    """Puts one learned token, which starts at zero, in front of the others.

    Args:
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.

    Returns:
        `(batch, 1 + tokens, width)`.

    Example:
        ```python
        patches = keras.Input((196, 768))
        kv.layers.ClassToken()(patches)  # (None, 197, 768)
        ```
    """

    def build(self, input_shape: Any) -> None:
        self.token = self.add_weight(name="token", shape=(1, 1, input_shape[-1]), initializer="zeros")

    def call(self, tokens: Any) -> Any:
        first = ops.broadcast_to(
            ops.convert_to_tensor(self.token), (ops.shape(tokens)[0], 1, tokens.shape[-1])
        )
        return ops.concatenate([first, tokens], axis=1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        batch, tokens, width = input_shape
        return batch, None if tokens is None else tokens + 1, width


class DistillationToken(ClassToken):
    """DeiT's second token, put in front as a `ClassToken` is.

    It has its own class because a `.keras` file keys weights by class.

    Args:
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.

    Returns:
        `(batch, 1 + tokens, width)`.

    Example:
        ```python
        patches = keras.Input((196, 768))
        kv.layers.ClassToken()(kv.layers.DistillationToken()(patches))  # (None, 198, 768)
        ```
    """


class RegisterTokens(Composite):
    """Inserts learned tokens that belong to no patch (Darcet et al., 2023).

    Args:
        count: How many registers to insert.
        index: How many tokens stay in front of them.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.

    Returns:
        `(batch, tokens + count, width)`.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.RegisterTokens(count=4)(tokens)  # (None, 201, 768)
        ```
    """

    def __init__(self, count: Count, index: Whole = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def build(self, input_shape: Any) -> None:
        # Equal registers would stay equal.
        shape, initializer = (1, self.count, input_shape[-1]), initializers.normal(0.02)
        self.tokens = self.add_weight(name="tokens", shape=shape, initializer=initializer)

    def call(self, tokens: Any) -> Any:
        shape = (ops.shape(tokens)[0], self.count, tokens.shape[-1])
        registers = ops.broadcast_to(ops.convert_to_tensor(self.tokens), shape)
        front = [tokens[:, : self.index]] if self.index else []
        return ops.concatenate([*front, registers, tokens[:, self.index :]], axis=1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        batch, tokens, width = input_shape
        return batch, None if tokens is None else tokens + self.count, width
