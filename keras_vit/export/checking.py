"""Running an export beside its model."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_vit import layers
from keras_vit.data import InputSpec, iter_images
from keras_vit.inference import prepare
from keras_vit.models.graph.forward import forward
from keras_vit.models.graph.lookup import find_layers, output_activation
from keras_vit.runtimes import Exported

_IMAGES = 4
# Of the relative error. Rounding can tip a near tie in token merging, and half precision rounds everything.
_EXACT, _ROUNDED, _INT8 = 1e-3, 0.1, 0.5


def trial_batch(spec: InputSpec, images: Any) -> np.ndarray:
    """Four of `images`, or else four smooth random pictures."""
    if images is None:
        rng, size = np.random.default_rng(0), spec.size[::-1]
        planes = rng.integers(0, 256, (_IMAGES, spec.channels, 6, 6), "uint8")
        images = [
            np.dstack([np.array(Image.fromarray(p).resize(size, Image.Resampling.BICUBIC)) for p in each])
            for each in planes
        ]
    elif not (images := [x for _, x in itertools.islice(iter_images(images, spec.channels), _IMAGES)]):
        raise ValueError("images is empty; pass some to check the export on, or None.")
    return np.resize(batch := prepare(spec, images), (_IMAGES, *batch.shape[1:]))


def compare(model: keras.Model, exported: Exported, batch: np.ndarray) -> float:
    """The relative error of the export, run at batch 1 and 3. Raises if it is more than its kind explains."""
    expected = [np.asarray(each, "float64") for each in keras.tree.flatten(forward(model, batch))]
    try:
        parts = [keras.tree.flatten(exported.predict_on_batch(part)) for part in (batch[:1], batch[1:])]
    except Exception as error:  # Each runtime has errors of its own.
        raise ValueError(
            f"The export does not run, so it was not kept; try another backend. {error}"
        ) from error
    found = [np.concatenate(halves).astype("float64") for halves in zip(*parts, strict=True)]
    if [each.shape for each in found] != [each.shape for each in expected]:
        raise ValueError("The export's outputs have other shapes than the model's, so it was not kept.")
    worst = 0.0
    for ours, theirs in zip(expected, found, strict=True):
        if not np.isfinite(ours).all():
            raise ValueError("The model's output is not finite, so nothing was exported; check its weights.")
        if activation := output_activation(model):  # Probabilities near 0 and 1 would hide any error.
            ours, theirs = _logits(ours, activation), _logits(theirs, activation)
        difference, size = (np.sqrt(np.mean(each**2)) for each in (theirs - ours, ours))
        worst = float(np.max([worst, difference / max(size, 0.01)]))
    if not worst <= (limit := _limit(model, exported)):
        way_out = (
            "export it without quantize" if exported.description.quantize else "try another format or backend"
        )
        raise ValueError(
            f"The export differs from the model by {worst:.2g} of its output, where {limit:g} is allowed, "
            f"so it was not kept; {way_out}."
        )
    return worst


def _logits(probabilities: np.ndarray, activation: str) -> np.ndarray:
    if activation == "sigmoid":
        # float32 resolves little near 1.
        clipped = probabilities.clip(1e-20, 1 - 1e-3)
        return np.log(clipped / (1 - clipped))
    logits = np.log(probabilities.clip(1e-20))
    return logits - logits.mean(axis=-1, keepdims=True)


def _limit(model: keras.Model, exported: Exported) -> float:
    if exported.description.quantize:
        return _INT8
    rounds = any(
        isinstance(layer, layers.MergingBlock) or layer.compute_dtype != "float32"
        for layer in find_layers(model, (layers.TransformerBlock, layers.ResNetUnit))
    )
    # GPUs and TPUs round float32 products, and the export runs on the CPU.
    device = keras.ops.zeros(()).device
    return _ROUNDED if rounds or "cpu" not in str(getattr(device, "platform", device)).lower() else _EXACT
