"""The Vision Transformer's graph, which is equations 1 to 4 of the paper, and its shapes and cost."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.options import option
from keras_vit._utils.tensors import Tensor
from keras_vit.config import ViTConfig
from keras_vit.config.metadata import Metadata, Options
from keras_vit.layers import pooling, position_embedding, tokens_to_token, transformer_block
from keras_vit.layers.base import arguments_of
from keras_vit.layers.seeds import seeded_dropout
from keras_vit.layers.shapes import Part, Parts, dense_shapes, norm_part
from keras_vit.models import bit, heads
from keras_vit.models.maker import Maker

Tensors = dict[str, Tensor]


def graph(x: Tensor, config: ViTConfig, metadata: Metadata, make: Maker) -> Any:
    """From rescaled images, or a user's stem's output, to what `metadata.options` asks for."""
    options = metadata.options
    _check_options(config, options)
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


def _check_options(config: ViTConfig, options: Options) -> None:
    if options.token_merging and (options.gives_every_patch or options.dynamic_size):
        raise ValueError(
            "Token merging needs one image size and a pooled output, not a grid or every token; "
            "with_token_merging(model, 0) takes it out."
        )
    if options.token_merging and config.positions == "rope":
        raise ValueError(
            'Token merging does not go with positions="rope": a merged token has no one position. '
            "Use a lower resolution instead."
        )
    if options.pooling == "token" and not config.has_class_token:
        raise ValueError(
            f'{option("pooling", "token")} needs a class token, and this model has none; use "avg".'
        )


def _block(index: int, config: ViTConfig, options: Options, make: Maker, **others: Any) -> Any:
    # Nothing reads the last block's patches in a class-token classifier.
    read = config.tokens.read if options.include_top and index == config.depth - 1 else 0
    arguments: dict[str, Any] = _forwarded(layers.TransformerBlock, config, options) | {
        "drop_path_rate": config.drop_path_rate_at(index),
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


def parts(config: ViTConfig) -> Parts:
    width, tokens, features = config.width, config.tokens, config.feature_width
    found = bit.trunk_parts(config.stem, config) if config.stem else {}
    channels = config.stem.width if config.stem else (config.stem_output or (config.channels,))[-1]
    kernel = config.patch_size, config.patch_size, channels, width
    plain = Part.applied({"kernel": kernel, "bias": (width,)}, tokens.patches)
    found["patch_embedding"] = tokens_to_token.part(config) if config.tokens_to_token else plain
    if config.distillation_token:
        found["distillation_token"] = Part({"token": (1, 1, width)})
    if config.has_class_token:
        found["class_token"] = Part({"token": (1, 1, width)})
    grid = config.position_grid or tokens.grid
    found["position_embedding"] = Part(
        position_embedding.shapes(config.positions, grid, tokens.positioned, width)
    )
    if config.registers:
        found["register_tokens"] = Part({"tokens": (1, config.registers, width)})
    if config.embedding_norm:
        found["embedding_norm"] = norm_part(width)
    found |= dict.fromkeys(
        (f"block_{index}" for index in range(config.depth)), transformer_block.part(config)
    )
    if config.final_norm:
        found["encoder_norm"] = norm_part(width)
    if config.pooling == "map":
        found["pooling"] = pooling.attention_pooling_part(config)
    if config.projection_width:
        found["projection"] = Part.applied(dense_shapes("dense", config.pooled_width, features, bias=False))
    if config.pre_logits:
        found["pre_logits"] = Part.applied(dense_shapes("dense", features, features))
    return found | heads.parts(features, config)
