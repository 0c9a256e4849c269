"""Fine-tuning under `auto`: a trial on part of the images decides whether the final model gets it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.evaluation import Report
from keras_vit.inference.api import predict, probabilities
from keras_vit.models import describe
from keras_vit.storage.folder import RunFolder
from keras_vit.training.workflows.auto.images import Images

FOLDER = "fine_tuning"


@dataclass(frozen=True)
class Trial:
    """How a classifier did on held-out images before and after fine-tuning.

    Attributes:
        tested: A mask of the held-out images among all.
        answers: Each held-out image's probabilities, from whichever did better on the other half of them.
    """

    kept: bool
    accuracy_before: float
    accuracy_after: float
    tested: np.ndarray
    answers: np.ndarray

    @property
    def facts(self) -> dict[str, Any]:
        names = "kept", "accuracy_before", "accuracy_after"
        return {name: getattr(self, name) for name in names} | {"images": len(self.answers)}


@dataclass(frozen=True)
class Tuner:
    """Runs `fit`, which is `train`, in a folder that `key` names, so that the same call continues it."""

    fit: Callable[..., keras.callbacks.History]
    options: dict[str, Any]
    folder: RunFolder | None
    key: str

    def tune(self, model: keras.Model, data: Dataset, name: str) -> keras.callbacks.History:
        run_dir = self.folder and self.folder.address(f"{FOLDER}/{self.key}/{name}")
        return self.fit(model, data, None, "quick", run_dir=run_dir, **self.options)

    def try_out(
        self, model: keras.Model, images: Images, tested: np.ndarray, before: np.ndarray, weights: np.ndarray
    ) -> Trial:
        """`before` and `weights` are of the images `tested`, a mask. `model` stays as it is."""
        held_out = images.grouped.subset(tested)
        with _restoring_weights(model):
            self.tune(model, images.data.subset(~tested), "trial")
            after = probabilities_of(model, held_out)
        right = [_right(each, held_out) for each in (before, after)]
        kept, by_others = _verdicts((right[1] - right[0]) * weights, np.asarray(held_out.groups))
        answers = np.where(by_others[:, None], after, before)
        return Trial(kept, float(right[0].mean()), float(right[1].mean()), tested, answers)

    def remove_earlier_runs(self) -> None:
        if self.folder:
            for earlier in set(self.folder.names_in(FOLDER)) - {self.key}:
                self.folder.remove(f"{FOLDER}/{earlier}")


def third_to_test(images: Images, seed: int) -> np.ndarray:
    """A mask of the fold that is nearest to a third, since a large group may fill another."""
    folds = images.folds(3, seed)
    return folds == np.abs(np.bincount(folds) - len(folds) / 3).argmin()


def probabilities_of(model: keras.Model, data: Dataset) -> np.ndarray:
    outputs = predict(model, data)
    return probabilities(outputs, data.multi_label) if describe(model).output == "logits" else outputs


@contextlib.contextmanager
def _restoring_weights(model: keras.Model) -> Iterator[None]:
    weights = [np.array(each) for each in model.get_weights()]
    try:
        yield
    finally:
        model.set_weights(weights)


def _right(answers: np.ndarray, data: Dataset) -> np.ndarray:
    return 1.0 - np.isin(np.arange(len(data)), Report.from_probabilities(answers, data).suspects)


def _verdicts(gains: np.ndarray, groups: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the images' gains add up to a gain; and for each image, whether the other half's do."""
    half = np.unique(groups, return_inverse=True)[1] % 2
    return bool(gains.sum() > 1e-9), (np.bincount(half, gains, 2) > 1e-9)[1 - half]
