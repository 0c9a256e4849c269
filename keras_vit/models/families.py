"""What differs between the families of models: one record for each config class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config, EfficientNetConfig, ResNetConfig, ViTConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Shapes
from keras_vit.models import bit, efficientnet, taps, vit
from keras_vit.models.maker import Maker, Plan


@dataclass(frozen=True)
class Family:
    """How to build and count one family.

    Attributes:
        name: Of a model that is no named variant.
        graph: From rescaled images, the config, the metadata and a `Maker` to the model's outputs.
        shapes, macs: A config's weights, and its multiply-adds on one image.
    """

    name: str
    graph: Callable[[Tensor, Any, Metadata, Maker], Any]
    shapes: Callable[[Any], Shapes]
    macs: Callable[[Any], int]


_FAMILIES: dict[type, Family] = {
    ViTConfig: Family("vit", vit.graph, vit.shapes, vit.macs),
    ResNetConfig: Family("bit", bit.graph, bit.shapes, bit.macs),
    EfficientNetConfig: Family("efficientnet", efficientnet.graph, efficientnet.shapes, efficientnet.macs),
}


def family_of(config: Config) -> Family:
    family = _FAMILIES[type(config)]
    if not config.taps:
        return family
    return Family(
        family.name,
        partial(taps.graph, family.graph),
        partial(taps.shapes, family.shapes),
        partial(taps.macs, family.shapes, family.macs),
    )


def graph(images: Tensor, metadata: Metadata, make: Maker, stem: keras.layers.Layer | None) -> Any:
    """From 0..255 images to the outputs of the model that `metadata` describes."""
    x = make(layers.Preprocessor, "preprocessor", metadata, dtype="float32")(images)
    x = x if stem is None else make.use(stem)(x)
    return family_of(metadata.config).graph(x, metadata.config, metadata, make)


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
