"""The graph, shapes and cost of an EfficientNet."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import EfficientNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.efficientnet import block_shapes, conv_shapes
from keras_vit.layers.shapes import Part, Parts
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
    lora = {"lora_rank": options.lora_rank, "lora_scale": options.lora_scale}
    for index, (name, *sizes, _, _) in enumerate(blocks_in(config)):
        x = make(
            layers.MBConv, name, *sizes, drop_path_rate=config.drop_path_rate_at(index), **lora, **shared
        )(x)
    if options.feature_blocks:
        return [make.outputs[name] for name in options.feature_blocks]
    return heads.pool_map(make(layers.ConvNorm, "top", config.width, **shared)(x), config, metadata, make)


def parts(config: EfficientNetConfig) -> Parts:
    blocks = list(blocks_in(config))
    found = {"stem": Part.applied(conv_shapes(3, config.channels, config.stem_width), blocks[0].pixels_in)}
    for name, given, width, size, _, expansion, pixels_in, pixels_out in blocks:
        expanding = pixels_in * given * (expansion > 1)
        macs = given * expansion * (expanding + pixels_out * (size**2 + width) + 2 * (given // 4))
        found[name] = Part(block_shapes(given, width, size, expansion), macs, width)
    found["top"] = Part.applied(conv_shapes(1, width, config.width), pixels_out)
    return found | heads.parts(config.width, config)
