"""What differs between the families of models: one record for each config class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config, EfficientNetConfig, ResNetConfig, ViTConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Shapes
from keras_vit.models import bit, efficientnet, taps, vit


@dataclass(frozen=True)
class Family:
    """How to build and count one family.

    Attributes:
        name: Of a model that is no named variant.
        graph: From rescaled images, the config, the metadata and a dtype policy to the model's outputs.
        shapes, macs: A config's weights, and its multiply-adds on one image.
    """

    name: str
    graph: Callable[[Tensor, Any, Metadata, Any], Any]
    shapes: Callable[[Any], Shapes]
    macs: Callable[[Any], int]


_FAMILIES = {
    ViTConfig.family: Family("vit", vit.graph, vit.shapes, vit.macs),
    ResNetConfig.family: Family("bit", bit.graph, bit.shapes, bit.macs),
    EfficientNetConfig.family: Family(
        "efficientnet", efficientnet.graph, efficientnet.shapes, efficientnet.macs
    ),
}


def family_of(config: Config) -> Family:
    family = _FAMILIES[config.family]
    if not config.taps:
        return family
    return Family(
        family.name,
        partial(taps.graph, family.graph),
        partial(taps.shapes, family.shapes),
        partial(taps.macs, family.shapes, family.macs),
    )
