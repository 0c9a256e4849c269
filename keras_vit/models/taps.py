"""A head that reads pooled outputs of several blocks, in a model of any family. See `taps` in the config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config
from keras_vit.config.classifier import JOINED, OWN_FEATURES
from keras_vit.config.metadata import Metadata, Options
from keras_vit.layers.shapes import Part, Parts
from keras_vit.models import heads
from keras_vit.models.maker import Joined, Maker


def side_by_side(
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
    """The family's graph without a head, its taps, those of a joined backbone, and the head on them."""
    features = _tapped(family_graph, x, config, metadata.options, make)
    if config.joined:
        second, options = Joined(make), dataclasses.replace(metadata.options, token_merging=())
        # From the first backbone's mean and deviation to its own.
        x = second(layers.Standardization, "pixels", dtype="float32")(x)
        both = [_tapped(family_graph, x, config.joined, options, second), features]
        features = make(keras.layers.Concatenate, "both_taps", dtype="float32")(both)
    features = make(layers.Standardization, "standardization", dtype="float32")(features)
    return heads.classify(features, metadata, make)


def _tapped(
    family_graph: Callable[..., Any], x: Tensor, config: Config, options: Options, make: Maker
) -> Any:
    body = _body(config)
    if OWN_FEATURES not in config.taps:  # Or the last block would compute its class token alone.
        options = dataclasses.replace(options, include_top=False, pooling="avg")
    own = family_graph(x, body, Metadata(body, options=options), make)
    if OWN_FEATURES in config.taps and config.is_distilled:
        # DeiT's usual features are the mean of its two tokens, which only its classifier reads.
        second = make(layers.TokenPooling, "distillation_pooling", "token", 1)(make.outputs["encoder_norm"])
        own = make(keras.layers.Average, "both_tokens")([own, second])
    return side_by_side(config.taps, make.outputs, own, config, make)


def parts(family_parts: Callable[[Any], Parts], config: Config) -> Parts:
    """The family's, up to the last that is tapped, those of a joined backbone, and the head on the taps."""
    found, width = _tapped_parts(family_parts, config)
    if config.joined:
        more, more_width = _tapped_parts(family_parts, config.joined)
        found |= {JOINED + name: x for name, x in ({"pixels": _scaling(config.channels)} | more).items()}
        width += more_width
    return found | {"standardization": _scaling(width)} | heads.parts(width, config)


def _tapped_parts(family_parts: Callable[[Any], Parts], config: Config) -> tuple[Parts, int]:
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
    return found, width


def _scaling(width: int) -> Part:
    return Part({"mean": (width,), "scale": (width,)})


def _body(config: Config) -> Config:
    return config.changed(taps=(), joined=None, classes=0)
