"""ImageNet-1k class names, shipped with the package: WordNet 3.0 lemmas, with the two cranes told apart."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

from keras_vit.checks import whole_number
from keras_vit.tensors import to_numpy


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


def decode_predictions(scores: Any, top: int = 5) -> list[list[tuple[str, str, float]]]:
    """The best ImageNet-1k classes of each row of `(images, 1000)` scores, named as Keras names them.

    Example:
        wnid, name, score = decode_predictions(model.predict(batch))[0][0]  # "n02124075", "Egyptian_cat", ...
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
