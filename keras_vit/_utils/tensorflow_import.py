"""Importing TensorFlow beside another backend, without letting it take the GPUs."""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from keras_vit._utils.extras import require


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
