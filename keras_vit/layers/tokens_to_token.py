"""T2T-ViT's stem (Yuan et al., 2021), which makes each token from overlapping windows of smaller ones."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.checks import (
    Rate,
    check_choice,
)
from keras_vit._utils.tensors import Tensor
from keras_vit.config import ViTConfig
from keras_vit.config.vit import T2T_PATCH_SIZES, Gelu, TokenKind, TokenWidth
from keras_vit.layers import backend_ops, initializers, mlp
from keras_vit.layers.dtensor import split_only_along
from keras_vit.layers.patch_embedding import PatchEmbedding
from keras_vit.layers.residual import Masks, ResidualBlock, dropout
from keras_vit.layers.shapes import Part, Shapes, dense_shapes, nested, norm_shapes

# The authors add this to the performer's denominator.
_LOG_EPSILON = math.log(1e-8)


def _first_window(patch_size: int) -> tuple[int, int]:
    """Its side and its stride. The other two windows are 3x3 at stride 2."""
    return 7 if patch_size == 16 else 3, patch_size // 4


def token_layers(config: ViTConfig) -> list[tuple[int, int]]:
    """How many tokens each of the two token layers gets, and their width."""
    side, patches = _first_window(config.patch_size)[0], config.tokens.patches
    return [(16 * patches, side * side * config.channels), (4 * patches, 9 * config.token_width)]


def part(config: ViTConfig) -> Part:
    width, performer = config.token_width, config.tokens_to_token == "performer"
    found: Shapes = {}
    macs = config.tokens.patches * 9 * width * config.width
    for name, (tokens, inputs) in zip(("first", "second"), token_layers(config), strict=True):
        own = norm_shapes("attention_norm", inputs)
        for dense in ("query", "key", "value"):
            own |= dense_shapes(dense, inputs, width, bias=performer)
        own |= dense_shapes("out", width, width) | norm_shapes("mlp_norm", width)
        own |= nested("mlp", mlp.shapes(width, width))
        found |= nested(name, own | ({"random_features": (width // 2, width)} if performer else {}))
        macs += Part.applied(
            own, tokens, tokens * width * (4 * (width // 2) if performer else 2 * tokens)
        ).macs
    return Part(found | dense_shapes("projection", 9 * width, config.width), macs)


def _unfold(x: Tensor, side: int, stride: int) -> Tensor:
    """Each window of a zero-padded map as one cell, whose features run by row, column and channel.

    A window is put together from cells of `stride` pixels. Keras's `extract_patches` would convolve with an
    identity matrix, at more than the cost of the layer that follows.
    """
    _, height, width, channels = ops.shape(x)
    rows, columns, extra = height // stride, width // stride, (side - 1) // stride
    border = (side - stride + 1) // 2
    x = ops.pad(x, ((0, 0), *[(border, extra * stride - border)] * 2, (0, 0)))
    x = ops.reshape(x, (-1, rows + extra, stride, columns + extra, stride * channels))
    x = ops.transpose(x, (0, 1, 3, 2, 4))
    pieces = [(slice(i, i - extra or None), min(stride, side - i * stride)) for i in range(extra + 1)]
    x = ops.concatenate([x[:, :, cells, :, : pixels * channels] for cells, pixels in pieces], axis=4)
    x = ops.concatenate([x[:, cells, :, :pixels] for cells, pixels in pieces], axis=3)
    return ops.reshape(x, (-1, rows * columns, side * side * channels))


def _dense_on(dense: keras.layers.Dense, x: Tensor, batch: Any) -> Tensor:
    """`dense` on the last axis, as rows. A split kernel must not split what is reshaped around it."""
    (rows,) = split_only_along({0: batch}, ops.reshape(x, (-1, x.shape[-1])))
    return split_only_along({0: batch}, backend_ops.project(dense, rows))[0]


def _orthogonal_rows(shape: tuple[int, int], dtype: Any = None) -> Tensor:
    basis = np.linalg.qr(initializers.normal(1.0).array(shape).T)[0]
    return ops.convert_to_tensor(np.ascontiguousarray(basis.T) * math.sqrt(shape[0]), dtype)


class _TokenLayer(ResidualBlock):
    """One head of attention and an MLP, from `(batch, tokens, any width)` to `(batch, tokens, width)`."""

    def __init__(self, stem: TokensToToken, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.performer = stem.token_width, stem.kind == "performer"
        self.dropout_rate = stem.performer_dropout_rate if self.performer else 0.0
        norm, epsilon = keras.layers.LayerNormalization, stem.norm_epsilon
        self.attention_norm = norm(epsilon=epsilon, **self.part("attention_norm"))
        self.query = self._dense("query", self.performer)
        self.key = self._dense("key", self.performer)
        self.value = self._dense("value", self.performer)
        self.out = self._dense("out", True)
        self.mlp_norm = norm(epsilon=epsilon, **self.part("mlp_norm"))
        self.mlp = mlp.Mlp(self.width, self.width, stem.gelu, **self.part("mlp"))
        self.use_rates(self.dropout_rate)

    def _dense(self, name: str, use_bias: bool) -> keras.layers.Dense:
        # The authors' small values. With Xavier's, the performer's features vanish, and their gradients too.
        small = initializers.normal(0.02)
        return keras.layers.Dense(self.width, use_bias=use_bias, kernel_initializer=small, **self.part(name))

    def build(self, input_shape: Any) -> None:
        for layer in (self.attention_norm, self.query, self.key, self.value):
            layer.build((None, input_shape[-1]))
        for layer in (self.out, self.mlp_norm, self.mlp):
            layer.build((None, self.width))
        if self.performer:
            self.random_features = self.add_weight(
                name="random_features",
                shape=(self.width // 2, self.width),
                initializer=_orthogonal_rows,
                trainable=False,
                autocast=False,
            )

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        shape = input_shape[0] * input_shape[1], self.width
        return dict.fromkeys(("attention", "mlp"), (self.dropout_rate, shape))

    def transform(self, x: Tensor, masks: Masks) -> Tensor:
        shape, (batch, _, inputs) = (-1, ops.shape(x)[1], self.width), x.shape
        flat = self.attention_norm(ops.reshape(x, (-1, inputs)))
        q, k, v = (_dense_on(dense, flat, batch) for dense in (self.query, self.key, self.value))
        head = {name: ops.reshape(each, shape) for name, each in zip("qkv", (q, k, v), strict=True)}
        mixed = self._performer(**head) if self.performer else self._attention(**head, scale=inputs**-0.5)
        mixed = _dense_on(self.out, ops.cast(mixed, v.dtype), batch)
        # The values take the skip connection, since the input has another width.
        y = v + dropout(mixed, self.dropout_rate, masks.get("attention"))
        y = y + dropout(self.mlp(self.mlp_norm(y)), self.dropout_rate, masks.get("mlp"))
        return ops.reshape(split_only_along({0: batch}, y)[0], shape)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if backend_ops.has_fused_attention(q):  # Its own scale is that of the head's width.
            q, k, v = (ops.expand_dims(x, 2) for x in (q * (scale * self.width**0.5), k, v))
            return backend_ops.fused_attention(q, k, v, None)
        logits = ops.matmul(q * scale, ops.transpose(k, (0, 2, 1)))
        return backend_ops.weighted_mean(ops.cast(logits, "float32"), v)

    def _performer(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`f(q) (f(k)' v) / (f(q) sum(f(k)) + 1e-8)`, for m features `f(x) = exp(Wx - x.x / 2) / sqrt(m)`.

        It is computed in float32, and as two softmaxes. No exponent is then above 0, so nothing overflows
        even when an export's runtime lowers the precision.
        """
        features = ops.transpose(ops.cast(self.random_features, "float32"))
        q, k, v = (ops.cast(x, "float32") for x in (q, k, v))
        q, k = (ops.matmul(x, features) - ops.sum(x * x, axis=-1, keepdims=True) / 2 for x in (q, k))
        peak = ops.stop_gradient(ops.max(k, axis=1, keepdims=True))
        weights = ops.exp(k - peak)
        total = ops.sum(weights, axis=1, keepdims=True)
        means = ops.matmul(ops.transpose(weights / total, (0, 2, 1)), v)
        logits = q + (peak + ops.log(total) - math.log(self.width // 2))
        peak = ops.stop_gradient(ops.maximum(ops.max(logits, axis=-1, keepdims=True), _LOG_EPSILON))
        weights = ops.exp(logits - peak)
        total = ops.sum(weights, axis=-1, keepdims=True) + ops.exp(_LOG_EPSILON - peak)
        return ops.matmul(weights / total, means)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.width)


class TokensToToken(PatchEmbedding):
    """T2T-ViT's patch embedding: `(batch, height, width, channels)` to `(batch, patches, width)`.

    It cuts the image into overlapping windows, and twice lets the tokens attend to each other and joins
    each 3x3 of them into one. A dense layer then gives the encoder's width.

    Args:
        width: Of the tokens that it gives.
        patch_size: Pixels from one of those tokens to the next. The authors' 16 starts with 7x7 windows;
            8 and 4, for small images, start with 3x3 windows.
        kind: `"performer"`, whose cost is linear in the pixels, or `"transformer"`, plain attention.
        token_width: Of the tokens inside.
        performer_dropout_rate: After the performer's attention and after its MLP.
        gelu: The form of the MLPs' activation; see `ViTConfig`.
        norm_epsilon: Of the layer norms.
        drop_edge: Accept any size, and ignore the pixels beyond the last whole patches.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        kv.layers.TokensToToken(width=384)(images)  # (None, 196, 384)
        ```
    """

    def __init__(
        self,
        width: int,
        patch_size: int = 16,
        kind: TokenKind = "performer",
        token_width: TokenWidth = 64,
        performer_dropout_rate: Rate = 0.1,
        gelu: Gelu = "exact",
        norm_epsilon: float = 1e-5,
        drop_edge: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(width, patch_size, drop_edge, **kwargs)
        check_choice("patch_size", patch_size, T2T_PATCH_SIZES)
        self.keep_arguments(locals())
        self.first = _TokenLayer(self, **self.part("first"))
        self.second = _TokenLayer(self, **self.part("second"))
        self.projection = keras.layers.Dense(
            width, kernel_initializer=initializers.lecun(), **self.part("projection")
        )

    def build(self, input_shape: Any) -> None:
        self.first.build((None, None, _first_window(self.patch_size)[0] ** 2 * input_shape[-1]))
        self.second.build((None, None, 9 * self.token_width))
        self.projection.build((None, 9 * self.token_width))

    @property
    def kernel(self) -> Tensor:
        """The filters that see pixels, `(side, side, channels, token_width)`: those of the first values."""
        side, gamma = _first_window(self.patch_size)[0], self.first.attention_norm.gamma
        filters = ops.multiply(self.first.value.kernel, ops.expand_dims(gamma, 1))
        return ops.reshape(filters, (side, side, -1, self.token_width))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        self.compute_output_shape(tuple(images.shape))  # refuses a size that leaves pixels over
        rows, columns = (side // self.patch_size for side in ops.shape(images)[1:3])
        if self.drop_edge:
            images = images[:, : rows * self.patch_size, : columns * self.patch_size]
        x = _unfold(ops.cast(images, self.compute_dtype), *_first_window(self.patch_size))
        for layer, cells in ((self.first, 4), (self.second, 2)):
            x = layer(x, training=training)
            x = _unfold(ops.reshape(x, (-1, cells * rows, cells * columns, self.token_width)), 3, 2)
        tokens = _dense_on(self.projection, x, images.shape[0])
        return ops.reshape(tokens, (-1, rows * columns, self.width))
