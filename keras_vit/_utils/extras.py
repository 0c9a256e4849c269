"""Optional packages, and the one message that says how to install them."""

from __future__ import annotations

import contextlib
import importlib
from types import ModuleType
from typing import Any

import keras


def how_to_install(extra: str) -> str:
    return f'run pip install ".[{extra}]" in the clone of keras_vit'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it. `purpose` starts the message: "Drawing figures"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"{how_to_install(extra)}."
        ) from error


def import_tensorflow(purpose: str, extra: str = "tensorflow") -> Any:
    """TensorFlow, kept to the CPU unless it is Keras's backend. The arguments are those of `require`.

    With its first operation, TensorFlow would reserve nearly all free memory of every GPU.
    """
    tf = require("tensorflow", extra, purpose)
    if keras.backend.backend() != "tensorflow":
        # Unlike CUDA_VISIBLE_DEVICES, this hides nothing from JAX or torch. It is refused once the
        # program has started TensorFlow itself, which was then the program's choice.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    return tf
