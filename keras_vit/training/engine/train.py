"""`fine_tune` and `train`, which turn a model, data and a recipe into calls of `compile` and `fit`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import keras

from keras_vit import data
from keras_vit._utils.checks import check_choice, whole_number
from keras_vit.config import variant_of
from keras_vit.data.leaks import warn_of_leaks
from keras_vit.data.streams import is_stream
from keras_vit.devices import cluster, collectives, precision
from keras_vit.layers.batch_norm import STATISTICS
from keras_vit.models import ModelDescription, blocks_of, cost, describe, metadata_of
from keras_vit.models.graph.logits import logits_of
from keras_vit.models.graph.lookup import find_metadata, policy_of
from keras_vit.probes import head
from keras_vit.storage.folder import RunFolder
from keras_vit.training.engine import batch_statistics, inputs, manifest, resumable_fit
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.engine.continuing import kept_settings, stored_settings
from keras_vit.training.engine.trainee import copy_back, copy_in, restoring_flags, working_copy
from keras_vit.training.engine.user_callbacks import seeing_the_classifier
from keras_vit.training.objectives.distillation import Distiller
from keras_vit.training.objectives.losses import ClassMean, accuracy_metric
from keras_vit.training.objectives.mae import MaskedAutoencoder
from keras_vit.training.objectives.masked_patches import MaskedPatchPredictor
from keras_vit.training.objectives.pseudo_labels import added_part, labelled_part
from keras_vit.training.optim import layerwise
from keras_vit.training.optim.optimizers import LossScaling
from keras_vit.training.recipes.presets import get_recipe
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.auto import procedure

_STEPS_WITHOUT_EPOCHS = 1000
_DISTILLING = ("distillation", "distillation_weight", "temperature")
# Weights that no run trains, and that so make no step cheaper.
_NEVER_TRAINED = (*STATISTICS, "fixed_table", "random_features")


def fine_tune(
    model: keras.Model | Sequence[keras.Model],
    train: data.Dataset | Iterable[Any],
    val: data.Dataset | Iterable[Any] | None = None,
    recipe: str | Recipe | None = None,
    **options: Any,
) -> keras.callbacks.History:
    """Train a pretrained model, in place, on a new task. The defaults suit a few hundred images on a laptop.

    A new head first starts from the linear probe, a ridge regression on the model's features. Then the whole
    model trains for one epoch. The defaults given below are those of the recipe `"quick"`.

    `recipe="auto"` chooses by cross-validation which layers the head reads, scores that choice on other
    images, and writes a report. Its classifier may need other layers than `model`, so use the result's
    `.model`. It tries fine-tuning only if you give `epochs` or `steps`, and keeps that if it is better. It
    decides `probe`, `keep_best`, `patience` and `metric` itself.

    Args:
        model: A classifier for the data's classes. For `"auto"`, any keras_vit model, or a list to choose
            from.
        train: The training images: a data set from `kv.data`, or a pipeline of your own as for `train`.
        val: The validation images. `"auto"` needs none, and uses them only for its score.
        recipe: A `Recipe`, a name from `RECIPES`, or `"auto"`. By default it is `"quick"`, or
            `"quick_zero_head"` where there is no probe.
        **options: Any keyword argument of `train`, and any field of `Recipe` or `kv.data.Augmentation`. The
            usual ones follow.

    Keyword Args:
        run_dir: A folder for `model.keras`, the log and the checkpoints. The same call continues a stopped
            run.
        epochs: The passes over the training images; by default 1. With 0, only the probe is fitted.
        batch_size: The images in one update; by default 16.
        learning_rate: The peak learning rate; by default 0.001.
        probe: `False` starts from the paper's zero head, with the learning rate of 0.03 that it needs.
        class_weights: `"balanced"`, a dict by class name, or one weight for each class.
        keep_best: End with the weights of the epoch that scored best on `val`.
        patience: Stop after this many epochs without a better score, and keep the best.
        metric: That score: `"accuracy"` (the default), `"balanced_accuracy"`, `"f1"` or `"loss"`.
        crop: `False` turns off the random crops.
        flip: `False` turns off the left-right flips, as text needs.
        last_blocks: Train only this many blocks at the end, and the head.
        lora_rank: Train only the head and LoRA adapters of this rank.
        precision: `"mixed_bfloat16"` or `"mixed_float16"`, for an accelerator.
        callbacks: A list of Keras callbacks.
        seed: The seed of the order of the images and their augmentation.
        on_error: `"skip"` goes on without unreadable images.
        verbose: 0 prints no progress.
        cache_dir: For `"auto"` only: the folder that keeps the features between runs.

    Returns:
        A Keras `History`. That of `"auto"` also has the classifier as `model`, its `Report` as `report`, and
        what was chosen as `choice`.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    history = kv.training.fine_tune(model, train, val, epochs=5, keep_best=True, run_dir="run")

    # Or let "auto" choose, with no validation set.
    parts = kv.data.from_folder("parts/")
    result = kv.training.fine_tune(kv.ViTB16(), parts, recipe="auto", run_dir="auto")
    print(result.report.summary())
    ```
    """
    if isinstance(recipe, str) and recipe == "auto":
        return procedure.run(model, train, val, _train, **options)
    if recipe is None:
        # Without labels there is no probe, and a zero head needs its higher rate.
        probing = options.get("probe", True) and getattr(train, "labelled", True) and head.head_layers(model)
        recipe = "quick" if probing else "quick_zero_head"
    return _train(model, train, val, recipe, **options)


def train(
    model: keras.Model,
    train: data.Dataset | Iterable[Any],
    val: data.Dataset | Iterable[Any] | None,
    recipe: str | Recipe,
    *,
    run_dir: str | os.PathLike[str] | None = None,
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
    verbose: int | str = "auto",
    **overrides: Any,
) -> keras.callbacks.History:
    """Train a model, in place, by a recipe. With a `run_dir`, the same call continues a run that was stopped.

    Only the model's weights change. What is compiled and fitted is another model on the same weights, which
    gives logits.

    A pipeline of your own is cut into the recipe's batches and is not augmented. A continued run reads on
    from the same place in it, so the run equals an unbroken one bit for bit if every pass gives the same
    images in the same order.

    Args:
        model: Any Keras classifier of images, or a keras_vit backbone for a self-supervised recipe. Its size
            and architecture stay as they are; `Recipe.adapt` applies the recipe's.
        train: A data set from `kv.data`. Or a pipeline of your own: a `tf.data` or grain data set, or a torch
            loader, of 0..255 images and class indices.
        val: The validation images, in any of those forms, or `None`.
        recipe: A `Recipe`, or a name from `RECIPES`.
        run_dir: A folder for `model.keras`, the settings, the split, the log and the checkpoints.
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
        verbose: 0 is silent, 1 shows a progress bar, and 2 prints lines. `"auto"` shows a bar in a terminal.
        **overrides: Any field of `Recipe` or `kv.data.Augmentation`, such as `epochs`, `patience` or `flip`.

    Returns:
        A Keras `History`. Its `kept_epoch` is the index of the entry that describes the final weights.

    Raises:
        Diverged: The loss or the weights became NaN or infinite.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTTi16(weights=None, classes=train.class_names)
    kv.training.train(model, train, val, "deit", epochs=100, batch_size=256, run_dir="run")
    ```
    """
    recipe = _recipe_for(model, recipe, **kept_settings(run_dir, recipe, overrides) | overrides)
    _check_teacher(teacher, recipe)
    described = describe(model)
    given = {"train": train} if val is None else {"train": train, "val": val}
    parts = inputs.open_parts(given, described, recipe, teacher, class_weights)
    _check_callbacks(callbacks)
    check_choice("on_error", on_error, ("raise", "skip"))
    whole_number("processes", processes, minimum=0)
    if run_dir is None and (checkpoint_every is not None or tensorboard):
        raise ValueError("checkpoint_every and tensorboard write to the run folder; pass run_dir= as well.")
    keeps_best = recipe.keep_best or recipe.patience
    if keeps_best and val is None:
        raise ValueError("keep_best and patience compare epochs on validation images; hold some out.")
    if is_stream(train):
        _check_no_augmentation(overrides)
    seed = whole_number("seed", seed, minimum=0)
    images, spec = inputs.image_count(parts["train"]), described.input
    steps, batch_size = recipe.total_steps(images or 0), recipe.batch_size // recipe.accumulate
    if validate_every is None:
        validate_every = math.ceil(images / recipe.batch_size) if images else _STEPS_WITHOUT_EPOCHS

    def start() -> None:
        if isinstance(val, data.Dataset) and on_error == "raise":
            data.check_readable(val, spec)
        if recipe.objective != "labels":
            return
        if isinstance(train, data.Dataset) and collectives.is_chief():
            warn_of_leaks(labelled_part(train), val)
            warn_of_leaks(added_part(train), val, unlabelled=True)
        new_head = head.has_new_head(working)
        if recipe.probe and parts["train"].labelled and new_head:
            talk = verbose != 0 and collectives.is_chief()
            if steps:
                batch_statistics.measure(working, batches, batch_size)
            head.start_from_probe(
                working,
                inputs.for_the_probe(parts["train"], described, recipe),
                class_weights=class_weights,
                images=recipe.probe_images,
                batch_size=batch_size,
                verbose=talk,
            )
        elif not steps and (new_head or not head.head_layers(working)):
            warnings.warn(
                "The run has no steps and no probe, so the head stays as it is, untrained if it is new. Give "
                "it epochs; the probe needs probe=True, labels, and a keras_vit head or a final Dense.",
                stacklevel=4,
            )

    # A Functional model casts its input on the device; another may not.
    casts = isinstance(model, keras.Function)
    reading = {"workers": workers, "processes": processes, "on_error": on_error, "uint8": casts}
    batches = inputs.training_batches(
        parts["train"], spec, recipe, seed=seed, class_weights=class_weights, **reading
    )
    validation = None if val is None else inputs.validation_batches(parts["val"], spec, recipe, **reading)

    def result() -> keras.Model:
        restore_flags()  # What the run froze must not be saved as frozen.
        return copy_back(working, model)

    def read_result(folder: RunFolder) -> None:
        folder.read_weights(model)
        copy_in(model, working)

    with (
        precision.using_tf32(recipe.tf32),
        restoring_flags([model] if teacher is None else [model, teacher]) as restore_flags,
    ):
        with seeded(seed):
            working = working_copy(model, recipe)
            trainee = _compiled(working, described, recipe, steps, parts, teacher)
        recorded = {}
        if run_dir is not None:
            described_data = manifest.data_settings(parts, stored_settings(run_dir).get("data", {}), spec)
            settings = manifest.settings(
                recipe, working, described_data, teacher, seed=seed, class_weights=class_weights
            )
            recorded = {"settings": settings, "files": manifest.split_file(parts)}
        try:
            history = resumable_fit.run(
                trainee,
                batches,
                steps=steps,
                steps_per_epoch=whole_number("validate_every", validate_every),
                batch_size=batch_size,
                accumulate=recipe.accumulate,
                validation=validation,
                run_dir=run_dir,
                checkpoint_every=checkpoint_every,
                callbacks=seeing_the_classifier(callbacks, model, working, restore_flags),
                result=result,
                read_result=read_result,
                best=BestEpoch(working.weights, recipe.metric, recipe.patience) if keeps_best else None,
                on_fresh_start=start,
                tensorboard=tensorboard,
                verbose=verbose,
                peak_images_per_second=_peak_images_per_second(working, recipe, teacher),
                **recorded,
            )
        except KeyboardInterrupt:
            if collectives.rank_and_count()[1] == 1:  # The other processes may not take part any more.
                copy_back(working, model)
            raise
    copy_back(working, model)
    return history


# Inside `fine_tune`, `train` is the data.
_train = train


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
            f"image_size={overrides['image_size']}, but the model takes {config.image_size} and is trained "
            "in place. Resize it first: model = keras_vit.with_resolution(model, size)."
        )
    return recipe


def _check_teacher(teacher: Any, recipe: Recipe) -> None:
    if teacher is not None:
        if not isinstance(teacher, keras.Model):
            raise ValueError(
                f"teacher must be a Keras model, not a {type(teacher).__name__}; "
                "open a checkpoint with keras_vit.load_pretrained."
            )
    elif recipe.architecture.get("distillation_token"):
        raise ValueError(f"The recipe {recipe.name!r} distils; give it a teacher, or use the recipe 'deit'.")
    elif unused := [name for name in _DISTILLING if getattr(recipe, name) != getattr(Recipe, name)]:
        raise ValueError(f"{unused[0]} says how to learn from a teacher; give one, or leave it out.")


def _check_callbacks(callbacks: Any) -> None:
    if not isinstance(callbacks, list | tuple):
        raise ValueError(f"callbacks must be a list of Keras callbacks, not a {type(callbacks).__name__}.")
    for callback in callbacks:
        # Keras would fail only when the rate is first set, which may be hours in.
        if isinstance(callback, keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler):
            raise ValueError(
                f"callbacks has a {type(callback).__name__}, but the recipe's schedule sets the learning "
                "rate. Change learning_rate and decay instead, or use model.fit with a constant learning "
                "rate."
            )


def _check_no_augmentation(overrides: dict[str, Any]) -> None:
    for name in ("augmentation", *(field.name for field in dataclasses.fields(data.Augmentation))):
        if overrides.get(name):
            raise ValueError(
                f"{name}={overrides[name]!r} has no effect on a pipeline of your own, which does its own "
                "augmentation. Leave it out, or read the images with keras_vit.data."
            )


def _peak_images_per_second(model: keras.Model, recipe: Recipe, teacher: keras.Model | None) -> float | None:
    """The speed at which the devices would run at their peak, if that and the work of a step are known."""
    peak = precision.peak_flops(policy_of(model).compute_dtype)
    # Frozen weights, adapters and dropped patches make a step cheaper than the usual count.
    drops_patches = recipe.patch_dropout_rate or recipe.objective == "mae"
    if not peak or drops_patches or not all(w.trainable or w.name in _NEVER_TRAINED for w in model.weights):
        return None
    try:
        flops = cost(metadata_of(model).config).training_flops(1)
        flops += 0 if teacher is None else cost(metadata_of(teacher).config).flops
    except ValueError:
        return None
    return peak * cluster.current().devices / flops


def _compiled(
    model: keras.Model,
    described: ModelDescription,
    recipe: Recipe,
    steps: int,
    parts: dict[str, inputs.Part],
    teacher: keras.Model | None,
) -> keras.Model:
    if recipe.last_blocks is not None:
        for layer in layerwise.early_layers(model, recipe.last_blocks):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False  # Only this stops its moving statistics.
            for variable in layer.weights:
                variable.trainable = False
    batch_statistics.follow_recipe(model, recipe)
    if recipe.remat:
        if not blocks_of(model):
            raise ValueError(
                f"remat=True needs keras_vit blocks, and {model.name!r} has none; leave out remat."
            )
        for block in blocks_of(model):
            block.remat = True
    if not model.trainable_weights:
        raise ValueError("Every weight of the model is frozen; set trainable=True on the layers to train.")
    optimizer = recipe.make_optimizer(steps, model)
    precision.warn_if_slower(dtype := policy_of(model).compute_dtype)
    if dtype == "float16":
        optimizer = LossScaling(optimizer)

    if recipe.objective != "labels":
        trainee = _self_supervised(model, recipe)
        trainee.compile(optimizer)
        return trainee
    train, scored = parts["train"], parts.get("val", parts["train"])
    multi_label = bool(train.multi_label or described.multi_label)
    if teacher is None:
        trainee = logits_of(model)
    else:
        how = recipe.distillation, recipe.distillation_weight, recipe.temperature
        trainee = Distiller(model, teacher, *how, multi_label=multi_label, labelled=train.labelled)
    kind = multi_label, scored.labelled and not scored.multi_label
    metrics = [accuracy_metric(*kind)]
    if recipe.metric in ("balanced_accuracy", "f1"):
        metrics.append(ClassMean(recipe.metric, described.classes, *kind))
    trainee.compile(optimizer, recipe.make_loss(multi_label), weighted_metrics=metrics)
    return trainee


def _self_supervised(backbone: keras.Model, recipe: Recipe) -> keras.Model:
    if recipe.objective == "masked_patches":
        return MaskedPatchPredictor(backbone, recipe.mask_rate)
    decoder = recipe.decoder_width, recipe.decoder_depth
    autoencoder = MaskedAutoencoder(backbone, recipe.mask_rate, *decoder, recipe.normalize_targets)
    for block in blocks_of(autoencoder.decoder):
        block.remat = recipe.remat
    return autoencoder


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New layers take their seeds from Python's generator; the caller's own stream is left as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
