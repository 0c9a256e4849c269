"""The score of `auto`, from images that had no part in the classifier, and a note that says which."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np

from keras_vit.data.labels import preview
from keras_vit.evaluation import Report
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Search
from keras_vit.training.workflows.auto.tuning import Trial

# Each fold's classifier lacks that fold, which costs accuracy where images are few.
_FEW_IMAGES, _FOLDS_OF_FEW, _FOLDS = 1000, 10, 5


def on_validation(val: Images, train: Images, answer: Callable[[], np.ndarray]) -> tuple[Report, str] | None:
    """Of the validation images that are new to the classifier; `None` if most are not."""
    note = "The validation images had no part in choosing, fitting or calibrating the classifier."
    unseen = val.unseen(train)
    if seen := [val.data.source(int(index)) for index in np.flatnonzero(~unseen)]:
        problem = (
            f"{len(seen):,} of {len(unseen):,} validation images have a near-duplicate or a group among the "
            f"training images: {preview(seen)}."
        )
        if 2 * len(seen) > len(unseen):
            warnings.warn(f"{problem} The score comes from the training images instead.", stacklevel=4)
            return None
        warnings.warn(f"{problem} They are left out of the score.", stacklevel=4)
        note += f" Left out, for a near-duplicate or a group among the training images: {len(seen):,}."
    return val.report(answer()[unseen], unseen), note


def on_training(images: Images, search: Search, trial: Trial | None, seed: int) -> tuple[Report, str]:
    """By cross-validation, or on the trial's images if its fine-tuning was kept."""
    if trial and trial.kept:
        result = images.report(trial.answers, trial.tested)
        note = "These images were held out of a trial of fine-tuning on the rest."
    else:
        folds = images.folds(_FOLDS_OF_FEW if len(images.data) <= _FEW_IMAGES else _FOLDS, seed)
        answers = search.held_out(folds)
        if trial:
            answers[trial.tested] = trial.answers
        result = images.report(answers)
        note = (
            "Each image was scored by a classifier chosen, fitted and calibrated without it and its "
            f"group (nested {folds.max() + 1}-fold cross-validation)."
        )
    if trial:
        note += " Whether the fine-tuned model answered an image was decided without that image."
    if lone := images.lone_classes:
        note += f" A class of one image or group cannot be right when it is held out: {preview(lone)}."
    return result, note
