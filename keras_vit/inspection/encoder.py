"""Finding the ViT in a model, and the order of its tokens."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.options import advice, option
from keras_vit.config import as_vit
from keras_vit.config.classifier import TokenLayout
from keras_vit.config.metadata import Metadata
from keras_vit.data import InputSpec
from keras_vit.models.graph.lookup import find_layers, has_layer, is_headless, is_joined, own_preprocessor
from keras_vit.models.graph.stock import holders, refuse_own_layers

# The name by which the second backbone of a joined model is inspected.
SECOND = "joined"


@dataclass(frozen=True)
class Encoder:
    """The parts of one ViT, at the size that `prepare` gives its model.

    Attributes:
        adds_class_token: The head reads the class token beside the mean patch.
    """

    tokens: TokenLayout
    blocks: list[layers.TransformerBlock]
    attention_poolings: list[layers.AttentionPooling]
    positions: layers.PositionEmbedding | None
    size: tuple[int, int]
    adds_class_token: bool = False

    def output_weights(self) -> np.ndarray:
        """How much each of the last block's tokens counts in the output, `(tokens,)`, without MAP pooling."""
        places = np.arange(self.tokens.count)
        used = places < self.tokens.read if self.tokens.read else places >= self.tokens.prefix
        weights = used / used.sum()
        return ((weights + (places == 0)) / 2 if self.adds_class_token else weights).astype("float32")

    def as_grids(self, per_token: np.ndarray) -> np.ndarray:
        """`(images, tokens)` to `(images, rows, columns)`, each with a largest value of 1."""
        return scaled_to_one(per_token[:, self.tokens.prefix :].reshape(-1, *self.tokens.grid))


def scaled_to_one(maps: np.ndarray) -> np.ndarray:
    peaks = maps.max(axis=(1, 2), keepdims=True)
    return (maps / np.where(peaks > 0, peaks, 1)).astype("float32")


def layers_of(model: keras.Model, kind: Any, name: str | None) -> list[Any]:
    """Of a joined model, those of the first backbone, or of the second if `name` is `SECOND`."""
    return [each for each in find_layers(model, kind) if is_joined(each, model) == (name == SECOND)]


def covered_size(model: keras.Model, size: tuple[int, int], name: str | None = None) -> tuple[int, int]:
    """The part of an input of that size that the patches cover: all of it, but for a dropped edge."""
    found = layers_of(model, layers.PatchEmbedding, name) if isinstance(model, keras.Model) else ()
    side = next((layer.patch_size for layer in found if layer.drop_edge), 1)
    return size[0] // side * side, size[1] // side * side


def vit_in(model: keras.Model, name: str | None) -> keras.Model:
    """The one flat ViT or hybrid in `model`, or the one called `name`."""
    if not has_layer(model, layers.TransformerBlock):
        raise ValueError(f"The model {model.name!r} holds no keras_vit transformer; pass a ViT or a hybrid.")
    found = list(holders(model, layers.TransformerBlock))
    matching = [
        x for x in found if name in (None, x.name, SECOND if layers_of(x, keras.Layer, SECOND) else None)
    ]
    if len(matching) != 1:
        names = ", ".join(repr(each.name) for each in found)
        raise ValueError(f"{option('vit', name)} does not pick one of the model's ViTs; use one of {names}.")
    return matching[0]


def encoder_of(model: keras.Model, name: str | None, reads_attention: bool = True) -> Encoder:
    vit = vit_in(model, name)
    if reads_attention:
        watched = find_layers(vit, (layers.TransformerBlock, layers.AttentionPooling))
        names = "block_", "pooling", *(layer.name for layer in watched)
        refuse_own_layers(vit, "Attention and class maps", "they would show our layer's attention", names)
    blocks = [layer for layer in layers_of(vit, layers.TransformerBlock, name) if layer in vit.layers]
    if any(isinstance(block, layers.MergingBlock) for block in blocks):
        raise ValueError(
            "Merged tokens have no place on the grid; inspect "
            + advice("with_token_merging(model, 0).", "the model without token merging.")
        )
    ours = own_preprocessor(vit)
    tokens, size = _declared_layout(model, ours.metadata, name) if ours else _layout_by_hand(model, vit)
    both = any(layer.mode == "token_avg" for layer in find_layers(vit, layers.TokenPooling))
    if ours and ours.metadata.config.taps:  # The head reads the patches, and any class token.
        tokens, both = dataclasses.replace(tokens, read=0), bool(layers_of(vit, layers.ClassToken, name))
    positions = (layer for layer in layers_of(vit, layers.PositionEmbedding, name) if layer.kind != "none")
    poolings = layers_of(vit, layers.AttentionPooling, name)[:1]
    return Encoder(tokens, blocks, poolings, next(positions, None), size, both)


def _declared_layout(
    model: keras.Model, metadata: Metadata, name: str | None
) -> tuple[TokenLayout, tuple[int, int]]:
    config = as_vit((name == SECOND and metadata.config.joined) or metadata.config)
    options = metadata.options
    size, grid, read = config.image_size, config.grid, config.tokens.read
    if options.dynamic_size and (size := InputSpec.of(model).size) != config.image_size:
        grid = grid[0] * size[0] // config.image_size[0], grid[1] * size[1] // config.image_size[1]
        if config.drop_edge:
            grid = size[0] // config.stride, size[1] // config.stride
    if not config.classes:  # Only the second head reads DeiT's distillation token.
        read = min(read, 1)
    # A user's head on the patch grid never sees the class token.
    if not (
        options.include_top or options.pooling == "tokens" or (not options.pooling and gives_features(model))
    ):
        read = int(options.pooling == "token")
    return dataclasses.replace(config.tokens, grid=grid, read=read), size


def _layout_by_hand(model: keras.Model, vit: keras.Model) -> tuple[TokenLayout, tuple[int, int]]:
    """The layout of a ViT that a user put together from our layers."""

    def first(*kinds: type) -> Any:
        return next(itertools.chain(find_layers(vit, kinds), find_layers(model, kinds)), None)

    size = InputSpec.of(model).size
    positions, patches = first(layers.PositionEmbedding), first(layers.PatchEmbedding)
    if positions is not None and not positions.patch_size:
        grid, prefix = tuple(positions.grid), positions.prefix_tokens
    elif patches is not None:
        grid = size[0] // patches.patch_size, size[1] // patches.patch_size
        prefix = len(list(find_layers(model, layers.ClassToken)))
    else:
        raise ValueError(
            f"Cannot tell where the tokens of {model.name!r} lie in the image; build it with "
            "keras_vit.layers.PatchEmbedding or PositionEmbedding."
        )
    registers = sum(layer.count for layer in find_layers(model, layers.RegisterTokens))
    pools = (keras.layers.GlobalAveragePooling1D, keras.layers.GlobalMaxPooling1D, layers.PatchGrid)
    pooling = first(layers.TokenPooling, layers.AttentionPooling, *pools)
    reads_first = bool(prefix) if pooling is None else getattr(pooling, "mode", None) == "token"
    return TokenLayout(grid, prefix + registers, prefix, int(reads_first)), size


def gives_features(model: keras.Model) -> bool:
    """Whether the model is a backbone with no head, of one output or of several feature maps."""
    outputs = model.outputs if isinstance(model, keras.Function) else []
    return is_headless(model) or (bool(outputs) and all(len(each.shape) == 4 for each in outputs))
