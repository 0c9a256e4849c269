"""What training decides about how a model reads its images. The model stores it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.config import Preprocessing
from keras_vit.data import Dataset
from keras_vit.data.images.decode import deep_values
from keras_vit.data.images.depth import level_holding, peak_of
from keras_vit.data.reading import Source, map_images
from keras_vit.data.streams import Stream
from keras_vit.devices import collectives
from keras_vit.models.graph.lookup import find_layers, find_metadata, has_own_head
from keras_vit.probes.head import has_new_head

# So many images, evenly spread, stand for a larger set.
_SAMPLE = 4096


def settle_rule(
    model: keras.Model,
    train: Any,
    talk: bool,
    teacher: keras.Model | None = None,
    stored: Mapping[str, Any] | None = None,
) -> bool:
    """Complete the model's `Preprocessing`, in place, and tell whether it changed.

    Args:
        train: A `Dataset` or a `Stream`.
        stored: The settings of the run that is being continued.
    """
    if (first := next(find_layers(model, layers.Preprocessor), None)) is None:
        return False
    rule = before = first.metadata.preprocessing
    if not has_own_head(model) and has_new_head(model):  # A head of the user's, on a backbone of ours.
        rule = rule.for_new_head()
    if began := (stored or {}).get("model", {}).get("preprocessing"):
        then = dataclasses.replace(Preprocessing(**began), pixel_max=rule.pixel_max)
        rule = then if then.for_new_head() == rule else rule
    if rule.pixel_max is None and (level := _white_level(train, first.metadata.config.channels)):
        # A teacher gets the student's pixels.
        taught = None if teacher is None else find_metadata(teacher)
        rule = dataclasses.replace(rule, pixel_max=(taught and taught.preprocessing.pixel_max) or level)
        if talk:
            kept = option("pixel_max", rule.pixel_max)
            print(f"The images have more than 8 bits. The model keeps {kept} as white.", file=sys.stderr)
    if rule != before:
        first.metadata = dataclasses.replace(first.metadata, preprocessing=rule)
    return rule != before


def _white_level(train: Dataset | Stream, channels: int) -> float | None:
    if isinstance(train, Stream):
        level = find_white_level(train.deep_images(_SAMPLE), channels)
        return level and int(collectives.gather(level).max())  # Each process may read other images.
    images = train._parts()[0]  # Without any pseudo-labelled ones.
    most = _SAMPLE // 16 if images._is_remote else _SAMPLE
    return find_white_level(images.subset(slice(None, None, len(images) // (most + 1) + 1)), channels)


def find_white_level(images: Dataset | Iterable[tuple[Source, object]], channels: int) -> float | None:
    """The level that holds the brightest image; `None` if none needs one. A photo is not decoded."""

    def measure(_: int, raw: object) -> tuple[float, bool] | None:
        values = deep_values(raw, channels)
        return None if values is None else (peak_of(values), values.dtype.kind == "f")

    found = [(x[0], x[1], name) for name, x in map_images(measure, images) if isinstance(x, tuple)]
    if not found:
        return None
    peak, floats, name = max(found, key=lambda each: each[0])
    level, usual = level_holding(peak, floats), np.quantile([each[0] for each in found], 0.9, method="lower")
    if 0 < usual <= level / 16:
        raise ValueError(
            f"The values of {escaped(str(name))} reach {peak:g}, and most images stay below {usual:g}, "
            f"so they would turn black. Scale all images alike, or choose white with {option('pixel_max')}."
        )
    return level
