"""The labels of a data set, stored sparsely so that 21,843 classes cost no more than two."""

from __future__ import annotations

import array
import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.images.find import composed

# Larger labels are record numbers rather than positions.
MAX_UNNAMED_CLASSES = 1_000_000
# Of a regression. A model computes in float32, and needs room above its labels.
LARGEST_VALUE = 1e30


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """Image `i` has the classes `values[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    values: np.ndarray

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, values: np.ndarray) -> SparseLabels:
        """From the number of labels of each image, and all labels in order."""
        return cls(np.concatenate([[0], np.cumsum(sizes)]), values)

    @classmethod
    def none(cls, images: int) -> SparseLabels:
        return cls(np.zeros(images + 1, np.int64), np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sizes(self) -> np.ndarray:
        """The number of labels of each image."""
        return np.diff(self.offsets)

    def owners(self) -> np.ndarray:
        """For each of `values`, its image."""
        return np.repeat(np.arange(len(self)), self.sizes())

    def of(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def take(self, rows: np.ndarray) -> SparseLabels:
        starts = self.offsets[rows]
        sizes = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        places = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        return SparseLabels(offsets, self.values[places])

    def merged(self, groups: np.ndarray) -> SparseLabels:
        """One row for each group, with the labels of all its rows. `groups` numbers them from 0."""
        classes = int(self.values.max(initial=0)) + 1
        owners, values = np.divmod(np.unique(groups[self.owners()] * classes + self.values), classes)
        return SparseLabels(np.searchsorted(owners, np.arange(groups.max() + 2)), values.astype(np.int32))


class LabelCollector:
    """Gathers labels image by image, as names or indices, and numbers the classes at the end."""

    def __init__(self) -> None:
        self._codes: dict[str | int, int] = {}
        self._first_seen: list[str] = []
        self._offsets, self._values = array.array("q", [0]), array.array("i")

    def add(self, labels: Iterable[str | int], where: str) -> None:
        """Record the labels of the next image; `where` names it in an error."""
        for label in dict.fromkeys(composed(x) if isinstance(x, str) else x for x in labels):
            if label not in self._codes:
                self._codes[label] = len(self._codes)
                self._first_seen.append(where)
            self._values.append(self._codes[label])
        self._offsets.append(len(self._values))

    def finish(self, class_names: Sequence[str] | None) -> tuple[SparseLabels, tuple[str, ...]]:
        """The labels and the class names: the given ones, or else those seen, sorted."""
        names = check_class_names(class_names) if class_names is not None else self._names_seen()
        index_of = {composed(name): index for index, name in enumerate(names)}
        # Digits in a file or folder name are positions only when no class is called by a number.
        digits_are_positions = not any(name.isdecimal() for name in names)
        ambiguous = {name for index, name in enumerate(map(composed, names)) if index_of[name] != index}
        indices = []
        for label, where in zip(self._codes, self._first_seen, strict=True):
            if label in ambiguous:
                raise ValueError(f"{where} has the label {label!r}, which names two classes; use its index.")
            if isinstance(label, str) and label in index_of:
                indices.append(index_of[label])
            elif isinstance(label, str) and not (digits_are_positions and label.isdecimal()):
                raise ValueError(
                    f"{where} has the label {label!r}, which is not among the {len(names)} class names "
                    f"({preview(names)}); correct it or add it to {option('class_names')}."
                )
            elif 0 <= int(label) < len(names):
                indices.append(int(label))
            else:
                raise ValueError(
                    f"{where} has the label {label}, but the {len(names)} classes are numbered 0 to "
                    f"{len(names) - 1}; correct it or pass {option('class_names')} for every class."
                )
        values = np.array(indices, np.int32)[np.array(self._values, np.int32)]
        return SparseLabels(np.array(self._offsets, np.int64), values), names

    def _names_seen(self) -> tuple[str, ...]:
        numbers = [label for label in self._codes if isinstance(label, int)]
        if not numbers:
            return sorted_names(map(str, self._codes))
        if len(numbers) < len(self._codes):
            raise ValueError(
                f"The labels mix names and numbers; use one kind, or pass {option('class_names')}."
            )
        if max(numbers) >= MAX_UNNAMED_CLASSES:
            raise ValueError(
                f"The label {max(numbers)} would need as many classes as its value; number the classes from "
                "0, or pass the labels as strings."
            )
        return tuple(map(str, range(max(*numbers, 0) + 1)))


def sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical order, as in Keras, except that "2" comes before "10" if all names are numbers."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered)


def spellings(labels: Iterable[str], known: Sequence[str] = ()) -> dict[str, str]:
    """For each label, the `known` or else the commonest of those that differ only in case or spacing."""

    def plain(name: str) -> str:
        name = unicodedata.normalize("NFKC", name).strip()
        if len(name) <= 1:  # Among letters to recognise, A and a are two classes.
            return name
        return re.sub(r"(?<=[^\W\d])([ _-]+(?=[^\W\d])|\.$)", " ", name.casefold()).strip()

    counts, exact = collections.Counter(labels), set(known)
    usual = {plain(name): name for name in [*sorted(counts, key=lambda x: (counts[x], x)), *known]}
    return {name: name if name in exact else usual[plain(name)] for name in counts}


def check_class_names(class_names: Any) -> tuple[str, ...]:
    if isinstance(class_names, str | set | frozenset) or not isinstance(class_names, Iterable):
        raise ValueError(
            f"{option('class_names', class_names)} must be a list of names, one per class, in order."
        )
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in class_names)


def match_columns(own: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each of a regression's `wanted` columns is among its `own`: by name or, if unnamed, by place."""
    if sorted(own) == sorted(wanted):
        return [own.index(name) for name in wanted]
    if len(own) != len(wanted) or tuple(map(str, range(len(own)))) not in (tuple(own), tuple(wanted)):
        raise ValueError(
            f"The data has values of {preview(own)} where {preview(wanted)} are needed; read those columns, "
            f"or name them with {option('class_names')}."
        )
    return list(range(len(own)))


def preview(items: Sequence[Any], limit: int = 5) -> str:
    """The first few items, for a message."""
    shown = ", ".join(repr(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
