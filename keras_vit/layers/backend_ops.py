"""The quickest form of each operation on each backend. docs/performance.md has the measurements."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

_BACKEND = keras.backend.backend()
# Not a context variable, which would break torch.compile's graph. Either value gives the same results.
_textbook = False


@contextlib.contextmanager
def textbook_forms() -> Iterator[None]:
    """Trace models as the paper writes them: those are the patterns that other runtimes fuse and quantise."""
    global _textbook
    before, _textbook = _textbook, True
    try:
        yield
    finally:
        _textbook = before


def is_plain(dense: keras.layers.Dense, x: Any) -> bool:
    """Whether `x @ dense.kernel + dense.bias` may stand in for `dense(x)`."""
    return not (
        _textbook
        or dense.quantization_mode
        or dense.activity_regularizer
        or dense.compute_dtype != keras.backend.standardize_dtype(x.dtype)
        or hasattr(x, "placements")
        or (
            _BACKEND == "torch"
            and isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        )
    )


def project(dense: keras.layers.Dense, x: Any) -> Any:
    """`dense(x)` on `(rows, inputs)`. Eager torch would make a second array to add the bias."""
    if _BACKEND != "torch" or dense.bias is None or not is_plain(dense, x):
        return dense(x)
    return ops.cast(dense.bias, x.dtype).addmm(x, ops.cast(dense.kernel, x.dtype))


def gelu(x: Any, approximate: bool) -> Any:
    """GELU of an array that nothing else reads, since it may be overwritten."""
    if _BACKEND == "torch":
        import torch

        if not (_textbook or x.requires_grad or hasattr(x, "placements")):
            return torch.ops.aten.gelu_(x, approximate="tanh" if approximate else "none")
    elif not approximate and (_BACKEND == "tensorflow" or (x.dtype == "float32" and not _textbook)):
        # The backends' own use erfc, which onnxruntime lacks. It is slower too, but better in half precision.
        return x * 0.5 * (1 + ops.erf(x * 0.5**0.5))
    return ops.gelu(x, approximate=approximate)


def has_fused_attention(q: Any) -> bool:
    """torch has it on every device; JAX through cuDNN, in half precision on one GPU."""
    if _BACKEND != "jax":
        return _BACKEND == "torch"
    import jax

    half = keras.backend.standardize_dtype(q.dtype) in ("float16", "bfloat16")
    return half and jax.default_backend() == "gpu" and keras.distribution.distribution() is None


def fused_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """Attention in one kernel, on `(batch, tokens, heads, depth)`."""
    bias = None if bias is None else ops.cast(bias, q.dtype)
    if _BACKEND != "torch" or hasattr(q, "placements"):
        # cuDNN does not take every shape of bias.
        return ops.dot_product_attention(q, k, v, bias=bias, flash_attention=None if bias is None else False)
    from torch.nn.functional import scaled_dot_product_attention

    # Keras would copy all three first.
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def weighted_mean(logits: Any, values: Any) -> Any:
    """`softmax(logits) @ values`, for float32 logits."""
    if _BACKEND != "jax" or _textbook or keras.backend.standardize_dtype(values.dtype) == "float16":
        return ops.matmul(ops.cast(ops.softmax(logits), values.dtype), values)
    # Dividing last, XLA keeps one array of tokens by tokens instead of two. float16 could overflow so.
    weights = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True)))
    total = ops.sum(weights, axis=-1, keepdims=True)
    return ops.cast(ops.matmul(ops.cast(weights, values.dtype), values) / total, values.dtype)
