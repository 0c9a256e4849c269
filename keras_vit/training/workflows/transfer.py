"""The code that `vtab` and `table2` share: new classifiers, and the folder of their results."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import keras

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit.data import Dataset
from keras_vit.devices import collectives
from keras_vit.layers import Preprocessor
from keras_vit.models.graph.fingerprint import settings_of, weights_hash
from keras_vit.models.graph.lookup import find_layers, find_metadata
from keras_vit.models.surgery import with_head
from keras_vit.storage import migrations
from keras_vit.storage.run import Run, RunDir
from keras_vit.training.engine import manifest
from keras_vit.training.engine.continuing import continued, kept_settings
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.results import Ledger
from keras_vit.training.workflows.sweeps import recipe_and_options

Start: TypeAlias = keras.Model | Callable[[Sequence[str]], keras.Model]


def as_published(run_dir: RunDir | None, recipe: str | Recipe, options: dict[str, Any]) -> dict[str, Any]:
    """A published protocol scores its whole test set, also any twins of its training images."""
    kept = kept_settings(continued(run_dir, options.get("overwrite")), recipe, options)
    return {"score_seen": True, "unknown": False} | kept | options


def classifier(start: Start, class_names: Sequence[str]) -> keras.Model:
    """A new model to fine-tune on those classes."""
    if isinstance(start, keras.Model):
        if not find_metadata(start):
            raise ValueError(
                f"The model {start.name!r} was not built by keras_vit, so its head cannot be replaced; pass "
                "a function from class names to a new classifier in its place."
            )
        return with_head(start, class_names)
    if not callable(start):
        raise ValueError(
            f"model must be a keras_vit model or a function from class names to a classifier, not {start!r}."
        )
    return start(class_names)


def kept_start(start: Start, run_dir: RunDir | None, options: Mapping[str, Any]) -> Start:
    """`start`, whose new heads keep its centre crop if the suite in `run_dir` began so."""
    metadata = find_metadata(start) if isinstance(start, keras.Model) else None
    if not metadata or run_dir is None or options.get("overwrite"):
        return start
    if not migrations.kept_the_crop(Run(run_dir).read().record, manifest.plain(metadata.preprocessing)):
        return start

    def as_begun(class_names: Sequence[str]) -> keras.Model:
        model = with_head(start, class_names)
        first = next(find_layers(model, Preprocessor))
        first.metadata = dataclasses.replace(first.metadata, preprocessing=metadata.preprocessing)
        return model

    return as_begun


def open_ledger(
    protocol: str,
    start: Start,
    recipes: Mapping[str, str | Recipe],
    run_dir: RunDir | None,
    keep_models: bool,
    options: dict[str, Any],
    **settings: Any,
) -> AbstractContextManager[Ledger]:
    """A ledger that is tied to the starting weights and to every setting of the recipes."""
    if settings.get("test_images") is not None:  # A wrong value, once recorded, would spoil the folder.
        whole_number("test_images", settings["test_images"])
    keras.utils.set_random_seed(0)
    model = classifier(start, ("first", "second"))
    if frozen := [index for index, variable in enumerate(model.weights) if not variable.trainable]:
        settings["frozen_weights"] = frozen
    described = {name: recipe_and_options(model, recipe, options)[0] for name, recipe in recipes.items()}
    identity = manifest.described(model) | {"weights": weights_hash(model.weights)}
    values = {"model": identity, "class_weights": options.get("class_weights")} | described | settings
    overwrite = options.get("overwrite", False)
    hashed: dict[str, Any] = {"model": model, "layers": settings_of(model)}
    return Ledger.at(run_dir, protocol, manifest.plain(values), keep_models, overwrite, **hashed)


def chosen(argument: str, given: Sequence[str] | None, choices: Sequence[str]) -> list[str]:
    """`given`, checked and without repeats; all `choices` if it is `None`."""
    names = choices if given is None else [given] if isinstance(given, str) else given
    if not names:
        raise ValueError(f"{argument} is empty; name some of {', '.join(choices)}.")
    for name in names:
        check_choice(argument, name, tuple(choices))
    return list(dict.fromkeys(names))


def first_images(test: Dataset, count: int | None) -> Dataset:
    return test if count is None else test.subset(slice(whole_number("test_images", count)))


def announce(text: str, options: Mapping[str, Any]) -> None:
    if options.get("verbose") != 0 and collectives.is_chief():
        print(text, file=sys.stderr)
