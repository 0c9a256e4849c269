"""The quickest form of each operation on each backend."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.devices.device import compute_capability
from keras_vit.layers import cpu_gradients

_BACKEND = keras.backend.backend()
if _BACKEND == "torch":
    import torch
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


def constant(values: Any) -> Any:
    """A list or an array as a float32 tensor. Keras's own copy would make torch wait for the GPU."""
    if _BACKEND != "torch" or _textbook or _splits_weights():
        return ops.convert_to_tensor(np.asarray(values, "float32"))
    on_host = torch.tensor(values) if isinstance(values, list) else torch.from_numpy(values)
    device = ops.zeros(()).device
    # Only CUDA has read the source when this returns. Apple's GPU might read it after it is freed.
    return on_host.float().to(device, non_blocking=device.type == "cuda")


def _splits_weights() -> bool:
    return isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)


def _is_torch(x: Any) -> bool:
    """Whether torch's own methods may take `x`. Keras's wrappers cost a small model a third of its time."""
    return _BACKEND == "torch" and type(x) is torch.Tensor and not _textbook


def shape(x: Any) -> Any:
    return x.shape if _is_torch(x) else ops.shape(x)


def reshape(x: Any, new_shape: tuple[Any, ...]) -> Any:
    return x.reshape(new_shape) if _is_torch(x) else ops.reshape(x, new_shape)


def transpose(x: Any, axes: tuple[int, ...]) -> Any:
    return x.permute(axes) if _is_torch(x) else ops.transpose(x, axes)


def _is_bfloat16_on_xla(x: Any) -> bool:
    return _BACKEND == "jax" and x.dtype == "bfloat16" and on_cpu("jax")


def matmul(a: Any, b: Any) -> Any:
    if _is_bfloat16_on_xla(a) and _is_bfloat16_on_xla(b):
        import jax

        # XLA's bfloat16 kernels give only float32. Asked for bfloat16, it would multiply in float32.
        return jax.numpy.matmul(a, b, preferred_element_type="float32").astype(a.dtype)
    return a @ b if _is_torch(a) and _is_torch(b) and a.dtype == b.dtype else ops.matmul(a, b)


def _is_float32(layer: keras.layers.Layer, x: Any) -> bool:
    """On torch, for the layer and its input. Such a layer is not quantised either."""
    return _is_torch(x) and x.dtype is torch.float32 and layer.dtype_policy.name == "float32"


def needs_no_checks(layer: keras.layers.Layer, x: Any) -> bool:
    """Whether `layer.call(x)` may stand in for `layer(x)`: it predicts in float32 on torch, without hooks."""
    if not _is_float32(layer, x) or torch.is_grad_enabled():
        return False
    return layer.built and not (layer._forward_hooks or layer._forward_pre_hooks) and is_plain(layer, x)


def call_own(part: keras.layers.Layer, x: Any, **arguments: Any) -> Any:
    """`part(x)` for a layer that may be a user's, whose `call` need name only the arguments in use."""
    parameters = inspect.signature(part.call).parameters
    given = {name: value for name, value in arguments.items() if value is not None}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in [name for name in given if name not in parameters and not takes_any]:
        lacks = f"Your own {type(part).__name__}.call does not take the argument {name}"
        if name != "keep":
            raise ValueError(f"{lacks}, which this model needs; add it, as in the layer that it replaces.")
        warnings.warn(f"{lacks}, a dropout mask, so dropout acts only on its output.", stacklevel=2)
        del given[name]
    return part(x, **given)


def call_part(parent: keras.layers.Layer, part: keras.layers.Layer, x: Any, **arguments: Any) -> Any:
    """`part(x)` for a sublayer. Under a parent in half precision, it is left to Keras to cast the weights."""
    if parent.is_overridden or getattr(part, "is_overridden", False):
        return call_own(part, x, **arguments)
    # Inspection replaces a norm's `call`, which must then run.
    is_norm = type(part) is keras.layers.LayerNormalization and "call" not in vars(part)
    if parent.compute_dtype == "float32" and needs_no_checks(part, x):
        if is_norm:
            return torch.layer_norm(x, x.shape[-1:], part.gamma.value, part.beta.value, part.epsilon)
        return part.call(x, **arguments)
    if is_norm and on_cpu("jax") and part.dtype_policy.name == "float32" and is_plain(part, x):
        return cpu_gradients.standardized(x, part.epsilon) * part.gamma.value + part.beta.value
    return part(x, **arguments)


def on_cpu(*backends: str) -> bool:
    """Whether the forms for a CPU apply: one of these backends is in use and has no accelerator."""
    if _BACKEND not in backends or _textbook:
        return False
    if _BACKEND == "jax":
        import jax

        return jax.default_backend() == "cpu"
    import tensorflow as tf

    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def is_plain(dense: keras.layers.Layer, x: Any) -> bool:
    """Whether `x @ dense.kernel + dense.bias` may stand in for `dense(x)`."""
    if _textbook or "call" in vars(dense) or dense.activity_regularizer or hasattr(x, "placements"):
        return False
    if _BACKEND == "torch" and _splits_weights():
        return False
    return _is_float32(dense, x) or (
        not dense.quantization_mode and dense.compute_dtype == keras.backend.standardize_dtype(x.dtype)
    )


