"""What a continued run, sweep or suite keeps from its first start."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from keras_vit.storage import migrations
from keras_vit.storage.run import Run
from keras_vit.training.recipes.presets import RECIPES, get_recipe
from keras_vit.training.recipes.recipe import Recipe

# Settings that a command chooses from the device.
_CHOSEN = ("precision", "tf32", "accumulate")


def stored_recipe(run_dir: str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """The recipe, as JSON values, of what `run_dir` would continue; `None` if it would start afresh.

    A suite or a sweep gives the recipe of its first run.
    """
    values = stored_settings(run_dir, fine_tuning=True).values()
    return next((value for value in values if isinstance(value, dict) and "augmentation" in value), None)


def stored_settings(run_dir: str | os.PathLike[str] | None, fine_tuning: bool = False) -> dict[str, Any]:
    """What `run_dir` recorded for the run or suite that it would continue; empty if it would start afresh.

    With `fine_tuning`, a folder of `auto` gives the settings of its fine-tuning.
    """
    run = _continued(run_dir, fine_tuning)
    return run.settings if run else {}


def kept_split(run_dir: str | os.PathLike[str] | None, train: Any, val: Any) -> tuple[Any, Any]:
    """`train` and `val`, divided as they were when `run_dir` began."""
    return migrations.kept_split(_continued(run_dir), train, val)


def _continued(run_dir: str | os.PathLike[str] | None, fine_tuning: bool = False) -> Run | None:
    if run_dir is None:
        return None
    run = Run(run_dir)
    try:
        run.read()
        runs = (
            run.inner_runs()
            if run.record.get("kind") in (None, "noisy_student", *["auto"] * fine_tuning)
            else [run]
        )
        return next((each for each in runs if each.has_work), None)
    except Exception:  # The run reports a store's errors when it takes the folder.
        return None


def kept_settings(
    run_dir: str | os.PathLike[str] | None, recipe: str | Recipe, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Overrides that give `recipe` the crop, flips, precision and batches with which `run_dir` began.

    What the caller chose, in `given` or in a `Recipe`, is left alone; the folder refuses it if it differs.

    Example:
        overrides = kept_settings(run_dir, "imagenet", overrides) | overrides
    """
    if (stored := stored_recipe(run_dir)) is None:
        return {}
    base, kept = get_recipe(recipe), {}
    if isinstance(recipe, str):
        kept = {name: stored[name] for name in _CHOSEN}
        if given.get("batch_size", base.batch_size) != stored["batch_size"]:
            del kept["accumulate"]  # It may not divide another batch.
        kept = {name: value for name, value in kept.items() if value != getattr(base, name)}
    # A preset under a name of the user's own has the preset's crop, which the user did not choose.
    preset = RECIPES.get(base.name, Recipe(epochs=1) if base.name == Recipe.name else base)
    own, usual, began = base.augmentation, preset.augmentation, stored["augmentation"]
    if "augmentation" not in given:
        if usual.crop_sampler == own.crop_sampler != began["crop_sampler"]:
            kept["crop_sampler"] = began["crop_sampler"]
        if own.flip is None and began["flip"]:
            kept["flip"] = True
    return {name: value for name, value in kept.items() if name not in given}
