"""What differs by backend in a measurement: the device, its peak memory and its matrix product."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def device_and_peak(backend: str) -> tuple[str, int]:
    """The device's name, and the most bytes in use so far: on a CPU, by the whole process."""
    if backend == "jax":
        import jax

        if (device := jax.devices()[0]).platform != "cpu":
            return device.device_kind, device.memory_stats()["peak_bytes_in_use"]
    elif backend == "tensorflow":
        import tensorflow as tf

        if tf.config.list_physical_devices("GPU"):
            return "GPU", tf.config.experimental.get_memory_info("GPU:0")["peak"]
    elif backend == "torch":
        import torch

        if torch.cuda.is_available():
            return torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        import psutil

        return "CPU", psutil.Process().memory_info().peak_wset
    import resource

    return "CPU", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def matrix_product(backend: str, device: str, precision: str) -> tuple[Callable[[], Any], int]:
    """A product of the shape of B/16's MLP that waits for its result, and its FLOPs."""
    from keras import ops

    # An accelerator needs far more work than that to hide the cost of the call.
    rows, inner, columns = (1576, 3072, 768) if device == "CPU" else (65536, 3072, 3072)
    rng = np.random.default_rng(0)
    a, b = (
        ops.cast(rng.random(shape, np.float32), precision.removeprefix("mixed_"))
        for shape in ((rows, inner), (inner, columns))
    )
    return lambda: float(ops.matmul(a, b)[0, 0]), 2 * rows * inner * columns
