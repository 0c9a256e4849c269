"""The settings that a script or command takes from the device, or from the run that it continues."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from keras_vit import data
from keras_vit._utils.options import option
from keras_vit.config import Config
from keras_vit.devices import cluster, collectives, device
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows import memory

# Where the memory is not known: Google's code gives a device 8 images of 384 px.
_PIXELS_AT_A_TIME = 8 * 384**2
# A shorter run would spend more on starting worker processes than they save.
_IMAGES_FOR_PROCESSES = 10_000


def for_device(
    recipe: Recipe,
    config: Config,
    given: Collection[str] = (),
    stored: Mapping[str, Any] | None = None,
    teacher: Config | None = None,
) -> Recipe:
    """`recipe` with the device's fastest precision, and batches that fit it. Every process calls this.

    Args:
        given: The fields that the user set, which stay.
        stored: The recipe of the run that is being continued. Its values stay too, whatever the device.
    """
    found = device.current()
    changes: dict[str, Any]
    if stored is not None:
        changes = {name: stored.get(name) for name in ("precision", "tf32")}
        if recipe.batch_size == stored["batch_size"]:  # It may not divide another batch.
            changes["accumulate"] = stored["accumulate"]
    else:
        changes = {"precision": "mixed_bfloat16"} if found.has("bfloat16") else {}
        changes |= {"tf32": True} if found.has("tf32") else {}
    recipe = recipe.replace(**{name: value for name, value in changes.items() if name not in given})
    if "accumulate" in (*given, *changes):
        return recipe
    return recipe.replace(accumulate=_accumulate(recipe, config, found.memory, teacher))


def chosen(recipe: Recipe) -> dict[str, Any]:
    """What `for_device` settled, for a workflow that looks up its own recipes."""
    return {name: getattr(recipe, name) for name in ("accumulate", "precision", "tf32")}


def processes(recipe: Recipe, images: int) -> int:
    is_long = recipe.total_steps(images) * recipe.batch_size >= _IMAGES_FOR_PROCESSES
    return data.default_processes() if is_long else 0


def _accumulate(recipe: Recipe, config: Config, available: int | None, teacher: Config | None) -> int:
    where = cluster.current()
    if recipe.batch_size % where.replicas:  # No cut mends that, and `train` says so.
        return recipe.accumulate
    if available is None:
        images = _PIXELS_AT_A_TIME // math.prod(config.image_size)
        return memory.fewest_batches(recipe.batch_size, where.replicas, images)
    shards = {"data": 1, "sharded": where.devices, "tensor": where.devices // where.replicas}[where.layout]
    fused = where.backend == "torch" and where.platform != "mps"  # Apple's kernel is for prediction only.
    need = memory.footprint(config, recipe, weight_shards=shards, fused_attention=fused, teacher=teacher)
    # All processes must cut a step alike.
    available = int(collectives.gather(available).min())
    if not (images := need.images_in(available)):
        warnings.warn(
            f"One image at a time may need {(need.fixed + need.per_image) / 2**30:.1f} GiB, and a device has "
            f"{available / 2**30:.1f}. If it runs out, try {option('remat', True)}, "
            f"{option('layout', 'sharded')} on several devices, or a smaller model.",
            stacklevel=3,
        )
    return memory.fewest_batches(recipe.batch_size, where.replicas, images)
