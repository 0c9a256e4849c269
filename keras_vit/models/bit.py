"""The graph, shapes and cost of a BiT ResNet, whose trunk is also the stem of a hybrid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_vit import layers
from keras_vit.config import Config, ResNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers import resnet
from keras_vit.layers.base import Shapes, dense_shapes, nested, norm_shapes
from keras_vit.models import heads
from keras_vit.models.maker import Maker


class Unit(NamedTuple):
    name: str
    channels_in: int
    width: int
    stride: int
    project: bool


def units_of(config: ResNetConfig) -> Iterator[Unit]:
    """A ResNet's bottlenecks in order. A stage's first projects its shortcut and, after stage 0, strides."""
    channels = config.root_channels
    for stage, count in enumerate(config.units):
        width = config.inner_width(stage)
        for index in range(count):
            yield Unit(
                f"stage_{stage}_unit_{index}", channels, width, 2 if stage and not index else 1, not index
            )
            channels = 4 * width


def trunk(x: Any, config: ResNetConfig, make: Maker, **unit_options: Any) -> Any:
    """The root and every unit."""
    shared: dict[str, Any] = {
        "preactivation": config.preactivation,
        "groups": config.groups,
        "norm_epsilon": config.norm_epsilon,
        "kernel_epsilon": config.kernel_epsilon,
        "kernel_epsilon_on_variance": config.kernel_epsilon_on_variance,
    }
    zeros = config.pool_pads_with_zeros
    x = make(layers.ResNetRoot, "root", config.root_channels, pool_pads_with_zeros=zeros, **shared)(x)
    for index, unit in enumerate(units_of(config)):
        x = make(
            layers.ResNetUnit,
            unit.name,
            unit.width,
            stride=unit.stride,
            project=unit.project,
            drop_path_rate=config.drop_path_rate * index / max(config.depth - 1, 1),
            **shared,
            **unit_options,
        )(x)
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


def trunk_shapes(config: ResNetConfig, channels: int) -> Shapes:
    found = nested("root", resnet.root_shapes(channels, config.root_channels, config.preactivation))
    for name, given, width, _, project in units_of(config):
        found |= nested(name, resnet.unit_shapes(given, width, project, config.preactivation))
    return found


def trunk_macs(config: ResNetConfig, owner: Config) -> int:
    def pixels(stride: int) -> int:
        return math.prod(math.ceil(side / stride) for side in owner.image_size)

    total, stride = pixels(2) * 49 * owner.channels * config.root_channels, 4
    for _, given, width, step, project in units_of(config):
        total += resnet.unit_macs(given, width, project, pixels(stride), pixels(stride * step))
        stride *= step
    return total


def shapes(config: ResNetConfig) -> Shapes:
    found = trunk_shapes(config, config.channels)
    found |= norm_shapes("final_norm", config.width) if config.preactivation else {}
    return found | (dense_shapes("head/dense", config.width, config.classes) if config.classes else {})


def macs(config: ResNetConfig) -> int:
    return trunk_macs(config, config) + config.width * config.classes
