"""What a training run is about to do, said before it starts."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator

import keras
import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import counted
from keras_vit.devices import cluster, device, precision
from keras_vit.models import cost, metadata_of
from keras_vit.models.graph.lookup import policy_of
from keras_vit.training.recipes.recipe import Recipe

_TOO_MANY_EPOCHS = 1000
# Less work than this takes a few minutes on a laptop, and needs no estimate.
_MANY_FLOPS = 1e13


def lines(recipe: Recipe, images: int, model: keras.Model, continued: bool) -> Iterator[str]:
    """The length of the run, its batches, its precision, and on a CPU how long it will take."""
    steps, found, where = recipe.total_steps(images), device.current(), cluster.current()
    yield (
        f"Recipe {recipe.name}: {counted(steps, 'step')} of {recipe.batch_size:,} images, "
        f"{_epochs(recipe, images):,.1f} epochs, at a learning rate of {recipe.learning_rate:g}."
    )
    numbers = recipe.precision or policy_of(model).name
    if found.has("tf32"):
        with precision.using_tf32(recipe.tf32):
            numbers += " with TF32" if precision.tf32_allowed() else " without TF32"
    at_a_time = counted(recipe.batch_size // recipe.accumulate // where.replicas, "image")
    yield (
        f"Each device ({found}) takes {at_a_time} at a time ({option('accumulate', recipe.accumulate)}), "
        f"in {numbers}{', as the run began' * continued}."
    )
    flops = cost(metadata_of(model).config).training_flops(recipe.batch_size)
    if where.platform != "cpu" or steps * flops < _MANY_FLOPS:
        return
    matrix, start = np.ones((2048, 2048), "float32"), time.perf_counter()
    matrix @ matrix
    seconds = flops * (time.perf_counter() - start) / (2 * 2048**3)
    if (hours := steps * seconds / 3600) >= 0.1:
        less = " ".join(map(option, ("model", "recipe", "steps"), ("ViTTi16", "quick", 100)))
        yield (
            f"At this CPU's best, a step takes about {seconds:,.1f} seconds, and {steps:,} steps "
            f"{hours:,.1f} hours. For less, try {less}, or lower {option('image_size')} or "
            f"{option('batch_size')}."
        )


def warn_if_too_long(recipe: Recipe, images: int) -> None:
    if (epochs := _epochs(recipe, images)) >= _TOO_MANY_EPOCHS:
        smaller = f" and a smaller {option('batch_size')}" if recipe.batch_size > images else ""
        warnings.warn(
            f"The recipe {recipe.name} means {epochs:,.0f} epochs of these {images:,} images; it was written "
            f"for far more. Give fewer {option('epochs')} or {option('steps')}{smaller}, or fine-tune with "
            f"{option('recipe', 'quick')}.",
            stacklevel=2,
        )


def _epochs(recipe: Recipe, images: int) -> float:
    """How often each image is seen. A batch larger than the data holds some images several times."""
    if recipe.epochs is not None and recipe.batch_size <= images:
        return recipe.epochs
    return recipe.total_steps(images) * recipe.batch_size / max(images, 1)
