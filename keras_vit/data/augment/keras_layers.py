"""Running Keras and keras-cv augmentation layers inside the input pipeline."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from random import Random
from typing import Any

import keras
import numpy as np

from keras_vit._utils.extras import import_tensorflow
from keras_vit._utils.tensors import to_numpy
from keras_vit.devices.cluster import own_gpu

# Layers keep their random state in variables, which workers would race for.
_LOCK = threading.RLock()


def apply_layers(
    layers: Sequence[Any], images: np.ndarray, targets: np.ndarray, rng: Random
) -> tuple[np.ndarray, np.ndarray]:
    """Pass a batch through `layers`, seeded from `rng` so that a resumed run draws the same."""
    shape = images.shape
    with _LOCK, own_gpu():
        for layer in layers:
            if isinstance(layer, keras.layers.Pipeline | keras.Sequential):
                images, targets = apply_layers(layer.layers, images, targets, rng)
            else:
                changed = _apply(layer, images, targets, rng)
                images, targets = (np.array(to_numpy(x), np.float32) for x in changed)
    if images.shape != shape:
        raise ValueError(
            f"The augmentation layers turned images of shape {shape[1:]} into {images.shape[1:]}; "
            "they get the model's input size and must keep it."
        )
    return images, targets


def _apply(layer: Any, images: np.ndarray, targets: np.ndarray, rng: Random) -> tuple[Any, Any]:
    if not isinstance(layer, keras.layers.Layer):
        return layer(images), targets
    for variable in layer.variables:
        if variable.name == "seed_generator_state":
            variable.assign(np.array([rng.getrandbits(31), 0], variable.dtype))
    # These layers get the targets too, since some of them mix images.
    if any(kind.__module__.startswith("keras_cv.") for kind in type(layer).__mro__):
        _seed_keras_cv(layer, rng)
        batch = layer({"images": images, "labels": targets})
    elif hasattr(layer, "transform_labels"):
        batch = layer({"images": images, "labels": targets}, training=True)
    else:
        return layer(images, training=True), targets
    return batch["images"], batch["labels"]


def _seed_keras_cv(layer: keras.layers.Layer, rng: Random) -> None:
    """keras-cv draws from TensorFlow on every backend, through generators and through the global seed."""
    tf = import_tensorflow("keras-cv", "keras-cv")
    # Setting the global seed empties TensorFlow's kernel cache, which must not happen to its own training.
    if keras.backend.backend() != "tensorflow":
        tf.random.set_seed(rng.getrandbits(31))
    pending: list[Any] = [layer]
    seen = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, tf.random.Generator):
            value.reset_from_seed(rng.getrandbits(31))
        elif isinstance(value, keras.layers.Layer):
            pending += vars(value).values()
        elif isinstance(value, list | tuple):
            pending += value
