"""The Vision Transformer's graph, which is equations 1 to 4 of the paper, and its shapes and cost."""

from __future__ import annotations

import math
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.tensors import Tensor
from keras_vit.config import ViTConfig
from keras_vit.config.metadata import Metadata, Options
from keras_vit.layers import pooling, position_embedding, tokens_to_token, transformer_block
from keras_vit.layers.base import Shapes, arguments_of, dense_shapes, nested, norm_shapes
from keras_vit.layers.seeds import seeded_dropout
from keras_vit.models import bit, heads
from keras_vit.models.maker import Maker

Tensors = dict[str, Tensor]


def graph(x: Tensor, config: ViTConfig, metadata: Metadata, make: Maker) -> Any:
    """From rescaled images, or a user's stem's output, to what `metadata.options` asks for."""
    options = metadata.options
    image = bit.trunk(x, config.stem, make) if config.stem else x

    def as_grid(z: Tensor, name: str) -> Tensor:
        return make(layers.PatchGrid, name, config.patch_size, config.tokens.prefix)(z, image)

    z, rotation = embed(image, config, options, make), _rotation(image, config, make)
    z, merged = encoder(z, config, options, make, rotation)
    if chosen := options.feature_blocks:
        grids = {name: as_grid(make.outputs[name], f"{name}_grid") for name in chosen if "block" in name}
        return [grids.get(name, make.outputs[name]) for name in chosen]
    y = head(z, merged, config, metadata, make)
    return y if options.include_top or options.pooling else as_grid(y, "patch_grid")


def embed(image: Tensor, config: ViTConfig, options: Options, make: Maker) -> Tensor:
    """Equation 1: z = [class token; patches E] + positions."""
    tokens = config.tokens
    layer: Any = layers.TokensToToken if config.tokens_to_token else layers.PatchEmbedding
    kind = {"kind": config.tokens_to_token} if config.tokens_to_token else {}
    z = make(layer, "patch_embedding", **_forwarded(layer, config), **kind)(image)
    if config.distillation_token:
        z = make(layers.DistillationToken, "distillation_token")(z)
    if config.has_class_token:
        z = make(layers.ClassToken, "class_token")(z)
    if config.positions != "rope":
        follows_size = options.dynamic_size or config.position_grid
        positions = make(
            layers.PositionEmbedding,
            "position_embedding",
            config.position_grid or tokens.grid,
            tokens.positioned,
            config.positions,
            config.position_resize,
            config.patch_size if follows_size else None,
        )
        z = positions(z, image) if follows_size else positions(z)
    if config.registers:
        z = make(layers.RegisterTokens, "register_tokens", config.registers, tokens.positioned)(z)
    if config.embedding_norm:
        z = make(keras.layers.LayerNormalization, "embedding_norm", epsilon=config.norm_epsilon)(z)
    if config.dropout_rate:
        z = make(seeded_dropout, "embedding_dropout", config.dropout_rate)(z)
    if config.patch_dropout_rate and not options.gives_every_patch:
        z = make(layers.PatchDropout, "patch_dropout", config.patch_dropout_rate, tokens.prefix)(z)
    return z


def _rotation(image: Tensor, config: ViTConfig, make: Maker) -> Tensor:
    if config.positions != "rope":
        return None
    sizes = config.width // config.heads, config.patch_size, config.tokens.prefix
    return make(layers.RotaryPositions, "rotary_positions", *sizes, config.rope_base)(image)


def encoder(
    z: Tensor, config: ViTConfig, options: Options, make: Maker, rotation: Tensor = None, **block_options: Any
) -> tuple[Tensor, Tensors]:
    """Equations 2 and 3, in each block: z += MSA(LN(z)), then z += MLP(LN(z)).

    It gives the last block's tokens and, after token merging, their `sizes`.
    """
    merged: Tensors = {}
    for index in range(config.depth):
        block = _block(index, config, options, make, **block_options)
        z = block(z, **merged) if rotation is None else block(z, rotation=rotation)
        if options.token_merging:
            z, merged["sizes"] = z
    return z, merged


