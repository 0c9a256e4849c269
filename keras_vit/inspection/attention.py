"""Attention maps, and their two reductions in the paper: rollout and mean distance.

`images` are as for `classify`. Where a model holds several ViTs, `vit` names one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.inference import iter_prepared
from keras_vit.inspection.encoder import covered_size, encoder_of, run_eagerly, vit_in, watch_attention


def attention_maps(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> np.ndarray:
    """Every head's attention, `(images, layers, heads, tokens, tokens)`; a row is one query and sums to 1.

    The class token comes first, then the patches row by row. B/16 gives 22 MB an image.

    Example:
        attention_maps(model, "cat.jpg")[0, -1, :, 0, 1:]  # the class token's attention in the last layer
    """
    return np.stack(list(iter_attention_maps(model, images, vit=vit, batch_size=batch_size)))


def iter_attention_maps(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> Iterator[np.ndarray]:
    """`attention_maps`, yielding each image's and keeping none."""
    encoder = encoder_of(model, vit)
    for batch in batches_of(model, images, batch_size):
        by_layer, _ = watch_attention(model, encoder, batch, lambda attention: attention)
        yield from (np.stack(maps) for maps in zip(*by_layer, strict=True))


def attention_rollout(
    model: keras.Model, images: Any, *, vit: str | None = None, batch_size: int = 8
) -> np.ndarray:
    """How much of each patch reaches the output, `(images, rows, columns)`, scaled to a largest value of 1.

    Each layer's mean head is averaged with the identity, for the residual, and the layers are multiplied
    (Abnar and Zuidema, 2020). The output is the class token, or whatever the model pools.

    Example:
        plots.overlay(photo, on_photo(model, photo, attention_rollout(model, photo)[0]))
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
    """How far each head looks, in the ViT's pixels, averaged over images and queries: `(layers, heads)`.

    Attention to the class token has no distance. It counts as zero or, with `renormalize`, is left out and
    the rest scaled up to 1. The paper does not say which it did.

    Example:
        plots.distances(attention_distance(model, "photos/"))
    """
    encoder = encoder_of(model, vit)
    height, width = covered_size(vit_in(model, vit), encoder.size)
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
    """The mean distance of `(..., tokens, tokens)` maps, `(...)`. The patches are the last tokens.

    Example:
        mean_distance(np.full((4, 4), 0.25), grid=(2, 2), stride=16)  # 13.657
    """
    centres = np.indices(grid).reshape(2, -1).T * np.asarray(stride, "float64")
    count, attention = len(centres), np.asarray(attention)
    if attention.ndim < 2 or not count <= attention.shape[-1] == attention.shape[-2]:
        raise ValueError(
            f"attention has the shape {attention.shape}; grid={grid} needs square maps of {count} or more."
        )
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1).astype(
        np.result_type(attention, "float32")
    )
    among_patches = attention[..., -count:, -count:]
    by_query = np.einsum("...qk,qk->...q", among_patches, distances)
    if renormalize:
        by_query = by_query / among_patches.sum(axis=-1).clip(1e-30)
    return by_query.mean(axis=-1)


def batches_of(model: keras.Model, images: Any, batch_size: int) -> Iterator[np.ndarray]:
    batch = None
    for batch in iter_prepared(model, images, batch_size):
        if not model.built:  # Its first call runs every layer twice, which would confuse the watching.
            run_eagerly(model, batch)
        yield batch
    if batch is None:
        raise ValueError("images is empty; pass at least one.")
