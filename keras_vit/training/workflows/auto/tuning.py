"""Fine-tuning under `auto`: a trial on part of the images decides whether the final model gets it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.evaluation import Report
from keras_vit.inference.api import predict, probabilities
from keras_vit.models import describe, metadata_of
from keras_vit.models.graph.stock import is_as_built
from keras_vit.storage.run import FINE_TUNING, Inner, OtherRun, Run
from keras_vit.training.engine.result import Result
from keras_vit.training.engine.train import train
from keras_vit.training.workflows.auto.images import Images

# It gained more than all weights or the last blocks did; see `benchmarks.accuracy epochs`.
LORA: dict[str, Any] = {"lora_rank": 8, "optimizer": "adamw", "learning_rate": 1e-3}
_WHAT_TRAINS = {*LORA, "last_blocks", "layer_decay"}


@dataclass(frozen=True)
class Trial:
    """How a classifier did on held-out images before and after fine-tuning.

    Attributes:
        metric: The name of the scores `before` and `after`.
        tested: A mask of the held-out images among all.
        answers: Each held-out image's probabilities, from whichever did better on the other half of them.
    """

    kept: bool
    metric: str
    before: float
    after: float
    tested: np.ndarray
    answers: np.ndarray

    @property
    def facts(self) -> dict[str, Any]:
        scores = {f"{self.metric}_before": self.before, f"{self.metric}_after": self.after}
        return {"kept": self.kept, **scores, "images": len(self.answers)}


@dataclass(frozen=True)
class Tuner:
    """Fine-tunes in a folder of its own for each set of inputs, so that the same call continues."""

    options: dict[str, Any]
    run: Run | None
    _used: set[str] = field(default_factory=set)

    def tune(self, model: keras.Model, data: Dataset, step: str) -> Result:
        if not self.run:
            return self._train(model, data, None)
        stored = [
            each.location for each in self.run.inner_runs() if each.has_work and each.location.endswith(step)
        ]
        names = (f"{FINE_TUNING}/{number}/{step}" for number in itertools.count(1))
        new = next(name for name in names if not self.run.exists(name))
        for place in stored:
            with contextlib.suppress(OtherRun):  # Each folder knows whether it holds this very run.
                return self._tune_in(Inner(place), model, data)
        return self._tune_in(self.run.place(new), model, data)

    def _train(self, model: keras.Model, data: Dataset, place: Inner | None) -> Result:
        is_plain_vit = is_as_built(model) and (metadata := metadata_of(model)).config.has_tokens
        is_open = is_plain_vit and not metadata.options.lora_rank and all(x.trainable for x in model.layers)
        usual = LORA if is_open and not data.regression and _WHAT_TRAINS.isdisjoint(self.options) else {}
        return train(model, data, None, "quick", run_dir=place, **usual, **self.options)

    def _tune_in(self, place: Inner, model: keras.Model, data: Dataset) -> Result:
        history = self._train(model, data, place)
        self._used.add(place)
        return history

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
        metric = "r2" if held_out.regression else "accuracy"
        return Trial(kept, metric, float(right[0].mean()), float(right[1].mean()), tested, answers)

    def discard_others(self) -> None:
        """Delete the fine-tuning that this one replaces. A model that came of it is in `earlier/`."""
        if self.run and self._used:
            for inner in self.run.inner_runs():
                if inner.location not in self._used:
                    inner.discard()
            for name in self.run.names_in(FINE_TUNING):
                self.run.remove_if_empty(f"{FINE_TUNING}/{name}")


def third_to_test(images: Images, seed: int) -> np.ndarray:
    """A mask of the fold that is nearest to a third, since a large group may fill another."""
    folds = images.folds(3, seed)
    return folds == np.abs(np.bincount(folds) - len(folds) / 3).argmin()


def probabilities_of(model: keras.Model, data: Dataset) -> np.ndarray:
    outputs = predict(model, data)
    has_logits = describe(model).output == "logits" and not data.regression
    return probabilities(outputs, data.multi_label) if has_logits else outputs


@contextlib.contextmanager
def _restoring_weights(model: keras.Model) -> Iterator[None]:
    weights = [np.array(each) for each in model.get_weights()]
    try:
        yield
    finally:
        model.set_weights(weights)


def _right(answers: np.ndarray, data: Dataset) -> np.ndarray:
    """Each image's part in the accuracy, or in R²."""
    if data.values is not None:
        variance = data.values.var(axis=0)
        return 1 - (np.square(answers - data.values) / np.where(variance, variance, 1)).mean(axis=1)
    return 1.0 - np.isin(np.arange(len(data)), Report.from_probabilities(answers, data).suspects)


def _verdicts(gains: np.ndarray, groups: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the images' gains add up to a gain; and for each image, whether the other half's do."""
    half = np.unique(groups, return_inverse=True)[1] % 2
    return bool(gains.sum() > 1e-9), (np.bincount(half, gains, 2) > 1e-9)[1 - half]
