"""Hashes of a model that are the same in every process: of its weights, its layers and a user's own code."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_vit._utils.own_code import code_of, is_own
from keras_vit._utils.tensors import to_numpy
from keras_vit.models.graph.calls import steps_of

# These differ between two builds of one model, and do not change its predictions.
_INCIDENTAL = ("name", "seed", "trainable", "shared_object_id", "source", "keras_history")


def fingerprint(model: keras.Model) -> str:
    """A hash of all that decides the model's outputs. Its class names and provenance do not."""
    return _hash([layers_hash(model), code_hash(model, state=True), weights_hash(model.weights)])


def weights_hash(variables: Iterable[keras.Variable]) -> str:
    """With weights that are sharded across hosts, every process must call this."""
    digest = hashlib.sha256()
    for variable in variables:
        digest.update(hashlib.sha256(to_numpy(variable).tobytes()).digest())
    return digest.hexdigest()


def layers_hash(model: keras.Model) -> str:
    """A hash of the kinds, settings and precision of the layers."""
    settings = list(settings_of(model))
    for each in (each for each in settings if isinstance(each, dict)):
        each.pop("class_names", None)
        each.pop("familiar", None)
        if "HeadNotes" in str(named := each.get("kernel_initializer", {})):
            each["kernel_initializer"] = named["config"]["initializer"]
        if "format_version" in (metadata := each.get("metadata", {})):
            each["metadata"] = metadata["preprocessing"], metadata["options"]["include_preprocessing"]
    return _hash(settings)


def own_classes(model: keras.Model) -> list[str]:
    """The names of the classes in `model` that are a user's own."""
    return sorted({type(layer).__name__ for layer in _every_layer(model) if is_own(type(layer))})


def code_hash(model: keras.Model, state: bool = False) -> str | None:
    """A hash of the user's own layers and functions in `model`, or `None` if it has none.

    With `state`, it also covers the attributes, lists and dicts that they read, which running may change.
    """
    found: list[Any] = []
    for layer in _every_layer(model):
        values = [value for name, value in vars(layer).items() if name[0] != "_" and name not in _INCIDENTAL]
        values = [value for value in values if not isinstance(value, keras.layers.Layer)]
        if is_own(type(layer)):
            found += [type(layer), *(values if state else ())]
        found += filter(is_own, values)  # Such as a Lambda's function, or an activation.
    return _hash(code_of(found, state)) if found else None


def settings_of(model: keras.Model) -> Iterator[Any]:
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
            yield from settings_of(step)
            continue
        try:
            yield _essential(step.get_config())
        except NotImplementedError:  # A user's layer need not be serialisable.
            continue


def _every_layer(layer: keras.layers.Layer, seen: set[int] | None = None) -> Iterator[keras.layers.Layer]:
    seen = set() if seen is None else seen
    seen.add(id(layer))
    yield layer
    # torch keeps sublayers in a dict of its own, and Keras lists only a model's.
    values = [*getattr(layer, "layers", ()), *vars(layer).values()]
    while values:
        if isinstance(value := values.pop(0), list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, keras.layers.Layer) and id(value) not in seen:
            yield from _every_layer(value, seen)


def _essential(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _essential(item) for key, item in value.items() if key not in _INCIDENTAL}
    return [_essential(item) for item in value] if isinstance(value, list | tuple) else value


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=lambda x: type(x).__name__).encode()).hexdigest()
