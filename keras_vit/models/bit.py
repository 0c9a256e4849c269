"""The graph, shapes and cost of a BiT ResNet, whose trunk is also the stem of a hybrid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import Config, ResNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers import resnet
from keras_vit.layers.shapes import Part, Parts, norm_part, norm_shapes
from keras_vit.models import heads
from keras_vit.models.maker import Maker


def _units(config: ResNetConfig) -> Iterator[tuple[str, int, int, bool]]:
    """Each unit's name, width and stride, and whether it projects its shortcut, as a stage's first does."""
    for stage, count in enumerate(config.units):
        for index in range(count):
            stride = 2 if stage and not index else 1
            yield f"stage_{stage}_unit_{index}", config.inner_width(stage), stride, not index


def trunk(x: Any, config: ResNetConfig, make: Maker, **unit_options: Any) -> Any:
    """The root and every unit."""
    names = "preactivation", "groups", "norm_epsilon", "kernel_epsilon", "kernel_epsilon_on_variance"
    shared = {name: vars(config)[name] for name in names}
    zeros = config.pool_pads_with_zeros
    x = make(layers.ResNetRoot, "root", config.root_channels, pool_pads_with_zeros=zeros, **shared)(x)
    for index, (name, width, stride, project) in enumerate(_units(config)):
        own = dict(stride=stride, project=project, drop_path_rate=config.drop_path_rate_at(index))
        x = make(layers.ResNetUnit, name, width, **own, **shared, **unit_options)(x)
    return x


def graph(x: Any, config: ResNetConfig, metadata: Metadata, make: Maker) -> Any:
    """From rescaled images to what `metadata.options` asks for."""
    options = metadata.options
    x = trunk(x, config, make, lora_rank=options.lora_rank, lora_scale=options.lora_scale)
    if options.feature_blocks:
        return [make.outputs[name] for name in options.feature_blocks]
    if config.preactivation:
        x = make(keras.layers.GroupNormalization, "final_norm", config.groups, epsilon=config.norm_epsilon)(x)
        x = make(keras.layers.ReLU, "final_relu")(x)
    return heads.pool_map(x, config, metadata, make)


def trunk_parts(config: ResNetConfig, owner: Config) -> Parts:
    def pixels(stride: int) -> int:
        return math.prod(math.ceil(side / stride) for side in owner.image_size)

    given, stride = config.root_channels, 4
    norm = {} if config.preactivation else norm_shapes("norm", given)
    found = {"root": Part.applied({"conv/kernel": (7, 7, owner.channels, given), **norm}, pixels(2))}
    for name, width, step, project in _units(config):
        shapes = resnet.unit_shapes(given, width, project, config.preactivation)
        before_stride = given * width * (pixels(stride) - pixels(stride * step))
        given, stride = 4 * width, stride * step
        found[name] = Part.applied(shapes, pixels(stride), before_stride, given)
    return found


def parts(config: ResNetConfig) -> Parts:
    norm = {"final_norm": norm_part(config.width)} if config.preactivation else {}
    return trunk_parts(config, config) | norm | heads.parts(config.width, config)
