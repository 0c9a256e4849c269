"""`fine_tune`: a pretrained model on a new task, by `auto` or by a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from keras_vit import data
from keras_vit.devices import collectives
from keras_vit.models import describe
from keras_vit.models.graph.classes import same_classes
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.models.graph.stock import can_rebuild
from keras_vit.probes import head
from keras_vit.storage.run import Run
from keras_vit.training.engine import train as engine
from keras_vit.training.engine.result import Result
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.auto import procedure

_NOT_FOR_TRAINING = {
    *("run_dir", "overwrite", "class_weights", "seed", "on_error", "verbose", "cache_dir"),
    *("workers", "score_seen", "unknown"),
}


def fine_tune(
    model: keras.Model | Sequence[keras.Model],
    train: data.Dataset | Iterable[Any],
    val: data.Dataset | Iterable[Any] | None = None,
    recipe: str | Recipe | None = None,
    **options: Any,
) -> Result:
    """Turn a pretrained model into a classifier of your images, and score it.

    With no recipe and no training setting, the recipe is `"auto"`. It chooses by cross-validation which
    layers a new head reads, and fits that head without gradient steps. Its classifier may have other layers
    than `model`, so use the result's `.model`. A head of `model` for these classes is fitted too, in place.

    With a training setting, such as `epochs`, the recipe is `"quick"`, whose defaults are given below. A new
    head starts from the linear probe, and then `model` trains in place. So does a model whose head already
    knows these classes, one with frozen weights or adapters, and any on a pipeline or on several hosts.

    If you name `"auto"` and give `epochs` or `steps`, it tries fine-tuning, and keeps that if it is better.
    A ViT classifier then trains by LoRA, unless you set the rate, the optimiser or which layers train.

    Data that was read with `regression=True` gives a model of numbers, in the labels' units. To train all its
    weights, pass `kv.with_head(model, train.class_names, regression=True)`.

    Args:
        model: A classifier for the data's classes. For `"auto"`, any keras_vit model, or a list. It then
            compares each alone and each two ViTs joined, and takes the cheaper unless the gain is clear.
        train: The training images: a data set from `kv.data`, or a pipeline of your own as for `train`.
        val: The validation images. `"auto"` needs none, and uses them only for its score.
        recipe: A `Recipe`, a name from `RECIPES`, or `"auto"`.
        **options: Any keyword argument of `train`, and any field of `Recipe` or `kv.data.Augmentation`. The
            usual ones follow. The first eight are not training settings.

    Keyword Args:
        run_dir: A folder for `model.keras` and its report. The same call continues a stopped run.
        overwrite: If `run_dir` holds another run, or files of yours under a run's names, move that to
            `earlier/` there. By default the call is refused.
        class_weights: `"balanced"`, a dict by class name, or one weight for each class.
        seed: The seed of the folds, the order of the images and their augmentation.
        on_error: `"skip"` goes on without unreadable images.
        unknown: `False` makes a classifier that calls no image unknown.
        verbose: 0 prints no progress.
        cache_dir: For `"auto"` only: the folder that keeps the features between runs.
        epochs: The passes over the training images; by default 1. With 0, only the probe is fitted.
        batch_size: The images in one update; by default 16.
        learning_rate: The peak learning rate; by default 0.001.
        probe: `False` starts from the paper's zero head, with the learning rate of 0.03 that it needs.
        keep_best: End with the weights of the epoch that scored best on `val`.
        patience: Stop after this many epochs without a better score, and keep the best.
        metric: That score: `"accuracy"` (the default), `"balanced_accuracy"`, `"f1"` or `"loss"`.
        crop: `False` turns off the random crops.
        flip: Whether to flip from left to right; by default, if the probe's answers survive that.
        last_blocks: Train only this many blocks at the end, and the head.
        lora_rank: Train only the head and LoRA adapters of this rank.
        precision: `"mixed_bfloat16"` or `"mixed_float16"`, for an accelerator.
        callbacks: A list of Keras callbacks.

    Returns:
        A `Result`, which is a Keras `History` with the classifier as `model`, and its `report`.

    Example:

    ```python
    result = kv.training.fine_tune(kv.ViTB16(), kv.data.from_folder("parts/"), run_dir="run")
    print(result.report.summary())

    # Or train all the weights, in place.
    train, val = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    kv.training.fine_tune(model, train, val, epochs=5, keep_best=True, run_dir="five_epochs")
    ```
    """
    if (
        recipe is None
        and leaves_it_to_auto(options)
        and suits_auto(model, train, val, options.get("run_dir"))
    ):
        recipe = "auto"
    if isinstance(recipe, str) and recipe == "auto":
        return procedure.run(model, train, val, **options)
    return engine.train(model, train, val, recipe or quick_recipe(model, train, options), **options)


def leaves_it_to_auto(options: Mapping[str, Any]) -> bool:
    """Whether these are no training settings. A folder whose run began by another recipe keeps that."""
    if options.keys() - _NOT_FOR_TRAINING or collectives.rank_and_count()[1] > 1:
        return False
    if options.get("run_dir") is None or options.get("overwrite"):
        return True
    run = Run(options["run_dir"]).read()
    return not (run.record.get("kind") == "train" and run.has_work)


def _is_meant_to_train(model: keras.Model, train: data.Dataset, run_dir: Any) -> bool:
    """`auto` would replace a head that knows these classes, and train none of the weights left trainable."""
    metadata = find_metadata(model)
    if (metadata and metadata.options.lora_rank) or any(not each.trainable for each in model.layers):
        return True
    if any(not each.trainable and each.name in ("kernel", "bias") for each in model.weights):
        return True
    if run_dir is not None and Run(run_dir).read().record.get("kind") == "auto":
        return False  # The same call again, whose first time fitted the head.
    names = describe(model).class_names
    if not (names and same_classes(train.class_names, names)):
        return False
    # `auto` would fit a copy with a plain head, and leave this one as it is.
    is_copied = names != train.class_names or bool(metadata and metadata.config.has_pre_logits)
    return is_copied or not head.has_new_head(model)


def quick_recipe(model: keras.Model, train: Any, options: Mapping[str, Any]) -> str:
    """Without labels there is no probe, and a zero head needs its higher rate."""
    probing = options.get("probe", True) and getattr(train, "labelled", True) and head.head_layers(model)
    return "quick" if probing else "quick_zero_head"


def suits_auto(model: Any, train: Any, val: Any, run_dir: Any = None) -> bool:
    if not isinstance(model, keras.Model):
        return True
    parts = [train] if val is None else [train, val]
    if not all(type(part) is data.Dataset and part.labelled for part in parts):
        return False
    has_head = can_rebuild(model) or head.head_layers(model)
    can_be_scored = len(train) >= procedure.MIN_IMAGES and (
        train.regression or train.class_counts().max() > 1
    )
    return bool(has_head and can_be_scored) and not _is_meant_to_train(model, train, run_dir)
