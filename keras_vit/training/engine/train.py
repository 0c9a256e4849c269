"""`train`, which turns a model, data and a recipe into calls of `compile` and `fit`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import keras

from keras_vit import data
from keras_vit._utils.options import option
from keras_vit.config import variant_of
from keras_vit.data.learned import Learning
from keras_vit.devices import collectives
from keras_vit.models import describe
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.storage.migrations import kept_split
from keras_vit.storage.run import Run
from keras_vit.training.engine.continuing import continued, kept_settings
from keras_vit.training.engine.feed import Feed, Reading
from keras_vit.training.engine.fit import fit
from keras_vit.training.engine.input_rule import settle_rule
from keras_vit.training.engine.inputs import open_sources
from keras_vit.training.engine.loop import Monitoring
from keras_vit.training.engine.manifest import Manifest
from keras_vit.training.engine.result import Result
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.recipes.presets import get_recipe, usual_settings
from keras_vit.training.recipes.recipe import Recipe


def train(
    model: keras.Model,
    train: data.Dataset | Iterable[Any],
    val: data.Dataset | Iterable[Any] | None,
    recipe: str | Recipe,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    class_weights: Any = None,
    teacher: keras.Model | None = None,
    validate_every: int | None = None,
    checkpoint_every: int | None = None,
    tensorboard: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    workers: int | None = None,
    processes: int = 0,
    on_error: Literal["raise", "skip"] = "raise",
    report: bool = True,
    unknown: bool = True,
    score_seen: bool = False,
    verbose: int | str = "auto",
    **overrides: Any,
) -> Result:
    """Train a model, in place, by a recipe. With a `run_dir`, the same call continues a run that was stopped.

    The model's weights change, and it gets the data's class names and white level if it has none. What is
    compiled and fitted is another model on the same weights, which gives logits.

    A pipeline of your own is cut into the recipe's batches and is not augmented. A continued run reads on
    from the same place in it, so the run equals an unbroken one bit for bit if every pass gives the same
    images in the same order.

    Args:
        model: Any Keras classifier of images, or a keras_vit backbone for a self-supervised recipe. Its size
            and architecture stay as they are; `Recipe.adapt` applies the recipe's.
        train: A data set from `kv.data`. Or a pipeline of your own: a `tf.data` or grain data set, or a torch
            loader, of 0..255 images and class indices.
        val: The validation images, in any of those forms, or `None`. Those that the model learns from, or
            has before, are left out of the score, with their near-duplicates and groups.
        recipe: A `Recipe`, or a name from `RECIPES`.
        run_dir: A folder for `model.keras`, its report, the settings, the split, the log and the checkpoints.
        overwrite: If `run_dir` holds another run, or files of yours under a run's names, move that to
            `earlier/` there. By default the call is refused. The same run is continued either way.
        seed: The seed of the order of the images, their augmentation, and layers that the recipe adds.
        class_weights: `"balanced"`, a dict by class name, or one weight for each class.
        teacher: A Keras classifier to distil. `train` may then come from `kv.data.unlabelled`.
        validate_every: The steps between validations, each of which is one entry of the `History`. By default
            it is one pass over the images.
        checkpoint_every: The steps between checkpoints. By default one is saved every five minutes.
        tensorboard: Write TensorBoard logs into `run_dir`.
        callbacks: Keras callbacks. Their `self.model` is `model`, with its current weights.
        workers: The threads that decode images; by default one for each core, up to 16.
        processes: Decode in this many worker processes; see `kv.data.training_batches`.
        on_error: `"skip"` gives an unreadable image a weight of 0. A run that such an image stopped can be
            continued with `"skip"`.
        report: Make the `Report` of the trained model, which takes one more pass over `val`.
        unknown: Learn what the images look like, from a pass over about 1,000, so that `classify` can call
            others unknown.
        score_seen: Score all of `val`, as a published protocol may ask.
        verbose: 0 is silent, 1 shows a progress bar, and 2 prints lines. `"auto"` shows a bar in a terminal.
        **overrides: Any field of `Recipe` or `kv.data.Augmentation`, such as `epochs`, `patience` or `flip`.

    Returns:
        A `Result`, which is a Keras `History` with the `model` and its `report`.

    Raises:
        Diverged: The loss or the weights became NaN or infinite.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTTi16(weights=None, classes=train.class_names)
    kv.training.train(model, train, val, "deit", epochs=100, batch_size=256, run_dir="run")
    ```
    """
    if run_dir is None and (checkpoint_every is not None or tensorboard):
        raise ValueError(
            f"{option('checkpoint_every')} and tensorboard write to the run folder; pass {option('run_dir')}."
        )
    overrides = overrides if "augmentation" in overrides else usual_settings(recipe, train) | overrides
    begun, talks = continued(run_dir, overwrite), verbose != 0 and collectives.is_chief()
    recipe = _recipe_for(model, recipe, **kept_settings(begun, recipe, overrides) | overrides)
    report = report and val is not None
    monitoring = Monitoring(callbacks, checkpoint_every, tensorboard, verbose, report, unknown)
    described = describe(model)
    train, val = kept_split(begun, train, val)
    sources = open_sources(train, val, described, recipe, teacher, overrides)
    images = sources["train"].dataset or sources["train"]
    if settle_rule(model, images, talks, teacher, begun.settings if begun else {}):
        described = describe(model)
        sources = open_sources(train, val, described, recipe, teacher, overrides)
    # A Functional model casts its input on the device; another may not.
    reading = Reading(workers, processes, on_error, uint8=isinstance(model, keras.Function))
    learning = Learning(model, sources["train"].dataset if recipe.objective == "labels" else None, teacher)
    feed = Feed(sources, described, recipe, reading, seed, class_weights, talks, learning, score_seen)
    plan = feed.plan(validate_every)
    with (
        Trainee.by_recipe(described, model, teacher, recipe, sources, feed.seed) as trainee,
        Run.at(run_dir, "train", overwrite) as run,
    ):
        choices = {"recipe": recipe, "seed": feed.seed, "class_weights": class_weights}
        manifest = run and Manifest(run, trainee, sources, choices, skipping=on_error == "skip")
        return fit(trainee, feed, plan, monitoring, manifest)


def _recipe_for(model: keras.Model, recipe: str | Recipe, **overrides: Any) -> Recipe:
    """`get_recipe` for the model's variant."""
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"model must be a Keras model, such as keras_vit.ViTB16(), not {type(model).__name__}."
        )
    if (metadata := find_metadata(model)) is None:
        return get_recipe(recipe, **overrides)
    config = metadata.config
    recipe = get_recipe(recipe, variant_of(config), **overrides)
    if overrides.get("image_size") and "image_size" in recipe.config_changes(config):
        raise ValueError(
            f"{option('image_size', overrides['image_size'])}, but the model takes {config.image_size} and "
            "is trained in place. Resize it first: model = keras_vit.with_resolution(model, size)."
        )
    return recipe
