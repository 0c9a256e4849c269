"""Which runs a model descends from, told by its weights alone, so that no shipped file need say.

A *mark* is a short hash of one weight. A run records the marks of the weights that it changed, and a model
that still has one of those descends from it, however it was cut, wrapped, converted or renamed since.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.storage.files import atomic_path, cache_folder

_VALUES, _LEAST_DISTINCT = 256, 8
# The folders that this process has opened a model from, with the marks of that model's last weights.
_OPENED: dict[str, list[str]] = {}


def marks(weights: Sequence[Any]) -> list[str]:
    """Of those weights that are varied enough not to be equal in two models by chance."""
    starts = (to_numpy(each).flat[:_VALUES].astype("<f4") for each in weights)
    varied = (x for x in starts if len(np.unique(x)) >= _LEAST_DISTINCT)
    return [hashlib.sha256(x.tobytes()).hexdigest()[:16] for x in varied]


def head_marks(model: Any) -> list[str]:
    """Every run on labels changes the head, so these find the latest, which knows the earlier ones."""
    return marks(model.weights[-2:])


def notice(path: str | os.PathLike[str], head: Sequence[str] = ()) -> None:
    """A model was opened from the file `path`, which may lie in a run folder."""
    _OPENED[os.path.dirname(os.path.abspath(path))] = list(head)


def register(folder: str, changed: Collection[str]) -> None:
    """Let other processes of this user find the folder from a copy or an export of its model."""
    index = cache_folder() / "runs"
    with contextlib.suppress(OSError):  # A cache may fail. The folder is still found when it is opened.
        for each in (index.parent, index):
            each.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_path(index / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json") as path:
            path.write_text(json.dumps([folder, list(changed)]), "ascii")


def folders(known: set[str]) -> dict[str, bool]:
    """Those that may hold a run with one of the marks, and whether that very model was opened there."""
    found = {}
    for path in (cache_folder() / "runs").glob("[!.]*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            folder, changed = json.loads(path.read_bytes())
            if not known.isdisjoint(changed):
                found[folder] = False
    return found | {folder: not known.isdisjoint(head) for folder, head in _OPENED.items()}