def head(z: Tensor, merged: Tensors, config: ViTConfig, metadata: Metadata, make: Maker) -> Tensor:
    """Equation 4: y = LN(z)[0], or another pooling, and the classifier on it."""
    if config.final_norm:
        norm = make(keras.layers.LayerNormalization, "encoder_norm", epsilon=config.norm_epsilon)
    else:
        norm = make(keras.layers.Identity, "encoder_norm")
    if metadata.options.gives_every_patch:
        return norm(z)
    pool = _pooling_layer(metadata.options.pooling or config.pooling, config, make)
    y = norm(pool(z, **merged)) if config.norm_after_pooling else pool(z := norm(z), **merged)
    if config.projection_width:
        y = make(layers.Projection, "projection", config.projection_width)(y)
    if config.pre_logits:
        y = make(layers.PreLogits, "pre_logits", config.feature_width)(y)
    if config.normalize_features:
        y = make(keras.layers.UnitNormalization, "unit_length", dtype="float32")(y)
    if config.distillation_token and config.classes:
        second = make(layers.TokenPooling, "distillation_pooling", "token", 1)(z)
        return heads.classify(y, metadata, make, second)
    return heads.classify(y, metadata, make)


def _block(index: int, config: ViTConfig, options: Options, make: Maker, **others: Any) -> Any:
    # Nothing reads the last block's patches in a class-token classifier.
    read = config.tokens.read if options.include_top and index == config.depth - 1 else 0
    arguments: dict[str, Any] = _forwarded(layers.TransformerBlock, config, options) | {
        "drop_path_rate": config.drop_path_rate * index / max(config.depth - 1, 1),
        "output_tokens": read or None,
        **others,
    }
    if not options.token_merging:
        return make(layers.TransformerBlock, f"block_{index}", **arguments)
    return make(
        layers.MergingBlock,
        f"block_{index}",
        merge=options.token_merging[index],
        prefix_tokens=config.tokens.prefix,
        proportional=options.proportional_attention,
        **arguments,
    )


def _pooling_layer(mode: str, config: ViTConfig, make: Maker) -> Any:
    if mode == "map":
        arguments = _forwarded(layers.AttentionPooling, config)
        return make(layers.AttentionPooling, "pooling", prefix_tokens=config.tokens.prefix, **arguments)
    mode = "token" if mode == "first" else mode
    return make(layers.TokenPooling, "pooling", mode, 0 if mode == "token" else config.tokens.prefix)


def _forwarded(layer: type, *sources: object) -> dict[str, Any]:
    """A layer gets each config field or build option that it has an argument for."""
    return {name: getattr(s, name) for name in arguments_of(layer) for s in sources if hasattr(s, name)}


def shapes(config: ViTConfig) -> Shapes:
    width, tokens = config.width, config.tokens
    found = bit.trunk_shapes(config.stem, config.channels) if config.stem else {}
    plain = {"kernel": _patch_kernel(config), "bias": (width,)}
    found |= nested("patch_embedding", tokens_to_token.shapes(config) if config.tokens_to_token else plain)
    if config.distillation_token:
        found["distillation_token/token"] = (1, 1, width)
    if config.has_class_token:
        found["class_token/token"] = (1, 1, width)
    table = position_embedding.shapes(
        config.positions, config.position_grid or tokens.grid, tokens.positioned, width
    )
    found |= nested("position_embedding", table)
    if config.registers:
        found["register_tokens/tokens"] = (1, config.registers, width)
    if config.embedding_norm:
        found |= norm_shapes("embedding_norm", width)
    for index in range(config.depth):
        found |= nested(f"block_{index}", transformer_block.shapes(config))
    if config.final_norm:
        found |= norm_shapes("encoder_norm", width)
    if config.pooling == "map":
        found |= nested("pooling", pooling.attention_pooling_shapes(config))
    for name, kernel in _dense_layers(config).items():
        found |= dense_shapes(f"{name}/dense", *kernel, bias=name != "projection")
    return found


def macs(config: ViTConfig) -> int:
    tokens = config.tokens
    total = bit.trunk_macs(config.stem, config) if config.stem else 0
    plain = tokens.patches * math.prod(_patch_kernel(config))
    total += tokens_to_token.macs(config) if config.tokens_to_token else plain
    total += config.depth * transformer_block.macs(config, tokens.count)
    if config.pooling == "map":
        total += pooling.attention_pooling_macs(config, tokens.patches)
    return total + sum(map(math.prod, _dense_layers(config).values()))


def _patch_kernel(config: ViTConfig) -> tuple[int, ...]:
    channels = config.stem.width if config.stem else (config.stem_output or (config.channels,))[-1]
    return config.patch_size, config.patch_size, channels, config.width


def _dense_layers(config: ViTConfig) -> dict[str, tuple[int, int]]:
    """The inputs and units of those that follow the pooling."""
    width = config.feature_width
    kernels = {
        "projection": (config.pooled_width, config.projection_width or 0),
        "pre_logits": (width, width * config.pre_logits),
        "head": (width, config.classes),
        "distillation_head": (width, config.classes * config.distillation_token),
    }
    return {name: kernel for name, kernel in kernels.items() if kernel[1]}
