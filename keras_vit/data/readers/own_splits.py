"""The splits that data declares, by the names of its folders or in a column."""

from __future__ import annotations

import collections
import functools
import itertools
import numbers
import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import visible_entries
from keras_vit.data.labels import preview, spellings
from keras_vit.data.readers.options import NONE, Path
from keras_vit.data.splits import choose, paired, split_if_asked

# Hugging Face's and Roboflow's names for the label file in a folder of images.
LABEL_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
ROLES = ("train", "validation", "test")
# In order of preference.
_ROLES = {
    **dict.fromkeys(["train", "training", "trn", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "tst", "holdout"], "test"),
}
_FILLER = re.compile(r"(data)?sets?$|(data|images?|imgs?|photos|files|split|folder|dir)$")


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> tuple[str | None, list[str]]:
    """Which of "train", "validation" and "test" a word of `name` says, and its other telling words."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"train[ _+-]?val(id)?\b", "trainval", name))
    words = [word for word in (_FILLER.sub("", word) for word in words) if word]
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return roles.pop() if len(roles) == 1 else None, [word for word in words if word not in _ROLES]


def own_splits(root: str) -> dict[str, str]:
    """The paths of "train", "validation" and "test" inside `root`, or nothing if it holds classes."""
    folders = _folders(root)
    roles = {name: role_of(name) for name in folders}
    # The other words must agree: seg_train and seg_test are splits, bullet_train and test_tube are classes,
    # unless they hold the same folders.
    inner = [set(_folders(without_repeat(os.path.join(root, name)))) for name in folders if roles[name][0]]
    alike = bool(inner and set.intersection(*inner)) and all(role for role, _ in roles.values())
    families: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name, (role, rest) in roles.items():
        if role:
            families.setdefault(() if alike else tuple(rest), {}).setdefault(role, []).append(name)
    # "train" is also a vehicle: beside other classes and without a second split, it is one of them.
    alone = len(folders) == 1 and has_labels(os.path.join(root, folders[0]))
    found = [family for family in families.values() if "train" in family and (len(family) > 1 or alone)]
    if not found:
        return {}
    order = {name: place for place, name in enumerate(_ROLES)}
    chosen = families[()] if families.get(()) in found else found[0]
    names = {
        role: min(each, key=lambda x: (order.get(x.lower(), len(order)), len(x)))
        for role, each in chosen.items()
    }
    if names["train"].lower() not in order and len(rivals := [x for f in found for x in f["train"]]) > 1:
        raise ValueError(f"{escaped(root)} holds several training folders, {preview(rivals)}; pass one.")
    paths = {role: without_repeat(os.path.join(root, name)) for role, name in names.items()}
    # A competition's test images come without labels.
    return {role: path for role, path in paths.items() if role != "test" or has_labels(path)}


def without_repeat(folder: str) -> str:
    """`seg_train/seg_train` for `seg_train`, as unpacking an archive into a folder of its name leaves it."""
    inner = _folders(folder)
    repeats = len(inner) == 1 and inner[0].lower() == os.path.basename(os.path.abspath(folder)).lower()
    return os.path.join(folder, inner[0]) if repeats and not label_files(folder) else folder


def label_files(folder: str) -> list[str]:
    return [path for name in LABEL_FILES if os.path.isfile(path := os.path.join(folder, name))]


def _folders(root: str) -> list[str]:
    return [entry.name for entry in visible_entries(root) if os.path.isdir(entry)]


def has_labels(folder: str) -> bool:
    return bool(_folders(folder) or label_files(folder))


def splits_in_paths(parents: Sequence[str], file: str = "") -> list[str]:
    """For images in these folders, the split that a folder at any depth declares; nothing if none does.

    A label `file` that is named for a split overrules the folders.
    """
    parts = {parent: parent.split(os.sep) for parent in parents}
    levels = map(set, zip(*parts.values(), strict=False))
    shared = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    roles = {name: role_of(name) for each in parts.values() for name in each[shared:] if role_of(name)[0]}
    # The other words must agree, as in `own_splits`, and valid/ beside invalid/ is no split.
    kinds = collections.Counter(rest for _, rest in {(role, tuple(rest)) for role, rest in roles.values()})
    if any("invalid" in parent.lower() for parent in parts):
        roles = {x: each for x, each in roles.items() if x.lower() != "valid"}
    rank = {
        x: ROLES.index(role)
        for x, (role, rest) in roles.items()
        if x.lower() in _ROLES or kinds[tuple(rest)] > 1
    }
    splits = {
        x: max(filter(rank.__contains__, each[shared:]), key=rank.__getitem__, default="train")
        for x, each in parts.items()
    }
    found = {role_of(split)[0] for split in splits.values()}
    return [splits[x] for x in parents] if found > {"train"} and not role_of(file)[0] else []


def training_part(images: Dataset) -> Dataset:
    """Those of a folder's images that lie in no validation or test folder."""
    splits = splits_in_paths([os.path.dirname(images.source(index)) for index in range(len(images))])
    return images.subset([role_of(x)[0] == "train" for x in splits]) if splits else images


