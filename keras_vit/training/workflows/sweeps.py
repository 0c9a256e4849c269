"""The paper's protocol: choose the learning rate on held-out data, then average three runs."""

from __future__ import annotations

import functools
import inspect
import math
import os
import statistics
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit._utils.text import percent
from keras_vit.config import variant_of
from keras_vit.data import Dataset
from keras_vit.models import metadata_of
from keras_vit.models.graph.lookup import has_own_head
from keras_vit.storage.migrations import kept_split
from keras_vit.training.engine import train as engine
from keras_vit.training.engine.continuing import continued, kept_settings
from keras_vit.training.engine.loop import Diverged
from keras_vit.training.recipes.presets import get_recipe
from keras_vit.training.recipes.recipe import Recipe

_TRAINED: weakref.WeakSet[keras.Model] = weakref.WeakSet()


@dataclass(frozen=True)
class Sweep:
    """The held-out accuracy at each rate, NaN where training diverged. The lower loss breaks a tie."""

    accuracies: dict[float, float]
    best_rate: float


@dataclass(frozen=True)
class Runs:
    """The test accuracy of each run. `std` is the sample deviation, and NaN for one run."""

    accuracies: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies)

    @property
    def std(self) -> float:
        return statistics.stdev(self.accuracies) if len(self.accuracies) > 1 else math.nan

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; the deviation of one run is `None`."""
        std = None if math.isnan(self.std) else self.std
        return {"mean": self.mean, "std": std, "accuracies": list(self.accuracies)}

    def __str__(self) -> str:
        return percent(self.mean, 2)[:-1] + ("" if math.isnan(self.std) else f" ± {100 * self.std:.2f}")


def sweep(
    make_model: Callable[[], keras.Model],
    train: Dataset,
    recipe: str | Recipe,
    *,
    rates: Sequence[float] | None = None,
    held_out: Dataset | None = None,
    seed: int = 0,
    **options: Any,
) -> Sweep:
    """Choose a learning rate: train a new model with each one, and score it on held-out images.

    Args:
        make_model: A function without arguments that builds a new model for each run.
        train: A labelled data set.
        recipe: A `Recipe`, or a name from `RECIPES`.
        rates: The learning rates to try; by default the recipe's `sweep_rates`.
        held_out: The data set to score on. By default the recipe's `held_out` share of each class is taken
            out of `train`.
        seed: The seed of that split and of every run.
        **options: Keyword arguments of `train`, and recipe settings. A `run_dir` gets a folder for each
            learning rate, so that the same call continues a stopped sweep.

    Returns:
        A record of the `best_rate` and of the `accuracies` by learning rate, which are NaN where training
        diverged. The lower loss breaks a tie.

    Example:

    ```python
    train = kv.data.from_folder("parts/")
    make_model = lambda: kv.ViTB16(weights="i21k", classes=train.class_names)
    learning_rate = kv.training.sweep(make_model, train, "quick").best_rate
    ```
    """
    begun, base = continued(options.get("run_dir"), options.get("overwrite")), get_recipe(recipe)
    options = kept_settings(begun, recipe, options) | options
    rates = list(map(float, options.pop("sweep_rates", base.sweep_rates) if rates is None else rates))
    if not rates or "learning_rate" in options:
        raise ValueError(
            f"Give the learning rates to try with {base.name!r} as rates=[...], and no "
            f"{option('learning_rate')}."
        )
    if not isinstance(held_out, Dataset):
        train, held_out = train.split(base.held_out if held_out is None else held_out, seed)
    train, held_out = kept_split(begun, train, held_out)
    scores = {}
    for rate in rates:
        try:
            settings: dict[str, Any] = _inside(options, f"rate_{rate:g}") | {"learning_rate": rate}
            scores[rate] = train_new_model(make_model, train, held_out, recipe, seed, **settings)[1]
        except Diverged:
            warnings.warn(f"Training diverged at the learning rate {rate:g}, which is skipped.", stacklevel=2)
    if not scores:
        raise Diverged(f"Training diverged at every learning rate of {rates}; try lower ones.")
    best = max(scores, key=lambda rate: (scores[rate]["val_accuracy"], -scores[rate]["val_loss"]))
    return Sweep({rate: scores[rate]["val_accuracy"] if rate in scores else math.nan for rate in rates}, best)


def repeat(
    make_model: Callable[[], keras.Model],
    train: Dataset,
    test: Dataset,
    recipe: str | Recipe,
    *,
    runs: int = 3,
    seed: int = 0,
    **options: Any,
) -> Runs:
    """Train a new model several times with different seeds, and score each on a test set.

    Args:
        make_model: A function without arguments that builds a new model for each run.
        train: The labelled data set to train on.
        test: The labelled data set to score on.
        recipe: A `Recipe`, or a name from `RECIPES`.
        runs: The number of runs.
        seed: The first run's seed. Each later run takes the next number.
        **options: Keyword arguments of `train`, and recipe settings. A `run_dir` gets a folder for each seed.

    Returns:
        A record of the runs' `accuracies`, from 0 to 1, their `mean`, and their sample standard deviation
        `std`.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    make_model = lambda: kv.ViTB16(weights="i21k", classes=train.class_names)
    runs = kv.training.repeat(make_model, train, test, "quick", learning_rate=0.003)
    print(f"{runs.mean:.2%} ± {runs.std:.2%}")
    ```
    """
    if not isinstance(test, Dataset):
        raise ValueError(f"test must be a keras_vit data set, not a {type(test).__name__}.")
    begun = continued(options.get("run_dir"), options.get("overwrite"))
    options = kept_settings(begun, recipe, options) | options
    seeds = range(seed, seed + whole_number("runs", runs))
    run = functools.partial(train_new_model, make_model, train, test, recipe)
    return Runs(tuple(run(s, **_inside(options, f"seed_{s}"))[1]["val_accuracy"] for s in seeds))


def _inside(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """`options` for the run in that folder of their `run_dir`."""
    run_dir = options.get("run_dir")
    return options | {"run_dir": None if run_dir is None else os.path.join(run_dir, folder)}


def train_new_model(
    make_model: Callable[[], keras.Model],
    train: Dataset,
    test: Dataset,
    recipe: str | Recipe,
    seed: int,
    run_dir: str | os.PathLike[str] | None,
    **options: Any,
) -> tuple[keras.Model, dict[str, float]]:
    """One run on a new model, adapted to the recipe: the trained model, and its last figures."""
    if isinstance(make_model, keras.Model) or not callable(make_model):
        raise ValueError(
            "make_model must be a function that builds a new model, since each run starts afresh."
        )
    keras.utils.set_random_seed(seed)
    model = make_model()
    if model in _TRAINED:
        raise ValueError(
            "make_model gave a model that an earlier run trained; it must build a new one each time."
        )
    recipe, options = recipe_and_options(model, recipe, options)
    # A user's own model cannot be rebuilt, and `train` says so if that matters.
    model = recipe.adapt(model) if has_own_head(model) else model
    _TRAINED.add(model)
    if train.regression:
        raise ValueError("Sweeps and repeats compare accuracies, which a regression lacks; use fine_tune.")
    options = {"report": False, "unknown": False} | options
    options.setdefault("validate_every", max(recipe.total_steps(len(train)), 1))
    history = engine.train(model, train, test, recipe, run_dir=run_dir, seed=seed, **options)
    return model, {name: values[history.kept_epoch] for name, values in history.history.items()}


def recipe_and_options(
    model: keras.Model, recipe: str | Recipe, options: dict[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    """The model's recipe with those of `options` that are its settings, and the rest, for `train`."""
    arguments = inspect.signature(engine.train).parameters
    overrides = {name: value for name, value in options.items() if name not in arguments}
    variant = variant_of(metadata_of(model).config) if has_own_head(model) else None
    rest = {name: value for name, value in options.items() if name in arguments}
    return get_recipe(recipe, variant, **overrides), rest
