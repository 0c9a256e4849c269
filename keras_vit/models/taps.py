"""A head that reads pooled outputs of several blocks, in a model of any family. See `taps` in the config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config, EfficientNetConfig, ResNetConfig, as_vit
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Shapes, dense_shapes, nested
from keras_vit.layers.efficientnet import block_macs
from keras_vit.models import bit, efficientnet, heads
from keras_vit.models.maker import Maker


def joined(
    taps: Sequence[str], outputs: Mapping[str, Any], own: Tensor, config: Config, make: Maker
) -> Tensor:
    """The taps side by side, float32 `(batch, width)`, given the blocks' outputs and the usual features."""
    pooled = []
    for tap in taps:
        block, _, mode = tap.partition("/")
        if tap == OWN_FEATURES:
            pooled.append(own)
            continue
        name, (z, *sizes) = f"tap_{block}_{mode}", keras.tree.flatten(outputs[block])  # Merging gives sizes.
        if config.has_tokens:
            start = 0 if mode == "token" else as_vit(config).tokens.prefix
            pooled.append(make(layers.TokenPooling, name, mode, start, dtype="float32")(z, *sizes))
        else:
            pool = heads.MAP_POOLINGS["max" if mode == "max" else "avg"]
            pooled.append(make(pool, name, data_format="channels_last", dtype="float32")(z))
    return make(keras.layers.Concatenate, "taps", dtype="float32")(pooled) if len(pooled) > 1 else pooled[0]


def graph(
    family_graph: Callable[..., Any], x: Tensor, config: Config, metadata: Metadata, make: Maker
) -> Any:
    """The family's graph without a head, its taps, and the head on those."""
    body, options = _body(config), metadata.options
    if OWN_FEATURES not in config.taps:  # Or the last block would compute its class token alone.
        options = dataclasses.replace(options, include_top=False, pooling="avg")
    own = family_graph(x, body, Metadata(body, metadata.preprocessing, options=options), make)
    if OWN_FEATURES in config.taps and config.is_distilled:
        # DeiT's usual features are the mean of its two tokens, which only its classifier reads.
        second = make(layers.TokenPooling, "distillation_pooling", "token", 1)(make.outputs["encoder_norm"])
        own = make(keras.layers.Average, "both_tokens")([own, second])
    features = joined(config.taps, make.outputs, own, config, make)
    features = make(layers.Standardization, "standardization", dtype="float32")(features)
    return heads.classify(features, metadata, make)


def shapes(family_shapes: Callable[[Any], Shapes], config: Config) -> Shapes:
    found, width = family_shapes(_body(config)), 0
    # Each block's last weight, whose last axis is the block's output.
    last = {name.partition("/")[0]: name for name in found}
    for block in (tap.partition("/")[0] for tap in config.taps):
        if block != OWN_FEATURES and block not in last:
            raise ValueError(
                f"taps names the block {block!r}, and the model has none of that name; "
                "keras_vit.models.blocks_of lists its blocks."
            )
        width += config.feature_width if block == OWN_FEATURES else _width(config, block, found[last[block]])
    if block != OWN_FEATURES:
        found = dict(list(found.items())[: list(found).index(last[block]) + 1])
    found |= nested("standardization", {"mean": (width,), "scale": (width,)})
    return found | (dense_shapes("head/dense", width, config.classes) if config.classes else {})


def macs(family_shapes: Callable[[Any], Shapes], family_macs: Callable[[Any], int], config: Config) -> int:
    total = (
        family_macs(_body(config)) + shapes(family_shapes, config)["standardization/mean"][0] * config.classes
    )
    if isinstance(config, EfficientNetConfig) and OWN_FEATURES not in config.taps:
        # Its config cannot end inside a stage, or without the last convolution.
        blocks = list(efficientnet.blocks_in(config))
        dropped = blocks[[each.name for each in blocks].index(config.taps[-1].partition("/")[0]) + 1 :]
        total -= blocks[-1].pixels_out * blocks[-1].width * config.width
        total -= sum(block_macs(b.given, b.width, b.kernel_size, b.expansion, *b[-2:]) for b in dropped)
    return total


def _width(config: Config, block: str, last_weight: tuple[int, ...]) -> int:
    if isinstance(config, ResNetConfig):
        return next(4 * unit.width for unit in bit.units_of(config) if unit.name == block)
    return last_weight[-1]


def _body(config: Config) -> Config:
    return dataclasses.replace(config, taps=(), classes=0)