class RowSplits:
    """Each row's split, such as "val", and any fold. A split without a `labelled` row is not held out."""

    def __init__(
        self,
        where: str,
        splits: Sequence[str],
        labelled: Sequence[bool],
        folds: Sequence[str] = (),
        needs_fold: bool = False,
    ) -> None:
        self._where, self._splits, self._folds, self._needs_fold = where, splits, folds, needs_fold
        self._roles = {x: role_of(x)[0] for x in sorted(set(splits))}
        roles = {self._roles[x] for x, has_label in zip(splits, labelled, strict=True) if has_label}
        self.own: dict[str, str] = {role: role for role in ("validation", "test") if role in roles}

    def rows(self, split: str, may_be_none: bool = False) -> list[int]:
        """The rows with that value or, if there are none, with one that means the same."""
        role, rest = role_of(split)
        for values in (self._splits, self._folds):
            same = {x for x in set(values) if re.sub(r"\.0+$", "", x).lower() == split.lower()}
            if same := same or {x for x in set(values) if role and not rest and role_of(x)[0] == role}:
                return [row for row, value in enumerate(values) if value in same]
        if may_be_none:
            return []
        found = preview(sorted({x.lower() for x in (*self._splits, *self._folds) if x}), 12)
        raise ValueError(
            f"{split!r} is no file, and no split of {self._where}{found and f'; its splits are {found}'}; "
            f"correct it, or pass {option('split_column')}=... for the column that has it."
        )

    def choose(
        self, validation: float | Path | None, held_out: bool, scoring: bool
    ) -> tuple[Sequence[int], list[int] | None, Any]:
        """The rows to train on, and the rows or else the fraction to validate on."""
        roles, everything = set(self._roles.values()), range(len(self._splits))
        if self._needs_fold and isinstance(validation, numbers.Real) and float(validation).is_integer():
            validation = f"{validation:.0f}"
        if validation is None and scoring:
            return self.rows(next(iter(self.own))) if self.own else everything, None, None
        if validation is None and not held_out and len(roles) == 1 and any(roles):
            return everything, None, None  # The caller asked for a file of validation rows.
        chosen = choose(validation, self.own, self._where, held_out)
        val = self.rows(chosen) if isinstance(chosen, str) else None
        wanted = {"train" if "train" in roles else None, "validation" if self._needs_fold else "train"}
        free = {row for row in everything if self._roles[self._splits[row]] in wanted}
        if val and self._needs_fold:  # Folds are drawn from all but the test rows.
            val = sorted(free.intersection(val)) or val
        if not (train := sorted(free.difference(val or ()))) or (self._needs_fold and not val):
            values = preview(sorted(set(self._folds if self._needs_fold else self._splits)), 12)
            raise ValueError(
                f"Cannot tell which rows of {self._where} to train on from {values}; write train, val or "
                f"test there, or pass {option('validation')}=... with the one to hold out if they are folds, "
                f"or {option('split_column', NONE)} to read all rows."
            )
        unknown = [x for row, x in enumerate(self._splits) if not self._roles[x] and row not in free]
        left_out(self._where, "rows of no known split", [x for x in unknown if x != chosen])
        return train, val, None if val else chosen

    def note(self, rows: Sequence[int]) -> str:
        """Which of the rows these are, for `Dataset.summary`."""
        values = sorted({self._splits[row] for row in rows})
        note = f", the {len(rows):,} of {len(self._splits):,} marked {preview(values)}"
        return note if len(self._roles) > 1 else ""


def matched(train: Dataset, val: Dataset | float | None, seed: int = 0) -> Any:
    """A reader's result, where the validation set spells its classes as the training set does."""
    if not isinstance(val, Dataset):
        return split_if_asked(train, val, seed)
    spelt = spellings(val.class_names, train.class_names)
    return paired(train, val._replace(class_names=[spelt[x] for x in val.class_names]))


def left_out(source: str, what: str, names: Sequence[str]) -> str:
    """Say what was rightly not read, and return the count for `Dataset.summary`."""
    if names:
        warnings.warn(f"Left out {what} in {source} ({len(names):,}): {preview(names)}.", stacklevel=5)
    return f", leaving out {what} ({len(names):,})" * bool(names)
