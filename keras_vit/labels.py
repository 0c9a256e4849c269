"""ImageNet's class names, from WordNet 3.0. ImageNet-1k's two classes called "crane" have distinct names."""

from __future__ import annotations

import functools
import lzma
from importlib import resources
from typing import Any

import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.tensors import to_numpy


@functools.cache
def _column(index: int) -> tuple[str, ...]:
    lines = resources.files("keras_vit").joinpath("imagenet_classes.tsv").read_text("utf-8").splitlines()
    return tuple(line.split("\t")[index] for line in lines)


def imagenet_wnids() -> tuple[str, ...]:
    """The 1,000 WordNet ids in class order, from `"n01440764"`."""
    return _column(0)


def imagenet_names() -> tuple[str, ...]:
    """The 1,000 class names in class order, from `"tench, Tinca tinca"`."""
    return _column(1)


@functools.cache
def imagenet21k_names() -> tuple[str, ...]:
    """The 21,843 class names of Google's ImageNet-21k heads, in the order that timm's package lists them."""
    packed = resources.files("keras_vit").joinpath("imagenet21k_classes.tsv.xz").read_bytes()
    return tuple(line.split("\t")[1] for line in lzma.decompress(packed).decode().splitlines())


def decode_predictions(scores: Any, top: int = 5) -> list[list[tuple[str, str, float]]]:
    """Name the best ImageNet-1k classes of each image, as `keras.applications` does.

    Args:
        scores: A model's output, `(images, 1000)`.
        top: How many classes to give for each image.

    Returns:
        For each image, a list of `(WordNet id, name, score)`, best first.

    Example:

    ```python
    model = kv.ViTB16()
    scores = model.predict(kv.prepare(model, "cat.jpg"))
    wordnet_id, name, score = kv.decode_predictions(scores)[0][0]
    ```
    """
    top = whole_number("top", top)
    scores = to_numpy(scores, "float64")
    if scores.ndim != 2 or scores.shape[1] != len(imagenet_wnids()):
        raise ValueError(
            f"scores has shape {scores.shape}, but decode_predictions takes a batch of ImageNet-1k scores, "
            "(images, 1000). For other classes use keras_vit.classify, which reads the model's own names."
        )
    wnids, names = imagenet_wnids(), imagenet_names()
    return [
        [(wnids[i], names[i].split(",")[0].replace(" ", "_"), float(row[i])) for i in best]
        for row, best in zip(scores, np.argsort(-scores, axis=1, kind="stable")[:, :top], strict=True)
    ]
