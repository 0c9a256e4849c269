"""The Vision Transformer's graph: equations 1 to 4 of the paper."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import ViTConfig
from keras_vit.layers.residual import seeded_dropout
from keras_vit.metadata import Metadata, Options
from keras_vit.models import bit, heads


def graph(x: Any, config: ViTConfig, metadata: Metadata, dtype: Any) -> Any:
    """From rescaled images, or a user's stem's output, to what `metadata.options` asks for."""
    options = metadata.options
    maps = bit.feature_maps(x, config.stem, dtype) if config.stem else {}
    image = [x, *maps.values()][-1]

    def as_grid(z: Any, name: str) -> Any:
        return layers.PatchGrid(config.patch_size, config.prefix_tokens, dtype=dtype, name=name)(z, image)

    # Equation 1: z = [class token; patches E] + positions
    z = _embed(image, config, options, dtype)

    # Equations 2 and 3, in each block: z += MSA(LN(z)), then z += MLP(LN(z))
    merged: dict[str, Any] = {}
    for index in range(config.depth):
        block = _block(index, config, options, dtype)
        z = block(z, **merged)
        if options.token_merging:
            z, merged["sizes"] = z
        if block.name in options.feature_blocks:
            maps[block.name] = as_grid(z, f"{block.name}_grid")
    if options.feature_blocks:
        return [maps[name] for name in options.feature_blocks]

    # Equation 4: y = LN(z)[0], or another pooling
    norm = keras.layers.LayerNormalization(epsilon=config.norm_epsilon, dtype=dtype, name="encoder_norm")
    pooling = config.pooling if options.include_top else options.pooling
    if pooling is None:
        return as_grid(norm(z), "patch_grid")
    if pooling == "tokens":
        return norm(z)
    pool = _pooling_layer(pooling, config, dtype)
    y = norm(pool(z, **merged)) if config.norm_after_pooling else pool(z := norm(z), **merged)

    if config.pre_logits:
        y = layers.PreLogits(config.width, dtype=dtype, name="pre_logits")(y)
    if config.distillation_token and config.classes:
        second = layers.TokenPooling("token", 1, dtype=dtype, name="distillation_pooling")(z)
        return heads.classify(y, metadata, second)
    return heads.classify(y, metadata)


def _embed(image: Any, config: ViTConfig, options: Options, dtype: Any) -> Any:
    z = layers.PatchEmbedding(config.width, config.patch_size, dtype=dtype, name="patch_embedding")(image)
    if config.distillation_token:
        z = layers.DistillationToken(dtype=dtype, name="distillation_token")(z)
    if config.has_class_token:
        z = layers.ClassToken(dtype=dtype, name="class_token")(z)
    positions = layers.PositionEmbedding(
        config.grid,
        config.prefix_tokens,
        config.positions,
        config.position_resize,
        config.patch_size if options.dynamic_size else None,
        dtype=dtype,
        name="position_embedding",
    )
    z = positions(z, image) if options.dynamic_size else positions(z)
    if config.dropout_rate:
        z = seeded_dropout(config.dropout_rate, dtype=dtype, name="embedding_dropout")(z)
    if config.patch_dropout_rate and not options.gives_every_patch:
        z = layers.PatchDropout(
            config.patch_dropout_rate, config.prefix_tokens, dtype=dtype, name="patch_dropout"
        )(z)
    return z


def _block(index: int, config: ViTConfig, options: Options, dtype: Any) -> layers.TransformerBlock:
    # Nothing reads the last block's patches in a class-token classifier.
    prefix_only = options.include_top and config.pooling == "token" and index == config.depth - 1
    return _block_class(index, config, options)(
        config.width,
        config.heads,
        config.mlp_width,
        dropout_rate=config.dropout_rate,
        attention_dropout_rate=config.attention_dropout_rate,
        drop_path_rate=config.drop_path_rate * index / max(config.depth - 1, 1),
        qkv_bias=config.qkv_bias,
        gelu=config.gelu,
        norm_epsilon=config.norm_epsilon,
        output_tokens=config.prefix_tokens if prefix_only else None,
        lora_rank=options.lora_rank,
        lora_scale=options.lora_scale,
        dtype=dtype,
        name=f"block_{index}",
    )


def _block_class(index: int, config: ViTConfig, options: Options) -> Callable[..., keras.layers.Layer]:
    if not options.token_merging:
        return layers.TransformerBlock
    return functools.partial(
        layers.MergingBlock,
        merge=options.token_merging[index],
        prefix_tokens=config.prefix_tokens,
        proportional=options.proportional_attention,
    )


def _pooling_layer(pooling: str, config: ViTConfig, dtype: Any) -> keras.layers.Layer:
    if pooling != "map":
        index = 0 if pooling == "token" else config.prefix_tokens
        return layers.TokenPooling(pooling, index, dtype=dtype, name="pooling")
    return layers.AttentionPooling(
        config.width,
        config.heads,
        config.mlp_width,
        prefix_tokens=config.prefix_tokens,
        gelu=config.gelu,
        norm_epsilon=config.norm_epsilon,
        dtype=dtype,
        name="pooling",
    )
