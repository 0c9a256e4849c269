"""Any backend's tensors as NumPy arrays."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

# A backend's tensor, or a symbolic one.
Tensor = Any


def spans_hosts(value: Tensor) -> bool:
    """Whether this is a JAX array or variable of which other processes hold parts that this one lacks."""
    value = value.value if isinstance(value, keras.Variable) else value
    return not getattr(value, "is_fully_addressable", True) and not value.is_fully_replicated


def to_numpy(value: Tensor, dtype: str | None = None) -> np.ndarray:
    """The whole of a tensor or variable, wherever its shards are. It may share the tensor's memory."""
    if isinstance(value, keras.Variable):  # Only its own method reads TensorFlow's mirrored variables.
        value = value.value if spans_hosts(value) else value.numpy()
    if spans_hosts(value):
        from jax.experimental import multihost_utils

        value = multihost_utils.process_allgather(value, tiled=True)
    if hasattr(value, "detach") and keras.backend.backend() != "torch":  # torch's, under another backend
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return np.asarray(keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value, dtype)
