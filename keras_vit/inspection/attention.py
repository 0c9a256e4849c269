"""Attention maps, and the paper's two summaries of them: rollout and mean attention distance."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.inspection.encoder import covered_size, encoder_of, vit_in
from keras_vit.inspection.watching import (
    batches_of,
    watch_attention,
)


def attention_maps(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> np.ndarray:
    """Compute the attention weights of every head in every layer. B/16 gives 22 MB for each image.

    Args:
        model: A keras_vit ViT or hybrid, or a Keras model that contains one.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.
        batch_size: How many images the model gets at once.

    Returns:
        An array of `(images, layers, heads, tokens, tokens)`, in which each row is one query and sums to 1.
        The class token comes first, and the patches come last, row by row.

    Example:

    ```python
    maps = kv.inspection.attention_maps(kv.ViTB16(), "cat.jpg")
    maps[0, -1, :, 0, 1:]  # the class token's attention to the patches in the last layer
    ```
    """
    return np.stack(list(iter_attention_maps(model, images, vit=vit, batch_size=batch_size)))


def iter_attention_maps(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> Iterator[np.ndarray]:
    """Do what `attention_maps` does, but yield each image's maps, so that memory does not grow.

    Args:
        model: A keras_vit ViT or hybrid, or a Keras model that contains one.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.
        batch_size: How many images the model gets at once.

    Yields:
        An array of `(layers, heads, tokens, tokens)` for each image.

    Example:

    ```python
    for maps in kv.inspection.iter_attention_maps(kv.ViTB16(), "photos/"):
        print(maps[-1, :, 0, 0])  # how much the class token attends to itself in the last layer
    ```
    """
    encoder = encoder_of(model, vit)
    for batch in batches_of(model, images, batch_size):
        by_layer, _ = watch_attention(model, encoder, batch, lambda attention: attention)
        yield from (np.stack(maps) for maps in zip(*by_layer, strict=True))


def attention_rollout(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> np.ndarray:
    """Estimate how much each patch contributes to the output, by attention rollout.

    Each layer's mean head is averaged with the identity, for the residual connection, and the layers are
    multiplied (Abnar and Zuidema, 2020). The output is the class token, or whatever the model pools.

    Args:
        model: A keras_vit ViT or hybrid, or a Keras model that contains one.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.
        batch_size: How many images the model gets at once.

    Returns:
        An array of `(images, rows, columns)`. Each image's map is scaled to a largest value of 1.

    Example:

    ```python
    kv.inspection.attention_rollout(kv.ViTB16(), "cat.jpg").shape  # (1, 14, 14)
    ```
    """
    encoder, grids = encoder_of(model, vit), []
    for batch in batches_of(model, images, batch_size):
        by_layer, flow = watch_attention(model, encoder, batch, lambda attention: attention.mean(axis=1))
        for attention in reversed(by_layer):
            flow = (flow + np.einsum("bq,bqk->bk", flow, attention)) / 2
        grids.append(encoder.as_grids(flow))
    return np.concatenate(grids)


def attention_distance(
    model: keras.Model, images: Any, *, renormalize: bool = False, vit: str | None = None, batch_size: int = 8
) -> np.ndarray:
    """Measure how far each head looks, averaged over images and queries, as in the paper's Figure 7.

    Args:
        model: A keras_vit ViT or hybrid, or a Keras model that contains one.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        renormalize: Leave out the attention to the class token and scale the rest to sum to 1. Otherwise that
            attention counts as a distance of zero. The paper does not say which it did.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.
        batch_size: How many images the model gets at once.

    Returns:
        An array of `(layers, heads)`, in pixels of the ViT's input.

    Example:

    ```python
    kv.inspection.attention_distance(kv.ViTB16(), "photos/").shape  # (12, 12)
    ```
    """
    encoder = encoder_of(model, vit)
    height, width = covered_size(vit_in(model, vit), encoder.size, vit)
    stride = height / encoder.tokens.grid[0], width / encoder.tokens.grid[1]
    reduce = functools.partial(
        mean_distance, grid=encoder.tokens.grid, stride=stride, renormalize=renormalize
    )
    total, count = np.zeros((len(encoder.blocks), encoder.blocks[0].heads)), 0
    for batch in batches_of(model, images, batch_size):
        total += np.sum(watch_attention(model, encoder, batch, reduce)[0], axis=1)
        count += len(batch)
    return total / count


def mean_distance(
    attention: np.ndarray,
    grid: tuple[int, int],
    stride: float | tuple[float, float],
    renormalize: bool = False,
) -> np.ndarray:
    """In pixels, for each `(tokens, tokens)` map, whose last tokens are patches `stride` apart."""
    centres = np.indices(grid).reshape(2, -1).T * np.asarray(stride, "float64")
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1).astype(attention.dtype)
    among_patches = attention[..., -len(centres) :, -len(centres) :]
    by_query = np.einsum("...qk,qk->...q", among_patches, distances)
    if renormalize:
        by_query = by_query / among_patches.sum(axis=-1).clip(1e-30)
    return by_query.mean(axis=-1)
