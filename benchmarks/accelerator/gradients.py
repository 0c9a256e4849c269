"""Outputs and gradients of small models with B/16's 197 tokens and head width, and every weight random.

python -m benchmarks.accelerator.gradients FILE.npz CASE,CASE PRECISION... writes them for one backend.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator

import keras_vit as kv

# isort: split
import keras
import numpy as np

_VIT = kv.ViTConfig(image_size=(56, 56), patch_size=4, width=128, depth=2, heads=2, mlp_width=256, classes=10)
_STEM = kv.hybrid_stem((1,), width_factor=0.5)
# Each config, and whether its blocks are recomputed in the backward pass.
CASES = {
    "vit": (_VIT, False),
    "remat": (_VIT, True),
    "hybrid": (dataclasses.replace(_VIT, patch_size=1, stem=_STEM, pooling="map", depth=1), False),
}


def results(case: str, precision: str) -> Iterator[tuple[str, np.ndarray]]:
    config, remat = CASES[case]
    model = kv.VisionTransformer(config, classifier_activation=None, dtype=precision)
    rng = np.random.default_rng(0)
    for variable in model.weights:
        scale = np.prod(variable.shape[:-1]) ** -0.5 if variable.name == "kernel" else 0.2
        variable.assign(rng.normal(variable.name == "gamma", scale, variable.shape).astype("float32"))
    for block in kv.models.blocks_of(model):
        block.remat = remat
    images = rng.integers(0, 256, (4, *config.image_size, 3)).astype("float32")
    yield "outputs", model.predict_on_batch(images)
    before = np.concatenate([array.ravel() for array in model.get_weights()])
    model.compile(keras.optimizers.SGD(1.0), kv.training.SoftmaxCrossEntropy())
    model.train_on_batch(images, np.eye(4, 10, dtype="float32"))
    yield "gradients", before - np.concatenate([array.ravel() for array in model.get_weights()])


if __name__ == "__main__":
    path, cases, *precisions = sys.argv[1:]
    found = {
        f"{case} {precision} {name}": array
        for case in cases.split(",")
        for precision in precisions
        for name, array in results(case, precision)
    }
    np.savez(path, allow_pickle=False, **found)
