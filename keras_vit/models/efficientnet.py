"""The graph, shapes and cost of an EfficientNet."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import EfficientNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Shapes, dense_shapes, nested
from keras_vit.layers.efficientnet import block_macs, block_shapes, conv_shapes
from keras_vit.models import heads
from keras_vit.models.maker import Maker


class Block(NamedTuple):
    name: str
    given: int
    width: int
    kernel_size: int
    stride: int
    expansion: int
    pixels_in: int
    pixels_out: int


def blocks_in(config: EfficientNetConfig) -> Iterator[Block]:
    """The blocks in order. A stage's first changes the width and takes its stride."""
    given, size = config.stem_width, [math.ceil(side / 2) for side in config.image_size]
    for stage, (count, width, kernel_size, first_stride, expansion) in enumerate(config.layout):
        for index in range(count):
            stride, before = 1 if index else first_stride, math.prod(size)
            size = [math.ceil(side / stride) for side in size]
            name = f"stage_{stage}_unit_{index}"
            yield Block(name, given, width, kernel_size, stride, expansion, before, math.prod(size))
            given = width


def graph(x: Tensor, config: EfficientNetConfig, metadata: Metadata, make: Maker) -> Any:
    """From rescaled images to what `metadata.options` asks for."""
    options, names = metadata.options, ("even_padding", "norm_epsilon", "norm_momentum", "frozen_statistics")
    shared = {name: vars(config)[name] for name in names}
    x = make(layers.ConvNorm, "stem", config.stem_width, 3, 2, **shared)(x)
    for index, block in enumerate(blocks_in(config)):
        x = make(
            layers.MBConv,
            block.name,
            block.given,
            block.width,
            block.kernel_size,
            block.stride,
            block.expansion,
            drop_path_rate=config.drop_path_rate * index / max(config.depth - 1, 1),
            lora_rank=options.lora_rank,
            lora_scale=options.lora_scale,
            **shared,
        )(x)
    if options.feature_blocks:
        return [make.outputs[name] for name in options.feature_blocks]
    return heads.pool_map(make(layers.ConvNorm, "top", config.width, **shared)(x), config, metadata, make)


def shapes(config: EfficientNetConfig) -> Shapes:
    found = nested("stem", conv_shapes(3, config.channels, config.stem_width))
    for name, given, width, kernel_size, _, expansion, *_ in blocks_in(config):
        found |= nested(name, block_shapes(given, width, kernel_size, expansion))
    found |= nested("top", conv_shapes(1, width, config.width))
    return found | (dense_shapes("head/dense", config.width, config.classes) if config.classes else {})


def macs(config: EfficientNetConfig) -> int:
    blocks = list(blocks_in(config))
    stem = blocks[0].pixels_in * 9 * config.channels * config.stem_width
    body = sum(
        block_macs(b.given, b.width, b.kernel_size, b.expansion, b.pixels_in, b.pixels_out) for b in blocks
    )
    return stem + body + (blocks[-1].pixels_out * blocks[-1].width + config.classes) * config.width