def project(dense: keras.layers.Dense, x: Any) -> Any:
    """`dense(x)` on `(rows, inputs)`. Eager torch would make a second array to add the bias."""
    has_shortcut = _BACKEND == "torch" or _is_bfloat16_on_xla(x)
    if not has_shortcut or type(dense) is not keras.layers.Dense or dense.bias is None:
        return dense(x)
    if dense.activation is not keras.activations.linear or not is_plain(dense, x):
        return dense(x)
    if _BACKEND == "jax":
        return matmul(x, ops.cast(dense.kernel, x.dtype)) + ops.cast(dense.bias, x.dtype)
    bias, kernel = dense.bias.value, dense.kernel  # With Keras's LoRA the kernel is a tensor already.
    return bias.to(x.dtype).addmm(x.to(bias.device), getattr(kernel, "value", kernel).to(x.dtype))


def gelu(x: Any, approximate: bool, training: bool = False) -> Any:
    """GELU of an array that nothing else reads, since it may be overwritten."""
    # A narrow one would not repay compiling.
    if training and x.shape[-1] >= 512 and on_cpu("jax", "tensorflow"):
        return cpu_gradients.recomputed(gelu, approximate)(x)
    if _BACKEND == "torch":
        if _is_torch(x) and not x.requires_grad:
            if approximate and x.is_cpu and x.dtype is torch.float32:
                # (1 + tanh(u)) / 2 is sigmoid(2u), and torch's tanh takes twice as long as all of this.
                factor = (8 / np.pi) ** 0.5
                return x.mul_(x.new_tensor(factor).addcmul(x, x, value=0.044715 * factor).mul_(x).sigmoid_())
            return torch.ops.aten.gelu_(x, approximate="tanh" if approximate else "none")
    elif not approximate and (_BACKEND == "tensorflow" or (x.dtype == "float32" and not _textbook)):
        # The backends' own use erfc, which onnxruntime lacks. It is slower too, but better in half precision.
        return x * 0.5 * (1 + ops.erf(x * 0.5**0.5))
    return ops.gelu(x, approximate=approximate)


def has_fused_attention(q: Any, bias: Any = None) -> bool:
    """torch has it on every device. JAX has cuDNN's: on GPUs from Ampere on, in half precision."""
    if _BACKEND != "jax":
        return _BACKEND == "torch"
    half, depth = keras.backend.standardize_dtype(q.dtype) in ("float16", "bfloat16"), q.shape[-1]
    # cuDNN does not take every shape of bias.
    fits = half and bias is None and depth % 8 == 0 and depth <= 128
    if spread := keras.distribution.distribution():
        fits &= not _splits_weights() and q.shape[0] % spread.device_mesh.devices.size == 0
    return fits and not _textbook and _has_cudnn_attention()


def _has_cudnn_attention() -> bool:
    import jax

    chosen = jax.config.jax_default_device  # A device or a platform, as in `keras.device("cpu")`.
    if jax.default_backend() != "gpu" or getattr(chosen, "platform", chosen) == "cpu":
        return False
    return (compute_capability(jax.local_devices()[0]) or 0) >= 8


def _cudnn_attention(q: Any, k: Any, v: Any) -> Any:
    import jax

    queries, tokens = q.shape[1], k.shape[1]
    if not (queries % 2 or tokens % 2):
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    # cuDNN trains only on even lengths, and a class token makes most odd.
    q, k, v = (ops.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (q, k, v))
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        query_seq_lengths=ops.full(q.shape[:1], queries, "int32"),
        key_value_seq_lengths=ops.full(q.shape[:1], tokens, "int32"),
        implementation="cudnn",
    )[:, :queries]


def fused_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """Attention in one kernel, on `(batch, tokens, heads, depth)`."""
    if _BACKEND == "jax":
        import jax

        if (spread := keras.distribution.distribution()) is None:
            return _cudnn_attention(q, k, v)
        # Each device calls the kernel on its own images, as a single GPU would.
        mesh, rows = spread.device_mesh.backend_mesh, jax.sharding.PartitionSpec(spread.batch_dim_name)
        on_each = jax.shard_map(_cudnn_attention, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return on_each(q, k, v)
    bias = None if bias is None else ops.cast(bias, q.dtype)
    if hasattr(q, "placements"):
        return ops.dot_product_attention(q, k, v, bias=bias, flash_attention=None if bias is None else False)
    # Keras would copy all three first.
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def weighted_mean(logits: Any, values: Any) -> Any:
    """`softmax(logits) @ values`, for float32 logits."""
    if _BACKEND != "jax" or _textbook or keras.backend.standardize_dtype(values.dtype) == "float16":
        return ops.matmul(ops.cast(ops.softmax(logits), values.dtype), values)
    # Dividing last, XLA keeps one array of tokens by tokens instead of two. float16 could overflow so.
    weights = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True)))
    total = ops.sum(weights, axis=-1, keepdims=True)
    return ops.cast(matmul(ops.cast(weights, values.dtype), values) / total, values.dtype)
