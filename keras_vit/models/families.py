"""From a config to its family, which is a module with a `graph` and its `parts`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config
from keras_vit.config.metadata import Metadata
from keras_vit.layers.shapes import Parts
from keras_vit.models import bit, efficientnet, taps, vit
from keras_vit.models.maker import Maker, Plan

_FAMILIES: dict[str, ModuleType] = {"vit": vit, "resnet": bit, "efficientnet": efficientnet}


def family_name(config: Config) -> str:
    return _FAMILIES[config.family].__name__.rpartition(".")[2]


def parts_of(config: Config) -> Parts:
    """The weights and the work of each layer that has any, without building it."""
    parts = _FAMILIES[config.family].parts
    return taps.parts(parts, config) if config.taps else parts(config)


def graph(images: Tensor, metadata: Metadata, make: Maker, stem: keras.layers.Layer | None) -> Any:
    """From 0..255 images to the outputs of the model that `metadata` describes."""
    config, body = metadata.config, _FAMILIES[metadata.config.family].graph
    x = make(layers.Preprocessor, "preprocessor", metadata, dtype="float32")(images)
    x = x if stem is None else make.use(stem)(x)
    return taps.graph(body, x, config, metadata, make) if config.taps else body(x, config, metadata, make)


def plan_of(metadata: Metadata, with_predictions: bool = False) -> Plan:
    """That graph without weights. `with_predictions` is the equal form whose activation is a layer."""
    name = metadata.options.stem_name
    plan = Plan(lambda make: graph("", metadata, make, keras.layers.Identity(name=name) if name else None))
    if with_predictions and "head" in plan.layers:
        (last,) = plan.ends
        activation, plan.layers[last].activation = plan.layers[last].activation, None
        if last != "head":
            plan.inputs[last].remove("head")
            last = plan(keras.layers.Average, "logits")("head", last)
        plan.ends = [plan(layers.Predictions, "predictions", activation)(last)]
    return plan
