"""A hash of a model that is the same in every process."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.models.graph.lookup import steps_of

# These differ between two builds of one model, and do not change its predictions.
_INCIDENTAL = ("name", "seed", "trainable", "shared_object_id", "source", "keras_history")


def fingerprint(model: keras.Model, ignoring: tuple[str, ...] = ()) -> str:
    """A hash of every weight, and of the kinds, settings and precision of the layers but `ignoring`."""
    settings = _essential(list(_settings(model)), ignoring)
    digest = hashlib.sha256(json.dumps(settings, default=lambda x: type(x).__name__).encode())
    for variable in model.weights:
        digest.update(np.ascontiguousarray(to_numpy(variable)).tobytes())
    return digest.hexdigest()


def _settings(model: keras.Model) -> Iterator[Any]:
    steps = steps_of(model) or model.layers
    if not all(isinstance(step, keras.layers.Layer) for step in steps):
        # The 255 of `x / 255` is an argument in the graph, and in no step's config.
        with contextlib.suppress(NotImplementedError, TypeError):
            yield _essential([step["inbound_nodes"] for step in model.get_config()["layers"]])
    for step in steps:
        yield type(step).__name__
        # A config holds the policy under "name".
        if isinstance(step, keras.layers.Layer) and step.dtype_policy.name != "float32":
            yield step.dtype_policy.name
        if isinstance(step, keras.Model):
            yield from _settings(step)
            continue
        try:
            yield _essential(step.get_config())
        except NotImplementedError:  # A user's layer need not be serialisable.
            continue


def _essential(value: Any, ignoring: tuple[str, ...] = _INCIDENTAL) -> Any:
    if isinstance(value, dict):
        return {str(key): _essential(item, ignoring) for key, item in value.items() if key not in ignoring}
    return [_essential(item, ignoring) for item in value] if isinstance(value, list | tuple) else value
