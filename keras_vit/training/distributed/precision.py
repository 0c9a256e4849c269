"""Whether half precision pays on the hardware present."""

from __future__ import annotations

import warnings
from pathlib import Path

import keras

from keras_vit.training.distributed import cluster

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FLAGS = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"avx512_fp16", "amx_fp16"}}
_NVIDIA_GENERATION = {"bfloat16": 8, "float16": 7}


def warn_if_slower(dtype: str) -> None:
    """Warn if computing in `dtype` has to be emulated here."""
    platform = cluster.current().platform
    if dtype not in _CPU_FLAGS or _is_native(dtype, platform):
        return
    warnings.warn(
        f"This {platform.upper()} has no {dtype} matrix instructions that keras_vit can find, so mixed "
        'precision will probably be slower than float32. Pass precision="float32" unless memory is short.',
        stacklevel=2,
    )


def _is_native(dtype: str, platform: str) -> bool:
    if platform == "cpu":
        return _CPU_INFO.exists() and not _CPU_FLAGS[dtype].isdisjoint(_CPU_INFO.read_text().split())
    if platform == "tpu":
        return dtype == "bfloat16"
    generation = _nvidia_generation() if platform == "gpu" else None
    return generation is None or generation >= _NVIDIA_GENERATION[dtype]


def _nvidia_generation() -> int | None:
    """The major compute capability, or `None` for another maker's GPU."""
    if keras.backend.backend() == "jax":
        import jax

        major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
        return int(major) if major.isdigit() else None
    if keras.backend.backend() == "torch":
        import torch

        return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None
    import tensorflow as tf

    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return details.get("compute_capability", (None,))[0]
