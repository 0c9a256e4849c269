"""What a continued run, sweep or suite keeps from its first start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keras_vit.storage.run import Run, RunDir
from keras_vit.training.recipes.presets import RECIPES, get_recipe
from keras_vit.training.recipes.recipe import Recipe

# Settings that a command chooses from the device.
_CHOSEN = ("precision", "tf32", "accumulate")


def continued(run_dir: RunDir | None, overwrite: Any = False, fine_tuning: bool = False) -> Run | None:
    """The run or suite in `run_dir` whose choices bind; `None` if there is none, or with `overwrite`.

    A sweep gives its first run. With `fine_tuning`, a folder of `auto` gives the run of its fine-tuning.
    """
    if run_dir is None or overwrite:
        return None
    run = Run(run_dir)
    try:
        has_inner = run.read().record.get("kind") in (None, "noisy_student", *["auto"] * fine_tuning)
        return next((each for each in (run.inner_runs() if has_inner else [run]) if each.has_work), None)
    except Exception:  # The run reports a store's errors when it takes the folder.
        return None


def stored_recipe(run: Run | None) -> dict[str, Any] | None:
    """As JSON values. A suite gives its first."""
    values = run.settings.values() if run else ()
    return next((value for value in values if isinstance(value, dict) and "augmentation" in value), None)


def kept_settings(run: Run | None, recipe: str | Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides that give `recipe` the crop, flips, precision and batches with which `run` began.

    What the caller chose, in `given` or in a `Recipe`, is left alone; the folder refuses it if it differs.
    """
    if (stored := stored_recipe(run)) is None:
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
