"""Tiny models for tests."""

import dataclasses

import keras
import numpy as np

from keras_vit.config import EfficientNetConfig, ResNetConfig, ViTConfig, hybrid_stem
from keras_vit.layers.initializers import blank_weights
from keras_vit.models import BiT, EfficientNet, VisionTransformer

_ENCODER = dict(width=32, depth=2, heads=4, mlp_width=64, classes=5)
TINY_VIT = ViTConfig(image_size=16, patch_size=4, **_ENCODER)
TINY_HYBRID = ViTConfig(
    image_size=32, patch_size=1, stem=hybrid_stem((1, 1), width_factor=0.125, groups=2), **_ENCODER
)
TINY_BIT = ResNetConfig(image_size=32, units=(2, 1), width_factor=0.125, groups=2, classes=5)
TINY_EFFICIENTNET = EfficientNetConfig(image_size=16, width_factor=0.1, stages=2, classes=5)
FAMILIES = {"vit": TINY_VIT, "hybrid": TINY_HYBRID, "bit": TINY_BIT}
# Every option of the later families. DeiT III is DINOv2's layer scale alone, and MAE is the plain ViT.
LATER = {
    name: dataclasses.replace(TINY_VIT, position_resize="bicubic", **options)
    for name, options in {
        "dinov2": dict(layer_scale=1.0, registers=2, swiglu=True, position_grid=5, pooling="token_avg"),
        "dinov3": dict(layer_scale=1.0, registers=3, positions="rope", gelu="exact", norm_epsilon=1e-5),
        "siglip_clip": dict(
            pooling="map",
            drop_edge=True,
            image_size=18,
            embedding_norm=True,
            gelu="quick",
            projection_width=24,
        ),
    }.items()
}
_T2T = dict(token_width=8, positions="sincos1d", position_resize="bicubic", qkv_bias=False, gelu="exact")
T2T = {
    "performer": dataclasses.replace(TINY_VIT, tokens_to_token="performer", qk_scale=0.2, **_T2T),
    "transformer": dataclasses.replace(
        TINY_VIT, tokens_to_token="transformer", drop_edge=True, image_size=18, **_T2T
    ),
}


def randomize(model, seed=0):
    """Give every weight a random value: zero heads and unit scales hide mistakes."""
    rng = np.random.default_rng(seed)
    for variable in model.weights:
        shape = tuple(variable.shape)
        scale = np.prod(shape[:-1]) ** -0.5 if variable.name == "kernel" else 0.2
        values = rng.normal(size=shape) * scale + (variable.name == "gamma")
        variable.assign((np.exp(values) if variable.name == "moving_variance" else values).astype("float32"))
    return model


def randomized(config, seed=0, **options):
    """The model of `config` with random weights. It skips the slow draws that they would overwrite."""
    with blank_weights():
        build = {"vit": VisionTransformer, "resnet": BiT, "efficientnet": EfficientNet}[config.family]
        model = build(config, **options)
    return randomize(model, seed)


def pixels(size, count=2, channels=3, seed=0):
    """A batch of random 0..255 images."""
    return np.random.default_rng(seed).integers(0, 256, (count, *size, channels)).astype("float32")


def run(model, x):
    """The model's output as float32 arrays."""
    return keras.tree.map_structure(
        lambda y: keras.ops.convert_to_numpy(keras.ops.cast(y, "float32")), model.predict_on_batch(x)
    )
