"""One model's weights in each library's format. This runs in a process of its own, which frees the device."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
import warnings
from pathlib import Path

import numpy as np

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.models.shapes import weight_shapes


def random_checkpoint(model: str, size: int) -> kv.models.Checkpoint:
    """No weight is zero or one, and the numerics are those that every peer has."""
    config = dataclasses.replace(VARIANTS[model], image_size=(size, size), classes=1000)
    if isinstance(config, kv.ViTConfig):
        config = dataclasses.replace(config, gelu="exact", norm_epsilon=1e-6, pre_logits=False)
        if model.startswith("DINOv2"):
            config = dataclasses.replace(config, pooling="token_avg", position_grid=(37, 37))  # As released.
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in weight_shapes(config).items():
        scale = math.prod(shape[:-1]) ** -0.5 if name.endswith("kernel") else 0.1
        arrays[name] = rng.standard_normal(shape, np.float32) * scale + name.endswith("gamma")
    return kv.models.Checkpoint(config, arrays)


def main(folder: str, model: str, size: str) -> None:
    checkpoint = random_checkpoint(model, int(size))
    config = checkpoint.config
    hybrid = isinstance(config, kv.ViTConfig) and config.stem is not None
    dinov2 = model.startswith("DINOv2")
    with warnings.catch_warnings(action="ignore"):  # The check of the outputs shows whatever a format drops.
        for format in ["timm"] if hybrid else ["transformers"] if dinov2 else ["timm", "transformers"]:
            kv.checkpoints.save(checkpoint, Path(folder, format), format)
    cost = kv.models.cost(config)
    facts = {
        "flops": cost.flops,
        # For the class token alone, the last block costs next to nothing.
        "own_flops": kv.models.cost(
            dataclasses.replace(config, depth=config.depth - 1)
            if isinstance(config, kv.ViTConfig) and config.tokens.read
            else config
        ).flops,
        "bytes": 4 * cost.parameters,
        "family": "dinov2"
        if dinov2
        else "hybrid"
        if hybrid
        else "vit"
        if isinstance(config, kv.ViTConfig)
        else "bit",
    }
    Path(folder, "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
