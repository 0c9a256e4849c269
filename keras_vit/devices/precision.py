"""Switching TF32 on each backend, and whether half precision is faster on the hardware present."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_vit._utils.options import option
from keras_vit.devices import device

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FLAGS = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"avx512_fp16", "amx_fp16"}}


def _cpu_has(dtype: str) -> bool:
    return _CPU_INFO.exists() and not _CPU_FLAGS[dtype].isdisjoint(_CPU_INFO.read_text().split())


def cpu_prefers_bfloat16() -> bool:
    """Whether the model runs on a CPU, and faster in bfloat16."""
    return device.current().platform == "cpu" and _cpu_has("bfloat16")


def warn_if_slower(dtype: str) -> None:
    """Warn if computing in `dtype` has to be emulated here."""
    if dtype not in _CPU_FLAGS:
        return
    found = device.current()
    if not _cpu_has(dtype) if found.platform == "cpu" else found.has(dtype) is False:
        warnings.warn(
            f"This {found.platform.upper()} has no {dtype} matrix instructions that keras_vit can find, "
            "so mixed precision will probably be slower than float32. "
            f"Pass {option('precision', 'float32')} unless memory is short.",
            stacklevel=2,
        )


def tf32_allowed() -> bool:
    """Whether float32 products may now use TF32. JAX and TensorFlow allow it by default; torch does not."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.config.jax_default_matmul_precision not in ("highest", "float32", "F32_F32_F32")
    if keras.backend.backend() == "torch":
        import torch

        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    import tensorflow as tf

    return bool(tf.config.experimental.tensor_float_32_execution_enabled())


@contextlib.contextmanager
def using_tf32(allowed: bool | None) -> Iterator[None]:
    """Allow or forbid TF32 within the block. `None` leaves the backend's setting."""
    with contextlib.ExitStack() as restore:
        if allowed is None:
            pass
        elif keras.backend.backend() == "jax":
            import jax

            if allowed != tf32_allowed():
                restore.enter_context(jax.default_matmul_precision("default" if allowed else "highest"))
        elif keras.backend.backend() == "torch":
            import torch

            # These switches, unlike fp32_precision, keep torch's older and newer settings in agreement.
            restore.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", tf32_allowed())
            restore.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
        else:
            import tensorflow as tf

            restore.callback(tf.config.experimental.enable_tensor_float_32_execution, tf32_allowed())
            tf.config.experimental.enable_tensor_float_32_execution(allowed)
        yield


def peak_flops(dtype: str) -> float | None:
    """One device's FLOP/s in that compute dtype, with TF32 as it is now set; `None` if it is not known."""
    return device.current().peak_flops(dtype, tf32_allowed())
