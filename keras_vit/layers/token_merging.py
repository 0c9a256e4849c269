"""Token merging, ToMe (Bolya et al., 2023): each block joins its most similar tokens."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.checks import Whole
from keras_vit.layers.backend_ops import constant
from keras_vit.layers.residual import Masks
from keras_vit.layers.transformer_block import TransformerBlock


def merge_tokens(x: Any, sizes: Any, keys: Any, count: int, prefix_tokens: int) -> tuple[Any, Any]:
    """Tokens `(batch, tokens, width)` and their sizes `(batch, tokens)`, fewer by `count`.

    The `count` tokens at even positions whose `keys` are most like one at an odd position join that one.
    The prefix, the other even tokens and the odd ones come out in that order. Comparisons and a product stand
    in for argmax, sort and scatter: every backend and export has them, and breaks ties alike.
    """
    even = slice(prefix_tokens + prefix_tokens % 2, None, 2)
    odd = slice(prefix_tokens + 1 - prefix_tokens % 2, None, 2)
    keys = ops.stop_gradient(ops.cast(keys, "float32"))
    # Not rsqrt, which TensorFlow approximates, so that equal keys would no longer tie.
    keys = keys / ops.sqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-20)
    similarity = ops.matmul(keys[:, even], ops.transpose(keys[:, odd], (0, 2, 1)))
    _, evens, odds = similarity.shape
    best = ops.max(similarity, axis=-1)
    partner = ops.min(constant(np.arange(odds)) + odds * _flag(similarity < best[:, :, None]), axis=-1)

    earlier, kept = constant(np.tri(evens, k=-1)), evens - count
    own, other = best[:, :, None], best[:, None, :]
    rank = ops.sum(_flag(other > own) + _flag(ops.equal(other, own)) * earlier, axis=-1)
    stays = _flag(rank >= count)
    place = stays * ops.sum(stays[:, None, :] * earlier, axis=-1) + (1 - stays) * (kept + partner)
    members = _flag(ops.equal(place[:, None, :], constant(np.arange(kept + odds)[:, None])))

    members = members * sizes[:, None, even]
    odd_sizes = ops.pad(sizes[:, odd], ((0, 0), (kept, 0)))
    totals = ops.sum(members, axis=-1) + odd_sizes
    merged = ops.matmul(ops.cast(members / totals[:, :, None], x.dtype), x[:, even])
    shares = ops.cast(odd_sizes / totals, x.dtype)[:, :, None]
    merged = merged + shares * ops.pad(x[:, odd], ((0, 0), (kept, 0), (0, 0)))
    if not prefix_tokens:
        return merged, totals
    return (
        ops.concatenate([x[:, :prefix_tokens], merged], axis=1),
        ops.concatenate([sizes[:, :prefix_tokens], totals], axis=1),
    )


def _flag(condition: Any) -> Any:
    return ops.cast(condition, "float32")


class MergingBlock(TransformerBlock):
    """A `TransformerBlock` that merges tokens between its attention and its MLP.

    It gives the tokens and, as float32 `(batch, tokens)`, how many patches each stands for. The next block
    takes them as `block(tokens, sizes=sizes)`.

    Args:
        *args: As for `TransformerBlock`.
        merge: Tokens to remove; at most half of those after the prefix.
        prefix_tokens: Leading tokens that are never merged, such as the class token.
        proportional: Let a token draw attention in proportion to its size.
        **kwargs: As for `TransformerBlock`.

    Returns:
        The tokens, `(batch, tokens - merge, width)`, and their sizes, `(batch, tokens - merge)`.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        merged, sizes = kv.layers.MergingBlock(768, 12, 3072, merge=13)(tokens)
        merged  # (None, 184, 768)
        ```
    """

    def __init__(
        self, *args: Any, merge: Whole, prefix_tokens: Whole = 1, proportional: bool = True, **kwargs: Any
    ) -> None:
        # Half precision cannot count beyond 256 patches.
        kwargs["autocast"] = False
        super().__init__(*args, **kwargs)
        self.keep_arguments(locals())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._stored_arguments(TransformerBlock)

    def _removed(self, tokens: int | None) -> int:
        if tokens is None:
            raise ValueError("Token merging needs a fixed number of tokens; give the model one image size.")
        return 0 if self.output_tokens else min(self.merge, (tokens - self.prefix_tokens) // 2)

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        shapes = super().mask_shapes(input_shape)
        after = super().mask_shapes(self.compute_output_shape(input_shape)[0])
        return shapes | {name: after[name] for name in ("hidden", "mlp")}

    def call(self, x: Any, training: bool = False, sizes: Any = None) -> Any:
        return self.run(ops.cast(x, self.compute_dtype), training, sizes=sizes)

    def transform(self, x: Any, masks: Masks, sizes: Any = None) -> Any:
        bias = ops.log(sizes)[:, None, None, :] if self.proportional and sizes is not None else None
        if sizes is None:
            sizes = ops.cast(ops.ones_like(x[:, :, 0]), "float32")
        count = self._removed(x.shape[1])
        x, keys = self.attend(x, masks, bias)
        if count and keys is None:
            raise ValueError(f"Token merging cannot honour your own {type(self.attention).__name__}.")
        if count:
            x, sizes = merge_tokens(x, sizes, ops.mean(keys, axis=2), count, self.prefix_tokens)
        return self.feed_forward(x, masks), sizes[:, : x.shape[1]]

    def compute_output_shape(self, input_shape: Any) -> Any:
        batch, tokens, width = input_shape
        tokens = self.output_tokens or tokens - self._removed(tokens)
        return (batch, tokens, width), (batch, tokens)

    def compute_output_spec(self, x: Any, training: bool = False, sizes: Any = None) -> Any:
        shapes = self.compute_output_shape(x.shape)
        return keras.KerasTensor(shapes[0], self.compute_dtype), keras.KerasTensor(shapes[1], "float32")
