"""What a continued run, sweep or suite keeps from its first start, when the defaults have changed since."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from keras_vit.storage.folder import RunFolder
from keras_vit.training.engine import checkpoints
from keras_vit.training.recipes.presets import RECIPES, get_recipe
from keras_vit.training.recipes.recipe import Recipe

# Settings that a command chooses from the device, each with the value that a folder means by leaving it out.
_CHOSEN = {"precision": None, "tf32": None, "accumulate": 1}
_INNER_RUNS = ("rate_", "seed_", "round_")


def stored_recipe(run_dir: str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """The recipe, as JSON values, of what `run_dir` would continue; `None` if it would start afresh.

    A suite or a sweep gives the recipe of its first run. Added fields are absent at their defaults.
    """
    values = stored_settings(run_dir).values()
    return next((value for value in values if isinstance(value, dict) and "augmentation" in value), None)


def stored_image_count(run_dir: str | os.PathLike[str] | None) -> int | None:
    """The training and held-out images of the run that `run_dir` would continue, if there is one."""
    parts = stored_settings(run_dir).get("data")
    return sum(part["images"] or 0 for part in parts.values()) if parts else None


def stored_settings(run_dir: str | os.PathLike[str] | None) -> dict[str, Any]:
    """What `run_dir` recorded for the run or suite that it would continue; empty if it would start afresh."""
    if run_dir is None:
        return {}
    folder = RunFolder(run_dir)
    try:
        stored = folder.read_settings()
    except Exception:  # The run reports a store's errors when it takes the folder.
        return {}
    if not (stored and stored.get("settings")):
        runs = [folder.address(name) for name in folder.names_in("") if name.startswith(_INNER_RUNS)]
        return next(filter(None, map(stored_settings, runs)), {})
    return (
        stored.get("settings", {})
        if "protocol" in stored["run"] or checkpoints.checkpoint_names(folder)
        else {}
    )


def kept_settings(
    run_dir: str | os.PathLike[str] | None, recipe: str | Recipe, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Overrides that give `recipe` the crop, precision and batches with which `run_dir` began.

    What the caller chose, in `given` or in a `Recipe`, is left alone; the folder refuses it if it differs.

    Example:
        overrides = kept_settings(run_dir, "imagenet", overrides) | overrides
    """
    if (stored := stored_recipe(run_dir)) is None:
        return {}
    base, kept = get_recipe(recipe), {}
    if isinstance(recipe, str):
        kept = {name: stored.get(name, absent) for name, absent in _CHOSEN.items()}
        if given.get("batch_size", base.batch_size) != stored.get("batch_size"):
            del kept["accumulate"]  # It may not divide another batch.
        kept = {name: value for name, value in kept.items() if value != getattr(base, name)}
    # A preset under a name of the user's own has the preset's crop, which the user did not choose.
    preset = RECIPES.get(base.name, Recipe(epochs=1) if base.name == Recipe.name else base)
    sampler = stored["augmentation"].get("crop_sampler", "torchvision")
    if (
        "augmentation" not in given
        and preset.augmentation.crop_sampler == base.augmentation.crop_sampler != sampler
    ):
        kept["crop_sampler"] = sampler
    return {name: value for name, value in kept.items() if name not in given}
