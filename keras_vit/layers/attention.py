"""Multi-head attention (the paper's appendix A)."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import Count
from keras_vit._utils.options import option
from keras_vit.layers import backend_ops, initializers
from keras_vit.layers.backend_ops import matmul, reshape, shape, transpose
from keras_vit.layers.base import Composite
from keras_vit.layers.dtensor import split_only_along
from keras_vit.layers.lora import LowRank
from keras_vit.layers.residual import dropout
from keras_vit.layers.rotary import rotate
from keras_vit.layers.shapes import Shapes, dense_shapes


def shapes(width: int, qkv_bias: bool = True) -> Shapes:
    found: Shapes = {}
    for part in ("query", "key", "value", "out"):
        found |= dense_shapes(part, width, width, qkv_bias or part == "out")
    return found


class Attention(Composite):
    """Multi-head attention of `queries`, by default the tokens themselves, over the tokens.

    It is four plain `Dense` layers, which quantise and export well, fed with 2-D input: on JAX, 3-D input
    costs a fifth of the train step. Reshapes leave the batch as -1, the only form that JAX's ONNX converter
    follows.

    A subclass may override `probabilities`, the attention weights, or `call`, on top of `project_heads`.

    Args:
        width: The size of each token.
        heads: The number of attention heads, which must divide `width`.
        qkv_bias: Whether the query, key and value layers have a bias.
        dropout_rate: The share of probabilities that a call's `keep` drops. The layer draws no mask itself.
        lora_rank: The rank of `LowRank` adapters on the query and value layers; 0 for none.
        lora_scale: The factor on the adapters' output.
        qk_scale: The factor on the attention logits; `None` is `(width / heads) ** -0.5`.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, tokens, width)`.
        queries: `(batch, queries, width)`, or `None` for self-attention.
        keep: A boolean dropout mask, `(batch, heads, queries, tokens)`, or `None`.
        rotation: The output of `RotaryPositions`, which turns the queries and keys.

    Returns:
        A tensor of the queries' shape.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.Attention(width=768, heads=12)(tokens)  # (None, 197, 768)
        ```
    """

    calls_its_parts = True

    def __init__(
        self,
        width: Count,
        heads: Count,
        qkv_bias: bool = True,
        dropout_rate: float = 0.0,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        qk_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of {option('heads', heads)}.")
        self.query = self._dense("query", qkv_bias)
        self.key = self._dense("key", qkv_bias)
        self.value = self._dense("value", qkv_bias)
        self.out = self._dense("out", True)
        self.query_lora = (
            LowRank(width, lora_rank, lora_scale, **self.part("query_lora")) if lora_rank else None
        )
        self.value_lora = (
            LowRank(width, lora_rank, lora_scale, **self.part("value_lora")) if lora_rank else None
        )

    def _dense(self, name: str, use_bias: bool) -> keras.layers.Dense:
        initializer = initializers.xavier()
        return keras.layers.Dense(
            self.width, use_bias=use_bias, kernel_initializer=initializer, **self.part(name)
        )

    def build(self, tokens_shape: Any) -> None:
        # An override's adapters are built only if it calls them, which `with_lora` checks.
        self.build_parts((None, self.width), *self._part_names[: 4 if self.is_overridden else None])

    def project_heads(self, tokens: Any, queries: Any = None, rotation: Any = None) -> tuple[Any, Any, Any]:
        """The queries, keys and values, each `(batch, tokens, heads, width / heads)`, with any LoRA."""
        q, k = self._queries_and_keys(tokens, tokens if queries is None else queries, rotation)
        return q, k, self._project(tokens, self.value, self.value_lora)

    def _project(self, x: Any, dense: keras.layers.Dense, adapter: LowRank | None = None) -> Any:
        """`(batch, tokens, width)` to `(batch, tokens, heads, width / heads)`."""
        tokens = shape(x)[1]
        flat = reshape(x, (-1, self.width))
        projected = backend_ops.project(dense, flat)
        projected = projected if adapter is None else projected + adapter(flat)
        (projected,) = split_only_along({0: x.shape[0], 1: self.heads}, projected)
        return reshape(projected, (-1, tokens, self.heads, self.width // self.heads))

    def _queries_and_keys(self, tokens: Any, queries: Any, rotation: Any) -> tuple[Any, Any]:
        """What every form of attention compares. An option that changes them must also clear `_is_plain`."""
        q, k = self._project(queries, self.query, self.query_lora), self._project(tokens, self.key)
        if self.qk_scale is not None:
            q = q * (self.qk_scale * (self.width // self.heads) ** 0.5)
        return (q, k) if rotation is None else (rotate(q, rotation), rotate(k, rotation))

    def _is_plain(self, tokens: Any, rotation: Any) -> bool:
        """Whether keys and values are bare products of the tokens, which `_mix_for_one` need not form."""
        bare = rotation is None and self.value_lora is None and self.qk_scale is None
        return bare and all(backend_ops.is_plain(dense, tokens) for dense in (self.key, self.value))

    def _logits(self, q: Any, k: Any, bias: Any = None) -> Any:
        q = transpose(q, (0, 2, 1, 3)) * (self.width // self.heads) ** -0.5
        logits = ops.cast(matmul(q, transpose(k, (0, 2, 3, 1))), "float32")
        return logits if bias is None else logits + bias

    def probabilities(self, tokens: Any, queries: Any = None, rotation: Any = None) -> Any:
        """The attention weights: float32 `(batch, heads, queries, tokens)`, rows summing to one."""
        q, k = self._queries_and_keys(tokens, tokens if queries is None else queries, rotation)
        return ops.softmax(self._logits(q, k))

    def call(self, tokens: Any, queries: Any = None, keep: Any = None, rotation: Any = None) -> Any:
        return self.attend(tokens, tokens if queries is None else queries, keep, rotation=rotation)[0]

    def attend(
        self, tokens: Any, queries: Any, keep: Any = None, bias: Any = None, rotation: Any = None
    ) -> tuple[Any, Any]:
        """The output, and any keys made. `bias` joins the `(batch, heads, queries, tokens)` logits."""
        if self.is_overridden:
            mixed, k = self._mix_as_written(tokens, queries, keep, bias, rotation), None
        elif queries.shape[1] == 1 and keep is None and self._is_plain(tokens, rotation):
            mixed, k = self._mix_for_one(tokens, queries, bias), None
        else:
            mixed, k = self._mix(tokens, *self._queries_and_keys(tokens, queries, rotation), keep, bias)
        (mixed,) = split_only_along({0: tokens.shape[0], 1: self.heads}, reshape(mixed, (-1, self.width)))
        return reshape(backend_ops.project(self.out, mixed), (-1, *shape(queries)[1:])), k

    def _mix(self, tokens: Any, q: Any, k: Any, keep: Any, bias: Any) -> tuple[Any, Any]:
        """The paper's equations 5 to 7: each query's weighted mean of the values, and the keys."""
        v = self._project(tokens, self.value, self.value_lora)
        fused = keep is None and backend_ops.has_fused_attention(q, bias)
        # Keras's fused path takes a process's part for the whole, which holds for samples and heads alone.
        # The plain products fold the heads into the batch, which torch cannot do to split heads.
        batch = tokens.shape[0]
        k, v, q = split_only_along({0: batch, 2: self.heads} if fused else {0: batch}, k, v, q)
        if fused:
            return backend_ops.fused_attention(q, k, v, bias), k
        logits, v = self._logits(q, k, bias), transpose(v, (0, 2, 1, 3))
        if keep is None:
            mixed = backend_ops.weighted_mean(logits, v)
        else:
            mixed = ops.matmul(dropout(ops.cast(ops.softmax(logits), v.dtype), self.dropout_rate, keep), v)
        return transpose(mixed, (0, 2, 1, 3)), k

    def _mix_as_written(self, tokens: Any, queries: Any, keep: Any, bias: Any, rotation: Any) -> Any:
        """`_mix` without a shortcut, through the `probabilities` that a subclass may have changed."""
        assert bias is None  # `attend_with` has refused it.
        v = transpose(self._project(tokens, self.value, self.value_lora), (0, 2, 1, 3))
        given = {"queries": None if queries is tokens else queries, "rotation": rotation}
        weights = self.probabilities(tokens, **{name: x for name, x in given.items() if x is not None})
        mixed = ops.matmul(dropout(ops.cast(weights, v.dtype), self.dropout_rate, keep), v)
        return transpose(mixed, (0, 2, 1, 3))

    def _mix_for_one(self, tokens: Any, queries: Any, bias: Any) -> Any:
        """`_mix` for a lone query, with the products reordered so that no token is projected.

        `q (x K)' = (q K') x'` and `p (x V) = (p x) V`.
        """
        q, depth = self._project(queries, self.query, self.query_lora), self.width // self.heads
        key, value = (
            reshape(ops.cast(dense.kernel, q.dtype), (self.width, self.heads, depth))
            for dense in (self.key, self.value)
        )
        q = q[:, 0] * depth**-0.5
        wanted = transpose(matmul(transpose(q, (1, 0, 2)), transpose(key, (1, 2, 0))), (1, 0, 2))
        logits = ops.cast(matmul(wanted, transpose(tokens, (0, 2, 1))), "float32")
        if self.qkv_bias:
            # The softmax ignores this, but optimisers expect a gradient for every weight.
            shift = q * reshape(ops.cast(self.key.bias, q.dtype), (self.heads, depth))
            logits = logits + ops.cast(ops.sum(shift, axis=-1, keepdims=True), "float32")
        pooled = backend_ops.weighted_mean(logits if bias is None else logits + bias[:, 0], tokens)
        mixed = matmul(transpose(pooled, (1, 0, 2)), transpose(value, (1, 0, 2)))
        mixed = reshape(transpose(mixed, (1, 0, 2)), (-1, self.width))
        return mixed + ops.cast(self.value.bias, q.dtype) if self.qkv_bias else mixed

    def compute_output_shape(self, tokens_shape: Any, queries_shape: Any = None) -> Any:
        return queries_shape or tokens_shape


def attend_with(
    layer: Any, tokens: Any, queries: Any, keep: Any = None, bias: Any = None, rotation: Any = None
) -> tuple[Any, Any]:
    """`layer.attend`, or a whole call of a user's layer, which gives no keys."""
    if type(layer) is Attention and not layer.is_overridden:
        return layer.attend(tokens, queries, keep, bias, rotation)
    if bias is not None:
        raise ValueError(f"Token merging and causal blocks cannot honour your own {type(layer).__name__}.")
    queries = None if queries is tokens else queries
    return backend_ops.call_own(layer, tokens, queries=queries, keep=keep, rotation=rotation), None
