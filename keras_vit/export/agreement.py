"""How often an export answers as its model does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vit.models import ModelDescription

_CHANGES = {
    "class": "The predicted class changed",
    "labels": "The set of predicted labels changed",
    "neighbour": "The most similar other photo changed",
    "values": "A value moved by over a tenth of its standard deviation",
    "maps": "The map moved by over a tenth of its standard deviation",
}
# Rounding alone can move an image this far, and so across the limit of the known ones.
_AT_THE_LIMIT = 1e-3


@dataclass(frozen=True)
class Agreement:
    """For how many photos an export answers otherwise than the model. It prints as a sentence.

    Attributes:
        answer: What is compared: the best `"class"`, a multi-label head's `"labels"`, a regression's
            `"values"`, `"maps"` or, for features, the nearest `"neighbour"` among the photos.
        photos: How many were compared.
        changed: How many of them got another answer, or became or ceased to be unknown.
    """

    answer: str
    photos: int
    changed: int

    @property
    def rate(self) -> float:
        """The share of the photos whose answer is the same."""
        return (self.photos - self.changed) / self.photos

    def __str__(self) -> str:
        if self.answer in ("neighbour", "values") and self.photos < 3:
            return "With fewer than 3 photos, the export's answers cannot be compared with the model's."
        percent = 1000 * (self.photos - self.changed) // self.photos / 10
        return (
            f"{_CHANGES[self.answer]} for {self.changed or 'none'} of {self.photos:,} "
            f"photo{'s' * (self.photos != 1)}, so {percent:g}% agree with the model."
        )


def as_rows(outputs: Any) -> np.ndarray:
    """All of a batch's outputs, `(images, numbers)`."""
    return np.hstack([np.asarray(x, "float32").reshape(len(x), -1) for x in keras.tree.flatten(outputs)])


def split(model: ModelDescription, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `measuring_view`'s outputs, and its distances. Those within the limit, or missing, become 1."""
    width = model.classes or rows.shape[1]
    return rows[:, :width], rows[:, width:].max(axis=1, initial=1)


def count_changes(model: ModelDescription, exact: np.ndarray, found: np.ndarray) -> Agreement:
    """Compare rows from `as_rows`. `found` may hold only the first, unless they are features."""
    (exact, was), (found, now) = split(model, exact), split(model, found)
    expected, was = exact[: len(found)], was[: len(found)]
    if model.output == "features":
        answer, (theirs, ours) = "neighbour", map(_similarities, (expected, found))
        # Copies of one photo are equally near.
        changed = theirs[np.arange(len(found)), ours.argmax(axis=1)] < theirs.max(axis=1) - 1e-6
    elif model.output == "values":
        allowed = 0.1 * exact.std(axis=0) + 1e-4 * abs(exact).max(axis=0)
        answer, changed = "values", (abs(found - expected) > allowed).any(axis=1)
    elif model.output == "maps":
        errors = np.sqrt(np.mean((found - expected) ** 2, axis=1))
        answer, changed = "maps", errors > 0.1 * expected.std(axis=1)
    elif model.multi_label or model.classes == 1:
        threshold = 0 if model.output == "logits" else 0.5
        answer, changed = "labels", ((found > threshold) != (expected > threshold)).any(axis=1)
    else:
        answer, changed = "class", found.argmax(axis=1) != expected.argmax(axis=1)
    changed |= ((was > 1) != (now > 1)) & (abs(now - was) > _AT_THE_LIMIT)
    return Agreement(answer, len(found), int((changed | ~np.isfinite(found.sum(axis=1) + now)).sum()))


def _similarities(features: np.ndarray) -> np.ndarray:
    units = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-20)
    return units @ units.T - 3 * np.eye(len(units))
