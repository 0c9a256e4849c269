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

Tensors = dict[str, Tensor]


def graph(x: Tensor, config: ViTConfig, metadata: Metadata, dtype: Any) -> Any:
    """From rescaled images, or a user's stem's output, to what `metadata.options` asks for."""
    options = metadata.options
    maps = bit.feature_maps(x, config.stem, dtype) if config.stem else {}
    image = [x, *maps.values()][-1]

    def as_grid(z: Tensor, name: str) -> Tensor:
        return layers.PatchGrid(config.patch_size, config.tokens.prefix, dtype=dtype, name=name)(z, image)

    z, rotation = embed(image, config, options, dtype), _rotation(image, config, dtype)
    outputs, merged = encoder(z, config, options, dtype, rotation)
    if options.feature_blocks:
        maps |= {
            name: as_grid(z, f"{name}_grid") for name, z in outputs.items() if name in options.feature_blocks
        }
        return [maps[name] for name in options.feature_blocks]
    y = head(list(outputs.values())[-1], merged, config, metadata, dtype)
    return y if options.include_top or options.pooling else as_grid(y, "patch_grid")


def embed(image: Tensor, config: ViTConfig, options: Options, dtype: Any) -> Tensor:
    """Equation 1: z = [class token; patches E] + positions."""
    tokens = config.tokens
    layer: Any = layers.TokensToToken if config.tokens_to_token else layers.PatchEmbedding
    kind = {"kind": config.tokens_to_token} if config.tokens_to_token else {}
    z = layer(**_forwarded(layer, config), **kind, dtype=dtype, name="patch_embedding")(image)
    if config.distillation_token:
        z = layers.DistillationToken(dtype=dtype, name="distillation_token")(z)
    if config.has_class_token:
        z = layers.ClassToken(dtype=dtype, name="class_token")(z)
    if config.positions != "rope":
        follows_size = options.dynamic_size or config.position_grid
        positions = layers.PositionEmbedding(
            config.position_grid or tokens.grid,
            tokens.positioned,
            config.positions,
            config.position_resize,
            config.patch_size if follows_size else None,
            dtype=dtype,
            name="position_embedding",
        )
        z = positions(z, image) if follows_size else positions(z)
    if config.registers:
        z = layers.RegisterTokens(config.registers, tokens.positioned, dtype=dtype, name="register_tokens")(z)
    if config.embedding_norm:
        z = keras.layers.LayerNormalization(epsilon=config.norm_epsilon, dtype=dtype, name="embedding_norm")(
            z
        )
    if config.dropout_rate:
        z = seeded_dropout(config.dropout_rate, dtype=dtype, name="embedding_dropout")(z)
    if config.patch_dropout_rate and not options.gives_every_patch:
        z = layers.PatchDropout(config.patch_dropout_rate, tokens.prefix, dtype=dtype, name="patch_dropout")(
            z
        )
    return z


def _rotation(image: Tensor, config: ViTConfig, dtype: Any) -> Tensor:
    if config.positions != "rope":
        return None
    sizes = config.width // config.heads, config.patch_size, config.tokens.prefix
    return layers.RotaryPositions(*sizes, config.rope_base, dtype=dtype, name="rotary_positions")(image)


def encoder(
    z: Tensor, config: ViTConfig, options: Options, dtype: Any, rotation: Tensor = None, **block_options: Any
) -> tuple[Tensors, Tensors]:
    """Equations 2 and 3, in each block: z += MSA(LN(z)), then z += MLP(LN(z)).

    It gives each block's output by name and, after token merging, the last tokens' `sizes`.
    """
    outputs: Tensors = {}
    merged: Tensors = {}
    for index in range(config.depth):
        block = _block(index, config, options, dtype=dtype, **block_options)
        z = block(z, **merged) if rotation is None else block(z, rotation=rotation)
        if options.token_merging:
            z, merged["sizes"] = z
        outputs[block.name] = z
    return outputs, merged


def head(z: Tensor, merged: Tensors, config: ViTConfig, metadata: Metadata, dtype: Any) -> Tensor:
    """Equation 4: y = LN(z)[0], or another pooling, and the classifier on it."""
    norm = keras.layers.LayerNormalization(epsilon=config.norm_epsilon, dtype=dtype, name="encoder_norm")
    if not config.final_norm:
        norm = keras.layers.Identity(dtype=dtype, name="encoder_norm")
    if metadata.options.gives_every_patch:
        return norm(z)
    pool = _pooling_layer(metadata.options.pooling or config.pooling, config, dtype)
    y = norm(pool(z, **merged)) if config.norm_after_pooling else pool(z := norm(z), **merged)
    if config.projection_width:
        y = layers.Projection(config.projection_width, dtype=dtype, name="projection")(y)
    if config.pre_logits:
        y = layers.PreLogits(config.feature_width, dtype=dtype, name="pre_logits")(y)
    if config.normalize_features:
        y = keras.layers.UnitNormalization(dtype="float32", name="unit_length")(y)
    if config.distillation_token and config.classes:
        second = layers.TokenPooling("token", 1, dtype=dtype, name="distillation_pooling")(z)
        return heads.classify(y, metadata, second)
    return heads.classify(y, metadata)


def _block(index: int, config: ViTConfig, options: Options, **others: Any) -> layers.TransformerBlock:
    # Nothing reads the last block's patches in a class-token classifier.
    read = config.tokens.read if options.include_top and index == config.depth - 1 else 0
    arguments: dict[str, Any] = _forwarded(layers.TransformerBlock, config, options) | {
        "drop_path_rate": config.drop_path_rate * index / max(config.depth - 1, 1),
        "output_tokens": read or None,
        "name": f"block_{index}",
        **others,
    }
    if not options.token_merging:
        return layers.TransformerBlock(**arguments)
    return layers.MergingBlock(
        merge=options.token_merging[index],
        prefix_tokens=config.tokens.prefix,
        proportional=options.proportional_attention,
        **arguments,
    )


def _pooling_layer(mode: str, config: ViTConfig, dtype: Any) -> keras.layers.Layer:
    if mode == "map":
        return layers.AttentionPooling(
            **_forwarded(layers.AttentionPooling, config), dtype=dtype, name="pooling"
        )
    mode = "token" if mode == "first" else mode
    return layers.TokenPooling(
        mode, 0 if mode == "token" else config.tokens.prefix, dtype=dtype, name="pooling"
    )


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
