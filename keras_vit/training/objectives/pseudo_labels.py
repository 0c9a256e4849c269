"""Noisy Student: a teacher labels clean images once, and the student learns them augmented."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import data
from keras_vit._utils.checks import (
    Count,
    Flag,
    Rate,
    check_fields,
)
from keras_vit._utils.options import advice, option
from keras_vit.data import class_checks
from keras_vit.data.identity import hash_of
from keras_vit.data.labels import preview
from keras_vit.data.leaks import Seen
from keras_vit.data.learned import seen_by
from keras_vit.data.reading import warn_of_skipped
from keras_vit.inference.api import probabilities
from keras_vit.inference.cached import outputs_of
from keras_vit.inference.loop import even_batch_size
from keras_vit.models import describe
from keras_vit.models.graph.fingerprint import weights_hash
from keras_vit.models.logits import logits_of
from keras_vit.storage import migrations


class _WithPseudoLabels(data.Dataset):
    """Labelled images, `repeats` times, and then the `chosen` of a pool. It has what the pipeline reads."""

    def __init__(
        self,
        known: data.Dataset,
        repeats: int,
        pool: data.Dataset,
        chosen: np.ndarray,
        guesses: np.ndarray,
        identity: str,
        note: str,
        taught_by: Seen,
    ) -> None:
        self.class_names, self.multi_label, self.labelled = known.class_names, known.multi_label, True
        self._known, self._pool, self._guesses, self._identity = known, pool, guesses, identity
        self._taught_by = taught_by
        self._chosen, self._first, self.note = chosen, repeats * len(known), note

    def __len__(self) -> int:
        return self._first + len(self._chosen)

    def __getattr__(self, name: str) -> Any:
        if name in ("_store", "_labels", "_rows"):
            raise ValueError("A data set with pseudo-labels can only be trained on; split or count it first.")
        raise AttributeError(name)

    def _locate(self, index: int) -> tuple[data.Dataset, int]:
        if index < self._first:
            return self._known, index % len(self._known)
        return self._pool, int(self._chosen[index - self._first])

    def source(self, index: int) -> str:
        part, row = self._locate(index)
        return part.source(row)

    def raw(self, index: int) -> Any:
        part, row = self._locate(index)
        return part.raw(row)

    def targets(self, indices: Any) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        known = indices < self._first
        targets = np.empty((len(indices), len(self.class_names)), np.float32)
        targets[known] = self._known.targets(indices[known] % len(self._known))
        targets[~known] = self._guesses[indices[~known] - self._first]
        return targets

    def sample_weights(self, class_weights: Any = "balanced") -> np.ndarray:
        known = np.resize(self._known.sample_weights(class_weights), self._first)
        return np.concatenate([known, np.ones(len(self._chosen), np.float32)])

    def _parts(self) -> tuple[data.Dataset, data.Dataset | None]:
        return self._known._parts()[0], self._pool.subset(np.unique(self._chosen))

    def _labels_hash(self) -> str:
        return hash_of(self._known._labels_hash(), self._identity)

    def _digests(self) -> np.ndarray:
        return self._known._digests()


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which images a student gets, and how often: the arguments of `with_pseudo_labels`."""

    threshold: Rate
    soft: Flag
    balance: Flag
    per_class: Count | None
    labelled_share: Rate

    def __post_init__(self) -> None:
        check_fields(self)

    def rows(self, scores: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
        """The positions of the chosen images, in order and with repeats, from scores (images, classes)."""
        confidence, best = scores.max(axis=1), scores.argmax(axis=1)
        sure = np.flatnonzero(confidence >= self.threshold)
        if not sure.size:
            raise ValueError(
                f"The teacher is at most {scores.max():.2f} sure of any image; "
                f"lower {option('threshold', self.threshold)}."
            )
        if not (self.balance or self.per_class):
            return sure
        sure = sure[np.lexsort((-confidence[sure], best[sure]))]
        classes, starts = np.unique(best[sure], return_index=True)
        if missing := [class_names[index] for index in np.setdiff1d(range(len(class_names)), classes)]:
            warnings.warn(
                f"The teacher is sure of no unlabelled image of {preview(missing)}, so the student sees only "
                "their labelled ones.",
                stacklevel=3,
            )
        count = self.per_class or math.ceil(len(sure) / len(classes))
        members = np.split(sure, starts[1:])
        return np.sort(np.concatenate([np.resize(m, count) if self.balance else m[:count] for m in members]))


def with_pseudo_labels(
    train: data.Dataset,
    images: Any,
    teacher: keras.Model,
    *,
    soft: bool = True,
    threshold: float = 0.0,
    batch_size: int = 32,
    verbose: bool = True,
    balance: bool = False,
    per_class: int | None = None,
    labelled_share: float = 0.0,
    on_error: str = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
) -> data.Dataset:
    """Extend a labelled data set with unlabelled images, whose targets are a teacher's predictions.

    The teacher sees each image once, without augmentation.

    Args:
        train: A labelled data set.
        images: A folder, an array, a list of images or a data set, whose labels are ignored.
        teacher: A Keras classifier for the classes of `train`.
        soft: Use the teacher's probabilities as targets. `False` uses its decisions.
        threshold: Leave out the images whose highest probability is below this.
        batch_size: How many images the teacher gets at once.
        verbose: Show the teacher's progress.
        balance: Give each class equally many images: its most confident ones, repeated if they are too few.
            An image counts for the class of its highest probability.
        per_class: That number of images; by default the classes' mean. Without `balance` it is only a limit.
        labelled_share: Repeat `train` until it is at least this share of the result.
        on_error: `"skip"` leaves out unreadable images.
        cache_dir: A folder that keeps the teacher's predictions for later calls.

    Returns:
        A data set of `train` and then the new images, for `train`, `fine_tune` or `training_batches`.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    both = kv.training.with_pseudo_labels(train, "photos/", kv.load_pretrained("run/"), threshold=0.3)
    kv.training.fine_tune(kv.ViTS16(weights="i21k", classes=train.class_names), both, val)
    ```
    """
    selection = Selection(threshold, soft, balance, per_class, labelled_share)
    if not train.labelled:
        raise ValueError(
            "train has no labels; to learn from a teacher alone, "
            + advice("pass teacher= to train().", "leave out --unlabelled.")
        )
    class_checks.check_classes(teacher, train, "teacher")
    pool = data.unlabelled(images, train.class_names)
    scores = scores_of(teacher, pool, train.multi_label, batch_size, verbose, on_error, cache_dir)
    rows = selection.rows(scores, train.class_names)
    guesses = scores[rows]
    if not soft:
        best = guesses.argmax(axis=1)[:, None] == np.arange(guesses.shape[1])
        guesses = guesses > 0.5 if train.multi_label else best
    repeats = max(math.ceil(labelled_share / (1 - labelled_share) * len(rows) / len(train) - 1e-9), 1)
    # Not the scores themselves, whose last digit may differ on the machine that resumes a run.
    identity = hash_of(pool.fingerprint(), weights_hash(teacher.weights), selection)
    note = migrations.pseudo_label_note(pool, teacher, selection)
    taught_by = seen_by(teacher, together=True)
    return _WithPseudoLabels(train, repeats, pool, rows, guesses, identity, note, taught_by)


def scores_of(
    teacher: keras.Model,
    images: data.Dataset,
    multi_label: bool,
    batch_size: int = 32,
    verbose: bool = True,
    on_error: str = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
) -> np.ndarray:
    """The teacher's probabilities, (images, classes), and -1 for an image that was skipped."""
    described, view = describe(teacher), logits_of(teacher)
    described.check_trained("teacher")
    how: dict[str, Any] = {"on_error": on_error, "progress": verbose and "Teacher", "together": True}
    size = even_batch_size(len(images), batch_size)
    rows = outputs_of(teacher, view, "logits", images, size, cache_dir, **how)
    # Half precision, because millions of images times a thousand classes stay in memory.
    scores = np.full((len(images), described.classes), -1, "float16")
    for position, logits in rows:
        scores[position] = probabilities(logits, multi_label)
    if scores.max() < 0:
        raise data.ImageError(f"None of the teacher's {len(images):,} images can be read.")
    if cache_dir is not None:
        warn_of_skipped(images, scores[:, 0] >= 0)
    return scores
