"""`fine_tune`: a pretrained model on a new task, by `auto` or by a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_vit import data
from keras_vit.probes import head
from keras_vit.training.engine import train as engine
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.auto import procedure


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
        overwrite: If `run_dir` holds another run, or files of yours under a run's names, move that to
            `earlier/` there. By default the call is refused.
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
        return procedure.run(model, train, val, **options)
    if recipe is None:
        # Without labels there is no probe, and a zero head needs its higher rate.
        probing = options.get("probe", True) and getattr(train, "labelled", True) and head.head_layers(model)
        recipe = "quick" if probing else "quick_zero_head"
    return engine.train(model, train, val, recipe, **options)
