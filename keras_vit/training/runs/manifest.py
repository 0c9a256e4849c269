"""What a run folder records about the recipe and the data."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.fields import stored_fields
from keras_vit.models import metadata_of
from keras_vit.training.distributed.collectives import weights_fingerprint
from keras_vit.training.recipes.recipe import Recipe

# The fingerprints still identify a larger data set, whose list would run to many megabytes.
_MAX_LISTED_IMAGES = 200_000


def settings(
    recipe: Recipe,
    model: keras.Model,
    parts: Mapping[str, Dataset],
    teacher: keras.Model | None,
    **others: Any,
) -> dict[str, Any]:
    """Everything that decides the trained weights, as JSON values."""
    described: dict[str, Any] = {
        "trainable_parameters": sum(np.prod(v.shape) for v in model.trainable_weights)
    }
    with contextlib.suppress(ValueError):
        described |= metadata_of(model).to_dict()
    values = {
        "recipe": recipe,
        "model": described,
        "data": {
            name: {"images": len(part), "fingerprint": part.fingerprint()} for name, part in parts.items()
        },
        "teacher": None if teacher is None else weights_fingerprint(teacher),
        **others,
    }
    # Rematerialisation is exact, so a run that ran out of memory may continue with it.
    values = plain(values)
    del values["recipe"]["remat"]
    return values


def split_file(parts: Mapping[str, Dataset]) -> dict[str, str]:
    """`split.csv`, which says on which side each image was."""
    if sum(map(len, parts.values())) > _MAX_LISTED_IMAGES:
        return {}
    text = io.StringIO()
    # Quoted, because a spreadsheet may also split at a semicolon or a tab inside a name.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(["image", "split"])
    writer.writerows(
        (_as_text(part.source(i)), name) for name, part in parts.items() for i in range(len(part))
    )
    return {"split.csv": text.getvalue()}


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. With ./ it is the same path."""
    return f"./{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def plain(value: Any) -> Any:
    """`value` as JSON values."""
    if dataclasses.is_dataclass(value):
        return plain(stored_fields(value))
    if isinstance(value, keras.layers.Layer):
        # Names and default seeds differ from one start to the next.
        config = {key: item for key, item in value.get_config().items() if key not in ("name", "seed")}
        return {type(value).__name__: plain(config)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", type(value).__name__)
