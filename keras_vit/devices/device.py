"""The device that this process trains on: its kind, memory, number formats and peak speed."""

from __future__ import annotations

import errno
import re
from dataclasses import dataclass
from typing import Any

import keras

from keras_vit.devices import cluster

# The makers' dense TFLOP/s in half precision, TF32 and float32, by a pattern of the device's name. The first
# match counts. A TPU multiplies float32 in bfloat16, and on v2, v3 and v7 a device is half a chip.
_PEAKS: dict[str, tuple[float, float, float]] = {
    "B200": (2250, 1125, 75),
    "H[12]00 NVL": (835.5, 417.5, 60),
    "H100 PCIe": (756, 378, 51.2),
    "H[12]00": (989.4, 494.7, 66.9),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "L40": (181, 90.5, 90.5),
    "L4": (121, 60, 30.3),
    "A40": (149.7, 74.8, 37.4),
    "A10": (125, 62.5, 31.2),
    "T4": (65, 8.1, 8.1),
    "V100-SXM[23]": (125, 15.7, 15.7),
    "V100-PCIE": (112, 14, 14),
    "TPU v2": (22.5,) * 3,
    "TPU v3": (61.5,) * 3,
    "TPU v4 lite": (137,) * 3,
    "TPU v4": (275,) * 3,
    "TPU v5(e| lite)": (197,) * 3,
    "TPU v5p?": (459,) * 3,
    "TPU v6(e| lite)": (920,) * 3,
    "TPU7x": (1155,) * 3,
}
_FIRST_CAPABILITY = {"float16": 7, "bfloat16": 8, "tf32": 8}
# What JAX, TensorFlow, torch, their GPU libraries and onnxruntime say when an allocation fails. The
# library behind JAX's CPU kernels has no closer word for it than "error".
_NO_MEMORY = re.compile(
    "out of memory|OOM when|RESOURCE_EXHAUSTED|ResourceExhausted|(can't|cannot|failed to) allocate"
    "|not enough memory|bad.alloc|ALLOC_FAILED|can't start new thread|YNNPACK operation failed: error",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Device:
    """One device. What the backend does not tell is `None`.

    Attributes:
        platform: As in `Cluster`.
        kind: The maker's name for it, such as `"NVIDIA A100-SXM4-40GB"` or `"TPU v4"`.
        memory: The bytes that this process may use. JAX leaves a quarter of a GPU alone.
        capability: An NVIDIA GPU's major compute capability.
    """

    platform: str
    kind: str | None = None
    memory: int | None = None
    capability: int | None = None

    def has(self, number_format: str) -> bool | None:
        """Whether an accelerator has matrix units for `"bfloat16"`, `"float16"` or `"tf32"`."""
        if self.platform == "tpu":
            return number_format == "bfloat16"
        if self.capability is not None:
            return self.capability >= _FIRST_CAPABILITY[number_format]
        if number_format != "tf32" and re.search(r"Instinct MI\d{3}", self.kind or ""):
            return True
        return None

    def peak_flops(self, dtype: str, tf32: bool = True) -> float | None:
        """FLOP/s of matrix products in that compute dtype, by the maker's data sheet."""
        for pattern, (half, with_tf32, single) in _PEAKS.items():
            if re.search(rf"\b{pattern}\b", self.kind or "") and "MIG" not in (self.kind or ""):
                if dtype in _FIRST_CAPABILITY and self.has(dtype):
                    return half * 1e12
                return (with_tf32 if tf32 else single) * 1e12
        return None

    def __str__(self) -> str:
        name = self.kind or self.platform.upper()
        return f"{name} with {self.memory / 2**30:.1f} GiB to use" if self.memory else name


def current() -> Device:
    """The first of this process's devices."""
    platform = cluster.current().platform
    if platform not in ("gpu", "tpu", "mps"):
        return Device(platform)
    ask = {"jax": _on_jax, "torch": _on_torch, "tensorflow": _on_tensorflow}[keras.backend.backend()]
    return ask(platform)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on the host or on a device, under any backend."""
    # These two kinds hold file names, which may say anything.
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, ValueError):
        return str(error).startswith("RESOURCE_EXHAUSTED")
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(f"{type(error).__name__} {error}"))


def compute_capability(jax_device: Any) -> int | None:
    """An NVIDIA GPU's major version. AMD's GPUs give a name instead, such as gfx90a."""
    major = str(getattr(jax_device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def _on_jax(platform: str) -> Device:
    import jax

    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return Device(platform, device.device_kind, memory, compute_capability(device))


def _on_torch(platform: str) -> Device:
    import torch

    if platform == "mps":
        return Device(platform, "Apple GPU", torch.mps.recommended_max_memory())
    # Other programs may hold a part of the GPU.
    memory = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    capability = None if torch.version.hip else torch.cuda.get_device_capability()[0]
    return Device(platform, torch.cuda.get_device_name(), memory, capability)


def _on_tensorflow(platform: str) -> Device:
    import tensorflow as tf

    if platform == "tpu":
        return Device(platform)
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    # Only a session tells the limit.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        limits = [each.memory_limit_bytes for each in session.list_devices() if each.device_type == "GPU"]
    capability = details.get("compute_capability", (None,))[0]
    return Device(platform, details.get("device_name"), min(limits, default=None), capability)
