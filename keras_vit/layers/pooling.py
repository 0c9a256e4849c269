"""From `(batch, tokens, width)` to `(batch, width)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import keras
from keras import ops

from keras_vit.config import ViTConfig
from keras_vit.config.vit import Gelu
from keras_vit.layers import attention, initializers, mlp
from keras_vit.layers.attention import Attention, attend_with
from keras_vit.layers.base import Composite
from keras_vit.layers.mlp import Mlp
from keras_vit.layers.shapes import Part, nested, norm_shapes


class TokenPooling(Composite):
    """Makes one vector of an image's tokens, without weights.

    Args:
        mode: `"token"` takes the token at `index`. `"avg"` and `"max"` pool the tokens from `index` on.
            `"token_avg"` gives the first token and that mean side by side.
        index: The token to take, or the first to pool.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.
        sizes: After token merging, how many patches each token stands for, `(batch, tokens)`. It weighs the
            average.

    Returns:
        `(batch, width)`, or `(batch, 2 * width)` for `"token_avg"`.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.TokenPooling("avg", index=1)(tokens)  # (None, 768)
        ```
    """

    def __init__(
        self, mode: Literal["token", "avg", "max", "token_avg"] = "token", index: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def call(self, tokens: Any, sizes: Any = None) -> Any:
        if self.mode == "token":
            return tokens[:, self.index]
        pooled = self._pool(tokens, sizes)
        return ops.concatenate([tokens[:, 0], pooled], axis=1) if self.mode == "token_avg" else pooled

    def _pool(self, tokens: Any, sizes: Any) -> Any:
        if self.mode != "max" and sizes is not None:
            shares = sizes[:, self.index :] / ops.sum(sizes[:, self.index :], axis=1, keepdims=True)
            return ops.sum(tokens[:, self.index :] * shares[:, :, None], axis=1)
        return (ops.max if self.mode == "max" else ops.mean)(tokens[:, self.index :], axis=1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], input_shape[2] * (2 if self.mode == "token_avg" else 1)


def attention_pooling_part(config: ViTConfig) -> Part:
    width, patches = config.width, config.tokens.patches
    found = {"probe": (1, 1, width)} | nested("attention", attention.shapes(width))
    found |= norm_shapes("mlp_norm", width) | nested("mlp", mlp.shapes(width, config.mlp_width))
    # Only the keys and values are made for every patch.
    return Part.applied(found, more=2 * width * ((patches - 1) * width + patches))


class AttentionPooling(Composite):
    """MAP pooling: a learned probe attends to the patches, and a residual MLP follows.

    Args:
        width: The size of each token.
        heads: The number of attention heads, which must divide `width`.
        mlp_width: The size of the MLP's hidden layer.
        prefix_tokens: How many tokens, such as the class token, come before the patches. The probe ignores
            them.
        gelu: The form of GELU: `"tanh"`, `"exact"`, or CLIP's `"quick"`.
        norm_epsilon: Added to the variance in each norm.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.
        sizes: After token merging, how many patches each token stands for, `(batch, tokens)`.

    Returns:
        `(batch, width)`.

    Example:
        ```python
        patches = keras.Input((196, 768))
        kv.layers.AttentionPooling(width=768, heads=12, mlp_width=3072)(patches)  # (None, 768)
        ```
    """

    calls_its_parts = True
    # Inspection's hook: it is shown each input.
    observer: Callable[[AttentionPooling, Any], None] | None = None

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        *,
        prefix_tokens: int = 0,
        gelu: Gelu = "tanh",
        norm_epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.attention = Attention(width, heads, **self.part("attention"))
        self.mlp_norm = keras.layers.LayerNormalization(epsilon=norm_epsilon, **self.part("mlp_norm"))
        self.mlp = Mlp(width, mlp_width, gelu, **self.part("mlp"))

    def build(self, input_shape: Any) -> None:
        self.probe = self.add_weight(
            name="probe", shape=(1, 1, self.width), initializer=initializers.xavier()
        )
        self.build_parts(input_shape, *self._part_names)

    def _probes(self, tokens: Any) -> Any:
        return ops.broadcast_to(ops.convert_to_tensor(self.probe), (ops.shape(tokens)[0], 1, self.width))

    def attention_probabilities(self, tokens: Any) -> Any:
        """The probe's attention, given the layer's input: `(batch, heads, 1, patches)`."""
        return self.attention.probabilities(tokens[:, self.prefix_tokens :], self._probes(tokens))

    def call(self, tokens: Any, sizes: Any = None) -> Any:
        if self.observer:
            self.observer(self, tokens)
        prefix = self.prefix_tokens
        bias = None if sizes is None else ops.log(ops.cast(sizes, "float32"))[:, None, None, prefix:]
        x, _ = attend_with(self.attention, tokens[:, prefix:], self._probes(tokens), bias=bias)
        return (x + self.mlp(self.mlp_norm(x)))[:, 0]

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], self.width
