"""Class maps: which parts of an image are the evidence for a class."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit import layers
from keras_vit._utils.tensors import to_numpy
from keras_vit.inspection.encoder import Encoder, encoder_of, gives_features, scaled_to_one
from keras_vit.inspection.watching import (
    batches_of,
    gradients_at,
    intercepting,
    observing,
    run_eagerly,
    watch_attention,
)
from keras_vit.models import describe
from keras_vit.models.graph.lookup import find_layers, has_layer
from keras_vit.models.logits import logits_of

Score = Callable[[], Any]


def class_map(
    model: keras.Model,
    images: Any,
    classes: Any = None,
    *,
    vit: str | None = None,
    batch_size: int = 4,
) -> np.ndarray:
    """Find which parts of each image are the evidence for a class.

    In a ViT, each attention weight is multiplied by the gradient of the class's logit, and the positive parts
    are rolled out (Chefer, Gur and Wolf, 2021). Any other classifier gets Grad-CAM on its last feature map.

    Args:
        model: Any Keras classifier of images.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        classes: A class index or name, or one for each image. By default it is each image's best class.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.
        batch_size: How many images the model gets at once.

    Returns:
        An array of `(images, rows, columns)`. Each image's map is scaled to a largest value of 1.

    Example:

    ```python
    kv.inspection.class_map(kv.ViTB16(), "cat_and_dog.jpg", "tabby").shape  # (1, 14, 14)
    ```
    """
    if gives_features(model):
        raise ValueError(f"The model {model.name!r} has no head, and so no classes; use attention_rollout.")
    describe(model).check_trained()
    is_vit = vit is not None or has_layer(model, layers.TransformerBlock)
    encoder, logits = encoder_of(model, vit) if is_vit else None, logits_of(model)
    single = classes is None or isinstance(classes, str | numbers.Number)
    wanted, grids = itertools.repeat(classes) if single else iter(classes), []
    for batch in batches_of(model, images, batch_size):
        if len(chosen := list(itertools.islice(wanted, len(batch)))) < len(batch):
            raise ValueError(
                "classes has fewer entries than there are images; give one class, or one for each."
            )

        def score(batch: np.ndarray = batch, chosen: list[Any] = chosen) -> Any:
            values = ops.cast(logits(ops.convert_to_tensor(batch), training=False), "float32")
            if len(values.shape) != 2:
                raise ValueError(f"The model {model.name!r} must have one output, of shape (batch, classes).")
            rows = [
                ops.max(values[row]) if each is None else values[row, _index(model, each, values.shape[1])]
                for row, each in enumerate(chosen)
            ]
            return sum(rows)

        grids.append(
            _through_attention(model, encoder, batch, score) if encoder else grad_cam(model, batch, score)
        )
    if not single and list(itertools.islice(wanted, 1)):
        raise ValueError("classes has more entries than there are images; give one class, or one for each.")
    return np.concatenate(grids)


def _index(model: keras.Model, wanted: Any, classes: int) -> int:
    if isinstance(wanted, numbers.Integral) and 0 <= int(wanted) < classes:
        return int(wanted)
    names = describe(model).class_names or ()
    # ImageNet's names are lists of synonyms.
    found = [i for i, name in enumerate(names) if wanted == name] or [
        i for i, name in enumerate(names) if wanted in name.split(", ")
    ]
    if len(found) != 1:
        problem = f"names the classes {found}" if found else "is not one of the model's classes"
        raise ValueError(
            f"The class {wanted!r} {problem}; use an index from 0 to {classes - 1} or a class name."
        )
    return found[0]


def _through_attention(model: keras.Model, encoder: Encoder, batch: np.ndarray, score: Score) -> np.ndarray:
    _, start = watch_attention(model, encoder, batch, lambda attention: np.zeros(0))

    # The gradient of a factor of 1 on the attention is the attention times its own gradient.
    def gated(gates: list[Any]) -> Any:
        # A block takes them for its dropout mask, which it scales up.
        masks = {
            b.name: gate * (1 - b.attention_dropout_rate)
            for b, gate in zip(encoder.blocks, gates, strict=True)
        }
        with observing(encoder.blocks, lambda block, *_: {"probabilities": masks[block.name]}):
            return score()

    tokens = encoder.tokens.count
    shapes = [(len(batch), block.heads, block.output_tokens or tokens, tokens) for block in encoder.blocks]
    flow = start.astype("float64")
    for gradient in reversed(gradients_at(gated, [np.ones(shape, "float32") for shape in shapes])):
        relevance = gradient.clip(0).mean(axis=1)
        flow = flow + np.einsum("bq,bqk->bk", flow[:, : relevance.shape[1]], relevance)
    # Pooled patches start with a share that is the same for every class, and would hide what this one adds.
    return encoder.as_grids(flow - start)


def grad_cam(model: keras.Model, batch: np.ndarray, score: Score) -> np.ndarray:
    candidates = list(find_layers(model))
    seen: list[tuple[int, np.ndarray]] = []

    def record(index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if len(getattr(output, "shape", ())) == 4 and output.shape[1] * output.shape[2] > 1:
            seen[:] = [(index, output)]
        return output

    with intercepting(candidates, record):
        run_eagerly(model, batch)
    if not seen:
        raise ValueError(
            f"The model {model.name!r} has no attention and no feature map to make a class map from."
        )
    index, features = seen[0][0], to_numpy(seen[0][1], "float32")

    def shifted(shifts: list[Any]) -> Any:
        def add(_: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            return output + ops.cast(shifts[0], output.dtype)

        with intercepting([candidates[index]], add):
            return score()

    (gradient,) = gradients_at(shifted, [np.zeros_like(features)])
    return scaled_to_one(np.einsum("bhwc,bc->bhw", features, gradient.mean(axis=(1, 2))).clip(0))
