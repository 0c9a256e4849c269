"""A head that reads pooled outputs of several blocks, in a model of any family. See `taps` in the config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Part, Parts
from keras_vit.models import heads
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
        if block.startswith("block_"):  # The others give maps.
            start = 0 if mode == "token" else config.tokens.prefix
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


def parts(family_parts: Callable[[Any], Parts], config: Config) -> Parts:
    """The family's, up to the last that is tapped, and the head on the taps."""
    found, width = family_parts(_body(config)), 0
    for block in (tap.partition("/")[0] for tap in config.taps):
        if block != OWN_FEATURES and not (block in found and found[block].width):
            raise ValueError(
                f"taps names the block {block!r}, and the model has none of that name; "
                "keras_vit.models.blocks_of lists its blocks."
            )
        width += config.feature_width if block == OWN_FEATURES else found[block].width
    if block != OWN_FEATURES:
        found = dict(list(found.items())[: list(found).index(block) + 1])
    return (
        found | {"standardization": Part({"mean": (width,), "scale": (width,)})} | heads.parts(width, config)
    )


def _body(config: Config) -> Config:
    return dataclasses.replace(config, taps=(), classes=0)
