"""What a run folder records about the recipe and the data."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_vit._utils.text import as_csv, no_formula
from keras_vit.data import Dataset, ImageError, InputSpec
from keras_vit.data.labels import preview
from keras_vit.data.reading import read_images
from keras_vit.data.streams import Stream
from keras_vit.devices.collectives import weights_fingerprint
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.training.recipes.recipe import Recipe

# The fingerprints still identify a larger data set, whose list would run to many megabytes.
_MAX_LISTED_IMAGES = 200_000
# Not recorded: older runs read the same big_vision files without it, and it moves a side by a pixel at most.
ROUNDING = "round_long_side"


def settings(
    recipe: Recipe,
    model: keras.Model,
    data: Mapping[str, Any],
    teacher: keras.Model | None,
    **others: Any,
) -> dict[str, Any]:
    """Everything that decides the trained weights, as JSON values."""
    described: dict[str, Any] = {
        "trainable_parameters": sum(np.prod(v.shape) for v in model.trainable_weights)
    }
    if metadata := find_metadata(model):
        described |= metadata.to_dict()
        described["preprocessing"].pop(ROUNDING, None)
    values = {
        "recipe": recipe,
        "model": described,
        "data": data,
        "teacher": None if teacher is None else weights_fingerprint(teacher),
        **others,
    }
    # Rematerialisation is exact, so a run that ran out of memory may continue with it.
    values = plain(values)
    del values["recipe"]["remat"]
    return values


def data_settings(
    parts: Mapping[str, Dataset | Stream], stored: Mapping[str, Any], spec: InputSpec
) -> dict[str, Any]:
    """What identifies each part. It is as `stored` if files were only damaged or mended since."""
    return {
        name: {"images": part.count if name == "train" else None, "fingerprint": "a pipeline"}
        if isinstance(part, Stream)
        else _identity(part, stored.get(name), spec)
        for name, part in parts.items()
    }


def _identity(part: Dataset, stored: dict[str, Any] | None, spec: InputSpec) -> dict[str, Any]:
    identity = {"images": len(part), "fingerprint": part.fingerprint()}
    # Pseudo-labels have a fingerprint of their own.
    of_files = type(part) is Dataset and isinstance(part.raw(0), str | os.PathLike)
    if not of_files or (stored and "file_sizes" not in stored):
        return (stored or {}) | identity
    now = part.signatures()
    if not all(isinstance(part.raw(position), str | os.PathLike) for position in now):
        return (stored or {}) | identity
    if stored is None:
        return identity | {"file_sizes": " ".join(text.rpartition(b":")[2].decode() for text in now.values())}
    sizes = stored["file_sizes"].encode().split()
    then = {i: now[i].rpartition(b":")[0] + b":" + size for i, size in zip(now, sizes, strict=False)}
    changed = [position for position in then if then[position] != now[position]]
    if changed and len(sizes) == len(now) and part.fingerprint(then) == stored["fingerprint"]:
        # Many sound files that differ are other data under the same names.
        sound = sum(not isinstance(x, ImageError) for x in read_images(part, changed, {}, spec, min_side=1))
        if sound <= min(max(2, len(now) // 100), len(now) // 2):
            warnings.warn(
                f"The run continues, although files were damaged or replaced since it began: "
                f"{preview([part.source(position) for position in changed])}.",
                stacklevel=5,
            )
            return stored
    return stored | identity


def split_file(parts: Mapping[str, Dataset | Stream]) -> dict[str, str]:
    """`split.csv`, which says in which split each image was."""
    listed = {name: part for name, part in parts.items() if isinstance(part, Dataset)}
    if not listed or sum(map(len, listed.values())) > _MAX_LISTED_IMAGES:
        return {}
    # Not `path_cell`, which escapes: each row must open its file.
    rows = (
        (no_formula(part.source(i), "./"), name) for name, part in listed.items() for i in range(len(part))
    )
    return {"split.csv": as_csv([("image", "split"), *rows])}


def plain(value: Any) -> Any:
    """`value` as JSON values."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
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
