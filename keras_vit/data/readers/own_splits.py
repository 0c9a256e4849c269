"""The splits that a folder declares by the names of the folders in it."""

from __future__ import annotations

import os
import re

from keras_vit._utils.text import escaped
from keras_vit.data.images.find import visible_entries
from keras_vit.data.labels import preview

# Hugging Face's and Roboflow's names for the label file in a folder of images.
LABEL_FILES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
# In order of preference.
_ROLES = {
    **dict.fromkeys(["train", "training", "trn", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "tst", "holdout"], "test"),
}
_FILLER = re.compile(r"(data)?sets?$|(data|images?|imgs?|photos|files|split|folder|dir)$")


def role_of(name: str) -> tuple[str | None, list[str]]:
    """Which of "train", "validation" and "test" a word of `name` says, and its other telling words."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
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
