"""What a training run is about to do, said before it starts."""

from __future__ import annotations

import warnings
from typing import Any

from keras_vit_cli import messages

_TOO_MANY_EPOCHS = 1000


def say_data(train: Any, held_out: Any) -> None:
    messages.say(f"Training on {train.summary()}.")
    messages.say("Nothing is held out." if held_out is None else f"Holding out {held_out.summary()}.")


def say_recipe(recipe: Any, images: int, model: Any, run_dir: str, processes: int) -> None:
    """The length of the run, its batches and its precision."""
    from keras_vit.devices import cluster, device, precision
    from keras_vit.models.graph.lookup import policy_of
    from keras_vit.training.engine import continuing

    steps, found = recipe.total_steps(images), device.current()
    at_a_time = recipe.batch_size // recipe.accumulate // cluster.current().replicas
    messages.say(
        f"Recipe {recipe.name}: {messages.count(steps, 'step')} of {recipe.batch_size:,} images, "
        f"{_epochs(recipe, images):,.1f} epochs, at a learning rate of {recipe.learning_rate:g}."
    )
    numbers = recipe.precision or policy_of(model).name
    if found.has("tf32"):
        with precision.using_tf32(recipe.tf32):
            numbers += " with TF32" if precision.tf32_allowed() else " without TF32"
    kept = "" if continuing.stored_recipe(run_dir) is None else ", as the run began"
    messages.say(
        f"Each device ({found}) takes {messages.count(at_a_time, 'image')} at a time "
        f"(--accumulate={recipe.accumulate}), in {numbers}{kept}."
    )
    if processes > 0:
        messages.say(f"{processes} worker processes prepare the images.")


def warn_if_too_long(recipe: Any, images: int) -> None:
    if (epochs := _epochs(recipe, images)) >= _TOO_MANY_EPOCHS:
        smaller = " and a smaller --batch_size" if recipe.batch_size > images else ""
        warnings.warn(
            f"The recipe {recipe.name} means {epochs:,.0f} epochs of these {images:,} images; it was written "
            f"for far more. Give fewer --epochs or --steps{smaller}, or fine-tune with --recipe=quick.",
            stacklevel=2,
        )


def _epochs(recipe: Any, images: int) -> float:
    """How often each image is seen. A batch larger than the data holds some images several times."""
    if recipe.epochs is not None and recipe.batch_size <= images:
        return recipe.epochs
    return recipe.total_steps(images) * recipe.batch_size / max(images, 1)
