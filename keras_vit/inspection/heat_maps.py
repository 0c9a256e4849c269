"""A report's heat maps: for any classifier, and for a ViT at little more than the cost of predicting."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit import layers
from keras_vit.inference.forward import forward
from keras_vit.inference.loop import iter_prepared
from keras_vit.inspection.encoder import SECOND, encoder_of, scaled_to_one, vit_in
from keras_vit.inspection.relevance import grad_cam
from keras_vit.inspection.watching import (
    gradients_at,
    intercepting,
    observing,
)
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.models import describe
from keras_vit.models.graph.lookup import blocks_of, has_layer, is_joined
from keras_vit.models.logits import logits_of

# From a batch of one image and a weight for each logit, to a map of `(rows, columns)`.
Method = Callable[[np.ndarray, np.ndarray], np.ndarray]

_CELLS = 5


def heat_maps_of(model: Any, images: Any, weights: np.ndarray) -> np.ndarray:
    """Where the evidence is for each image's weighted sum of logits: `(images, rows, columns)`, 0 to 1."""

    def by(method: Method) -> np.ndarray:
        pairs = zip(iter_prepared(model, images, 1), weights.astype("float32"), strict=True)
        return scaled_to_one(np.nan_to_num([method(*pair) for pair in pairs]).clip(0))

    if isinstance(model, keras.Model) and describe(model).output != "scores":
        # Merged tokens, several ViTs, a user's block or a step without a gradient leave only occlusion.
        with contextlib.suppress(ValueError, NotImplementedError):
            is_vit = has_layer(model, layers.TransformerBlock)
            return by(direct_effects(model) if is_vit else _by_grad_cam(model))
    return by(occlusion(model))


def direct_effects(model: keras.Model) -> Method:
    """What each patch adds to the score, by its own MLPs and through the attention paid to it.

    Every block adds to the tokens, so the score is a sum of such terms (Gandelsman, Efros and Steinhardt,
    2024). A term is the gradient of a factor of 1 on it. That gradient follows only the residual path and
    enters no branch, which spares most of the backward pass.
    """
    names = (None, SECOND) if any(is_joined(each, model) for each in blocks_of(model)) else (None,)
    encoders, logits = [encoder_of(model, name) for name in names], logits_of(model)
    blocks = [block for encoder in encoders for block in encoder.blocks]
    entrances = [norm for block in blocks for norm in (block.attention_norm, block.mlp_norm)]
    ends = np.cumsum([0, *(encoder.tokens.count for encoder in encoders)]).tolist()
    norms = [each for each in vit_in(model, None).layers if isinstance(each, keras.layers.LayerNormalization)]

    def linear(index: int, call: Callable[..., Any], x: Any) -> Any:
        # A norm's output does not grow with its input, so a token's terms would always sum to 0.
        spread = ops.sqrt(ops.var(ops.cast(x, "float32"), axis=-1, keepdims=True) + 1e-12)
        y, shift = call(x), norms[index].beta if norms[index].center else 0.0
        return (y - shift) * ops.cast(spread / ops.stop_gradient(spread), y.dtype) + shift

    def score(every_factor: Any, batch: Any, weights: Any) -> Any:
        def masks(block: layers.TransformerBlock, x: Any, _: Any) -> dict[str, Any]:
            second = is_joined(block, model)
            factors = every_factor[ends[second] : ends[second + 1]]
            if tuple(x.shape[:2]) != (1, factors.shape[0]):
                raise ValueError("The model does not call its ViT on the image as it is.")
            # A block takes them for its dropout masks, which it scales up.
            return {
                "probabilities": factors * (1 - block.attention_dropout_rate),
                "mlp": factors[: block.output_tokens, None] * (1 - block.dropout_rate),
            }

        with (
            observing(blocks, masks),
            intercepting(entrances, lambda _, call, x: ops.stop_gradient(call(x))),
            intercepting(norms, linear),
        ):
            return _weighted(logits, batch, weights)

    gradient = _gradient_function(logits, score)

    def method(batch: np.ndarray, weights: np.ndarray) -> np.ndarray:
        every_term, total = gradient(np.ones(ends[-1], "float32"), batch, weights), np.zeros(1)
        for encoder, terms in zip(encoders, np.split(every_term, ends[1:-1]), strict=True):
            # What every patch adds says nothing of where the evidence is.
            terms = terms[encoder.tokens.prefix :] - np.median(terms[encoder.tokens.prefix :])
            grids = zip(encoder.tokens.grid, encoders[0].tokens.grid, strict=True)
            rows, columns = (interpolation_matrix(a, b, "bilinear") * a / b for a, b in grids)
            total = total + rows @ terms.reshape(encoder.tokens.grid) @ columns.T
        return total

    return method


def _by_grad_cam(model: keras.Model) -> Method:
    logits = logits_of(model)
    return lambda batch, weights: grad_cam(model, batch, lambda: _weighted(logits, batch, weights))[0]


def occlusion(model: Any) -> Method:
    """How far the score falls when a square of 2x2 cells takes the image's mean colour."""
    output = describe(model).output

    def method(batch: np.ndarray, weights: np.ndarray) -> np.ndarray:
        hidden = np.zeros(((_CELLS - 1) ** 2 + 1, _CELLS, _CELLS), bool)
        for mask, (y, x) in zip(hidden[1:], itertools.product(range(_CELLS - 1), repeat=2), strict=True):
            mask[y : y + 2, x : x + 2] = True
        rows, columns = (np.arange(side) * _CELLS // side for side in batch.shape[1:3])
        copies = np.where(hidden[:, rows][:, :, columns, None], batch.mean(axis=(0, 1, 2)), batch)
        values = np.asarray(forward(model, copies, len(copies)), "float64")
        if output != "logits":
            odds = values if output == "softmax" else values / (1 - values).clip(1e-7)
            values = np.log(odds.clip(1e-37))
        return np.tensordot((values[0] - values) @ weights, hidden, 1) / hidden.sum(axis=0)

    return method


def _weighted(logits: keras.Model, batch: Any, weights: Any) -> Any:
    values = logits(ops.convert_to_tensor(batch), training=False)
    return ops.sum(ops.cast(values, "float32") * ops.convert_to_tensor(weights))


def _gradient_function(model: keras.Model, score: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """The gradient of `score` by its first argument. JAX would compile each operation apart, for seconds."""
    if keras.backend.backend() != "jax":
        return lambda first, *rest: gradients_at(lambda tensors: score(*tensors, *rest), [first])[0]
    import jax

    def stateless(first: Any, values: list[Any], *rest: Any) -> Any:
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            return score(first, *rest)

    compiled = jax.jit(jax.grad(stateless))
    return lambda first, *rest: np.asarray(compiled(first, [each.value for each in model.variables], *rest))
