"""A head that reads pooled outputs of several blocks, in a model of any family. See `taps` in the config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config, EfficientNetConfig, ResNetConfig, ViTConfig
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import Shapes, dense_shapes, nested
from keras_vit.layers.efficientnet import block_macs
from keras_vit.models import bit, efficientnet, heads


def joined(taps: Sequence[str], steps: Sequence[Any], own: Tensor, config: Config) -> Tensor:
    """The taps side by side, float32 `(batch, width)`, given a graph's steps and its usual features."""
    outputs, pooled = {step.name: step.output for step in steps}, []
    for tap in taps:
        block, _, mode = tap.partition("/")
        named: dict[str, Any] = {"dtype": "float32", "name": f"tap_{block}_{mode}"}
        if tap == OWN_FEATURES:
            pooled.append(own)
            continue
        z, *sizes = keras.tree.flatten(outputs[block])  # A merging block gives sizes too.
        if isinstance(config, ViTConfig):
            start = 0 if mode == "token" else config.tokens.prefix
            pooled.append(layers.TokenPooling(mode, start, **named)(z, *sizes))
        else:
            pool = keras.layers.GlobalMaxPooling2D if mode == "max" else keras.layers.GlobalAveragePooling2D
            pooled.append(pool(data_format="channels_last", **named)(z))
    return keras.layers.Concatenate(dtype="float32", name="taps")(pooled) if len(pooled) > 1 else pooled[0]


def tapped_config(config: Config, taps: Sequence[str]) -> Config:
    """`config` with these taps, which are in the blocks' order, and without the blocks behind the last."""
    config, last = dataclasses.replace(config, taps=tuple(taps)), taps[-1].partition("/")[0]
    if last == OWN_FEATURES:
        return config
    if isinstance(config, ViTConfig):
        return dataclasses.replace(
            config,
            depth=int(last.rpartition("_")[2]) + 1,
            final_norm=False,
            projection_width=None,
            pooling="token" if config.distillation_token else "avg",
            class_token=config.has_class_token,
        )
    stage, unit = map(int, last.split("_")[1::2])
    if isinstance(config, ResNetConfig):
        return dataclasses.replace(config, units=(*config.units[:stage], unit + 1))
    return dataclasses.replace(config, stages=stage + 1)


def graph(family_graph: Callable[..., Any], x: Tensor, config: Config, metadata: Metadata, dtype: Any) -> Any:
    """The family's graph without a head, its taps, and the head on those."""
    body, options = _body(config), metadata.options
    if OWN_FEATURES not in config.taps:  # Or the last block would compute its class token alone.
        options = dataclasses.replace(options, include_top=False, pooling="avg")
    own = family_graph(x, body, Metadata(body, metadata.preprocessing, options=options), dtype)
    steps = keras.Function(keras.utils.get_source_inputs(x), own).operations
    if OWN_FEATURES in config.taps and getattr(config, "distillation_token", False):
        # DeiT's usual features are the mean of its two tokens, which only its classifier reads.
        tokens = next(step.output for step in steps if step.name == "encoder_norm")
        second = layers.TokenPooling("token", 1, dtype=dtype, name="distillation_pooling")(tokens)
        own = keras.layers.Average(dtype=dtype, name="both_tokens")([own, second])
    features = joined(config.taps, [s for s in steps if isinstance(s, keras.layers.Layer)], own, config)
    return heads.classify(layers.Standardization(dtype="float32", name="standardization")(features), metadata)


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
