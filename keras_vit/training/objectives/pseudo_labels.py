"""Noisy Student: a teacher labels clean images once, and the student learns them augmented."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_vit import data
from keras_vit.inference import iter_outputs, probabilities
from keras_vit.models import describe
from keras_vit.models.graph.logits import logits_of
from keras_vit.training import class_checks, feeding
from keras_vit.training.distributed import collectives


class _WithPseudoLabels(data.Dataset):
    """Labelled images followed by a teacher's. It has what the input pipeline reads."""

    def __init__(self, known: data.Dataset, pool: data.Dataset, guesses: np.ndarray, identity: str) -> None:
        self.class_names, self.multi_label, self.labelled = known.class_names, known.multi_label, True
        self._known, self._pool, self._guesses, self._identity = known, pool, guesses, identity

    def __len__(self) -> int:
        return len(self._known) + len(self._pool)

    def __getattr__(self, name: str) -> Any:
        if name in ("_store", "_labels", "_rows"):
            raise ValueError("A data set with pseudo-labels can only be trained on; split or count it first.")
        raise AttributeError(name)

    def _locate(self, index: int) -> tuple[data.Dataset, int]:
        return (self._known, index) if index < len(self._known) else (self._pool, index - len(self._known))

    def source(self, index: int) -> str:
        part, row = self._locate(index)
        return part.source(row)

    def raw(self, index: int) -> Any:
        part, row = self._locate(index)
        return part.raw(row)

    def targets(self, indices: Any) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        known = indices < len(self._known)
        targets = np.empty((len(indices), len(self.class_names)), np.float32)
        targets[known] = self._known.targets(indices[known])
        targets[~known] = self._guesses[indices[~known] - len(self._known)]
        return targets

    def sample_weights(self, class_weights: Any = "balanced") -> np.ndarray:
        return np.concatenate(
            [self._known.sample_weights(class_weights), np.ones(len(self._pool), np.float32)]
        )

    def signatures(self) -> dict[int, bytes]:
        return self._known.signatures()

    def fingerprint(self, signatures: Mapping[int, bytes] | None = None) -> str:
        return hashlib.sha256((self._known.fingerprint(signatures) + self._identity).encode()).hexdigest()


def with_pseudo_labels(
    train: data.Dataset,
    images: Any,
    teacher: keras.Model,
    *,
    soft: bool = True,
    threshold: float = 0.0,
    batch_size: int = 32,
    verbose: bool = True,
) -> data.Dataset:
    """`train` and then the unlabelled `images` with the teacher's probabilities, or decisions, as targets.

    Images whose highest probability is below `threshold` are left out. Pass the result to `train`,
    `fine_tune` or `training_batches`.

    Example:
        both = with_pseudo_labels(train, "unlabelled/", teacher, threshold=0.3)
        kv.training.train(student, both, val, "deit")
    """
    if not 0 <= threshold < 1:
        raise ValueError(f"threshold={threshold!r} must be at least 0 and below 1.")
    if not train.labelled:
        raise ValueError("train has no labels; to learn from a teacher alone, pass teacher= to train().")
    described = describe(teacher)
    class_checks.check_classes(described, train, "teacher")
    pool, title = data.unlabelled(images, train.class_names), verbose and "Teacher"
    outputs = iter_outputs(
        logits_of(teacher), described.input, pool, batch_size, progress=title, run=feeding.predict
    )
    # Half precision, because millions of images times a thousand classes stay in memory.
    guesses = np.empty((len(pool), described.classes), "float16")
    for row, output in zip(guesses, outputs, strict=True):
        row[...] = probabilities(output.values, train.multi_label)
    sure = guesses.max(axis=1) >= threshold
    if not sure.any():
        raise ValueError(
            f"The teacher is at most {guesses.max():.2f} sure of any image; lower threshold={threshold}."
        )
    guesses = guesses[sure]
    if not soft:
        best = guesses.argmax(axis=1)[:, None] == np.arange(guesses.shape[1])
        guesses = guesses > 0.5 if train.multi_label else best
    # Not the scores themselves, whose last digit may differ on the machine that resumes a run.
    identity = f"{pool.fingerprint()} {collectives.weights_fingerprint(teacher)} {soft} {threshold}"
    return _WithPseudoLabels(train, pool.subset(sure), guesses, identity)


def labelled_part(dataset: data.Dataset) -> data.Dataset:
    """`dataset` without the images that `with_pseudo_labels` added."""
    return labelled_part(dataset._known) if isinstance(dataset, _WithPseudoLabels) else dataset
