"""A task that tiny models learn in a few steps: which colour dominates a noisy image."""

import dataclasses

import numpy as np

import keras_vit as kv
from keras_vit.models.graph.lookup import named_weights
from tests.tiny import TINY_BIT, TINY_HYBRID, TINY_VIT, randomized

NAMES = ("blue", "green", "red")
# One block each, since compiling is nearly all that these tests cost.
SHALLOW = {
    "vit": dataclasses.replace(TINY_VIT, depth=1),
    "hybrid": dataclasses.replace(
        TINY_HYBRID, depth=1, image_size=16, stem=dataclasses.replace(TINY_HYBRID.stem, units=(1,))
    ),
    "bit": dataclasses.replace(TINY_BIT, image_size=16, units=(1,)),
}


def colour_images(count, seed=0, strength=90):
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).integers(0, 256 - strength, (count, 16, 16, 3))
    return (noise + strength * np.eye(3)[::-1][labels][:, None, None]).astype("uint8"), labels


def colours(count, seed=0, **options):
    return kv.data.from_arrays(*colour_images(count, seed, **options), class_names=NAMES)


def classifier(config=SHALLOW["vit"], new_head=True, seed=0, **options):
    """Random weights stand in for pretrained ones."""
    model = randomized(dataclasses.replace(config, classes=3), seed, class_names=NAMES, **options)
    for name, variable in named_weights(model).items():
        if new_head and "head/" in name:
            variable.assign(np.zeros(variable.shape, "float32"))
    return model


def weights_of(model):
    return {name: np.array(v.numpy()) for name, v in named_weights(model).items()}


def changed(before, model):
    return {name for name, now in weights_of(model).items() if not np.array_equal(now, before[name])}
