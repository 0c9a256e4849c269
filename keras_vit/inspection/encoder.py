"""Finding the ViT in a model, and watching its layers while the whole model runs.

Watching needs no second graph, so it works however the ViT is nested and whatever comes before it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit.config import ViTConfig
from keras_vit.data import InputSpec
from keras_vit.models.graph.lookup import find_layers, is_headless, metadata_of


@dataclass(frozen=True)
class Encoder:
    """The parts of one ViT, at the size that `prepare` gives its model.

    Attributes:
        read_tokens: The leading tokens that the output is made from; 0 if it is made from the patches.
    """

    config: ViTConfig
    blocks: list[layers.TransformerBlock]
    attention_pooling: layers.AttentionPooling | None
    read_tokens: int
    size: tuple[int, int]
    grid: tuple[int, int]

    @property
    def tokens(self) -> int:
        return self.config.prefix_tokens + math.prod(self.grid)

    def output_weights(self) -> np.ndarray:
        """How much each of the last block's tokens counts in the output, `(tokens,)`, without MAP pooling."""
        places = np.arange(self.tokens)
        used = places < self.read_tokens if self.read_tokens else places >= self.config.prefix_tokens
        return (used / used.sum()).astype("float32")

    def as_grids(self, per_token: np.ndarray) -> np.ndarray:
        """`(images, tokens)` to `(images, rows, columns)`, each with a largest value of 1."""
        return scaled_to_one(per_token[:, self.config.prefix_tokens :].reshape(-1, *self.grid))


def scaled_to_one(maps: np.ndarray) -> np.ndarray:
    peaks = maps.max(axis=(1, 2), keepdims=True)
    return (maps / np.where(peaks > 0, peaks, 1)).astype("float32")


def holders(model: keras.Model, kind: type) -> Iterator[keras.Model]:
    """`model` and the models nested in it, if they have such a layer at their own top level."""
    if any(isinstance(layer, kind) for layer in model.layers):
        yield model
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from holders(layer, kind)


def vit_in(model: keras.Model, name: str | None) -> keras.Model:
    """The one flat ViT or hybrid in `model`, or the one called `name`."""
    if not list(find_layers(model, layers.TransformerBlock)):
        raise ValueError(f"The model {model.name!r} holds no keras_vit transformer; pass a ViT or a hybrid.")
    found = list(holders(model, layers.TransformerBlock))
    matching = [each for each in found if name in (None, each.name)]
    if len(matching) != 1:
        names = ", ".join(repr(each.name) for each in found)
        raise ValueError(f"vit={name!r} does not pick one of the model's ViTs; use one of {names}.")
    return matching[0]


def encoder_of(model: keras.Model, name: str | None) -> Encoder:
    vit = vit_in(model, name)
    metadata = metadata_of(vit)
    config, options = metadata.config, metadata.options
    assert isinstance(config, ViTConfig)
    if options.token_merging:
        raise ValueError("Merged tokens have no place on the grid; inspect with_token_merging(model, 0).")
    size, grid = config.image_size, config.grid
    if options.dynamic_size and (size := InputSpec.of(model).size) != config.image_size:
        grid = grid[0] * size[0] // config.image_size[0], grid[1] * size[1] // config.image_size[1]
    attention_pooling = next(find_layers(vit, layers.AttentionPooling), None)
    blocks = [layer for layer in vit.layers if isinstance(layer, layers.TransformerBlock)]
    if options.include_top:
        read_tokens = config.prefix_tokens if config.pooling == "token" else 0
        # Only the second head reads DeiT's distillation token.
        read_tokens = read_tokens if config.classes else min(read_tokens, 1)
    elif options.pooling == "tokens" or (options.pooling is None and gives_features(model)):
        read_tokens = int(config.pooling == "token")
    else:  # A user's head on the patch grid never sees the class token.
        read_tokens = int(options.pooling == "token")
    return Encoder(config, blocks, attention_pooling, read_tokens, size, grid)


def gives_features(model: keras.Model) -> bool:
    """Whether the model is a backbone with no head, of one output or of several feature maps."""
    outputs = model.outputs if isinstance(model, keras.Function) else []
    return is_headless(model) or (bool(outputs) and all(len(each.shape) == 4 for each in outputs))


@contextlib.contextmanager
def intercepting(watched: list[Any], method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, that method of each layer is `replacement(index, original, *arguments)`."""

    def replace(index: int, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: replacement(index, original, *args, **kwargs)

    own = [vars(layer).get(method) for layer in watched]
    try:
        for index, layer in enumerate(watched):
            vars(layer)[method] = replace(index, getattr(layer, method))
        yield
    finally:
        for layer, original in zip(watched, own, strict=True):
            vars(layer).pop(method, None)
            if original is not None:
                vars(layer)[method] = original


def run_eagerly(model: keras.Model, batch: np.ndarray) -> Any:
    """The model's output, computed outside any compiled function and with no record for gradients."""
    context: Any = contextlib.nullcontext()
    if keras.backend.backend() == "torch":
        import torch

        context = torch.no_grad()
    with context:
        return model(keras.ops.convert_to_tensor(batch), training=False)


def to_numpy(tensor: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")))


def watch_attention(
    model: keras.Model, encoder: Encoder, batch: np.ndarray, reduce: Callable[[np.ndarray], np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """`reduce` of each block's `(batch, heads, tokens, tokens)` attention, and the output's token weights."""
    reduced: list[np.ndarray] = []
    weights = np.tile(encoder.output_weights(), (len(batch), 1))

    def block(index: int, transform: Callable[..., Any], x: Any, masks: Any) -> Any:
        if tuple(x.shape[:2]) != (len(batch), encoder.tokens) or len(reduced) != index:
            raise ValueError(
                f"The model {model.name!r} does not call its ViT once on each image at "
                f"{encoder.size[0]}x{encoder.size[1]}; inspect the ViT alone."
            )
        reduced.append(reduce(to_numpy(encoder.blocks[index].attention_probabilities(x))))
        return transform(x, masks)

    def pooling(_: int, call: Callable[..., Any], tokens: Any) -> Any:
        probabilities = to_numpy(poolers[0].attention_probabilities(tokens))
        weights[:, encoder.config.prefix_tokens :] = probabilities.mean(axis=(1, 2))
        return call(tokens)

    poolers = [encoder.attention_pooling] if encoder.attention_pooling else []
    with intercepting(encoder.blocks, "transform", block), intercepting(poolers, "call", pooling):
        run_eagerly(model, batch)
    if not reduced:
        raise ValueError(
            f"The model {model.name!r} does not run its ViT's blocks eagerly; inspect the ViT alone."
        )
    return reduced, weights
