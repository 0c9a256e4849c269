"""Small random checkpoints that need no peer library and build no model."""

import dataclasses
import json
import re
import warnings

import numpy as np

from keras_vit import checkpoints
from keras_vit.config import ResNetConfig, ViTConfig, hybrid_stem
from keras_vit.models import Checkpoint
from keras_vit.models.shapes import weight_shapes

VIT = ViTConfig(image_size=16, patch_size=4, width=24, depth=2, heads=3, mlp_width=40, classes=5)
# The smallest ResNets whose layers divide into the 32 groups that the formats assume.
HYBRID = dataclasses.replace(VIT, image_size=32, patch_size=1, stem=hybrid_stem((1, 2), width_factor=0.5))
BIT = ResNetConfig(image_size=32, units=(3, 4), width_factor=0.5, classes=5)


def random_checkpoint(config, seed=0, **fields):
    rng, arrays = np.random.default_rng(seed), {}
    for name, shape in weight_shapes(config).items():
        scale = np.prod(shape[:-1]) ** -0.5 if name.endswith("kernel") else 0.2
        arrays[name] = rng.standard_normal(shape, "float32") * np.float32(scale) + name.endswith("gamma")
        arrays[name] = np.exp(arrays[name]) if name.endswith("moving_variance") else arrays[name]
    return Checkpoint(config, arrays, **fields)


def save_quietly(checkpoint, path, format, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* format cannot record")
        checkpoints.save(checkpoint, path, format, **options)
    return path


def assert_same_arrays(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def npz_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def as_big_vision(arrays):
    """The arrays of an original `.npz` under big_vision's names, whose positions have no class row."""
    result = {}
    for name, array in arrays.items():
        if name.endswith("pos_embedding"):
            name, array = "pos_embedding", array[:, int("cls" in arrays) :]
        for old, new in (
            ("Attention_1", "Attention_0"),
            ("LayerNorm_2", "LayerNorm_1"),
            ("MlpBlock_3", "MlpBlock_0"),
        ):
            name = name.replace(old, new)
        result[name] = array
    return result


def scanned(arrays):
    """The blocks stacked along a new first axis, as `flax.linen.scan` stores them."""
    stacks = {}
    for name, array in arrays.items():
        stacks.setdefault(re.sub(r"encoderblock_\d+", "encoderblock", name), []).append(array)
    return {name: np.stack(stack) if "encoderblock" in name else stack[0] for name, stack in stacks.items()}
