"""A pretrained model as `auto` sees it: the features that it offers, and the classifier on some of them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import math
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.config import Preprocessing, variant_of
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.config.metadata import Options
from keras_vit.data import Dataset, InputSpec, class_checks
from keras_vit.devices.precision import cpu_prefers_bfloat16
from keras_vit.inference.cached import cached_outputs
from keras_vit.models import cost, describe, metadata_of, surgery
from keras_vit.models.class_names import name_classes
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit.models.graph.lookup import main_blocks, policy_of
from keras_vit.models.graph.stock import can_rebuild, is_as_built
from keras_vit.models.views import taps_model
from keras_vit.probes import head
from keras_vit.storage.cache import Folder
from keras_vit.training.engine.batch_statistics import norms_of
from keras_vit.training.engine.input_rule import settle_rule

_MAX_BYTES_IN_MEMORY = 2**29
# Below this many multiply-adds an image, half precision saves nothing.
_MACS_FOR_BFLOAT16 = 10**9


def backbones_of(
    models: Sequence[keras.Model], data: Dataset, talk: bool, exact: bool = False
) -> list[Backbone]:
    """ViTs that could be joined but for their resizing filters all get the bicubic one.

    On CIFAR-100, enlarging bilinearly costs DINOv2 7 points and B/16 over one.
    """
    models = [_prepared(model, data, talk) for model in models]
    rules = {model: pixels for model in models if (pixels := _pixels_of(model))}
    plain: dict[str, Any] = {
        "interpolation": "bicubic",
        "antialias": True,
        "round_crop_offset": False,
        "round_long_side": False,
    }
    for model, (shape, rule) in rules.items():
        like = dataclasses.replace(rule, **plain)
        if any(
            x == shape and y != rule and dataclasses.replace(y, **plain) == like for x, y in rules.values()
        ):
            first = model.get_layer("preprocessor")
            own = dataclasses.replace(first.metadata.preprocessing, **plain)
            first.metadata = dataclasses.replace(first.metadata, preprocessing=own)
    return [Backbone(model, data.class_names, exact) for model in models]


class Backbone:
    """One model with a head for the data's classes.

    Attributes:
        model: The given model if its head fits the data, or else a copy with a new head.
        body: A view of it that gives every tap.
        columns: Where each tap lies in a row of `features`.
        sets: The sets of taps to choose from, the model's own features first.
        macs: Its work on an image; 0 if that is not known.
        pixels: The images that it takes, if it can be joined to another that takes the same.
    """

    def __init__(self, model: keras.Model, class_names: Sequence[str], exact: bool) -> None:
        self.model = model
        ours, self.pixels = can_rebuild(model), _pixels_of(model)
        self.macs = cost(metadata_of(model).config).macs if ours else 0
        is_faster = self.macs > _MACS_FOR_BFLOAT16 and cpu_prefers_bfloat16()
        if is_faster and not exact and policy_of(model).name == "float32":
            model = surgery.with_config(model, dtype="mixed_bfloat16")
        self.name, self.body = model.name, head.before_head(model)
        own, by_depth = self.body.outputs[0], []
        if ours:
            metadata = metadata_of(model)
            source = metadata.provenance.public_source or Path(metadata.provenance.source or "").name
            self.name = source or variant_of(metadata.config) or model.name
            by_depth = [] if metadata.config.taps else _taps_by_depth(model)
        self.sets = _sets(by_depth)
        widths = {OWN_FEATURES: own.shape[-1]}
        if every := list(dict.fromkeys(itertools.chain(*by_depth))):
            self.body, widths = taps_model(model, [*every, OWN_FEATURES])
        ends = itertools.accumulate(widths.values())
        self.columns = {tap: np.arange(end - widths[tap], end) for tap, end in zip(widths, ends, strict=True)}
        self.spec, self._class_names = InputSpec.of(model), class_names
        identity = fingerprint(self.body), repr(self.spec), list(widths)
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    def features(
        self,
        data: Dataset,
        hashes: Sequence[bytes],
        cache: Folder | None,
        batch_size: int,
        on_error: str,
        talk: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every tap of every image, float32 (images, width), and a mask of the readable images."""
        rows = cached_outputs(
            self.body,
            self.spec,
            data,
            batch_size,
            folder=cache,
            model_key=self.key,
            digests=hashes,
            on_error=on_error,
            progress=talk and self.name,
        )
        with contextlib.closing(rows):
            return _table(rows, (len(data), self.body.output_shape[1]))

    def classifier(
        self,
        read: Sequence[str],
        fitted: Sequence[np.ndarray],
        joined: tuple[keras.Model, Sequence[str]] | None = None,
    ) -> keras.Model:
        """The model whose logits are `features @ kernel + bias`: `model` itself if it reads its own."""
        model, (mean, deviation, kernel, bias) = self.model, fitted
        if joined or tuple(read) != (OWN_FEATURES,):
            # Together as long as one block's features, for which the recipes' rates are made.
            scale = 1 / deviation / np.sqrt(len(read) + len(joined[1] if joined else ()))
            model = surgery.with_taps(model, read, joined)
            layer = model.get_layer("standardization")
            layer.set_weights([mean.astype("float32"), scale.astype("float32")])
            kernel, bias = kernel / scale[:, None], bias + mean @ kernel
        head.set_head(model, kernel, bias)
        name_classes(model, self._class_names)
        if can_rebuild(model) and any(norm.is_live for norm in norms_of(model)):
            # The head was fitted on batch norm's stored statistics, which training would replace.
            return surgery.with_config(model, frozen_statistics=True)
        return model


def _table(rows: Iterable[tuple[int, np.ndarray]], shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows in their places, and a mask of those that came. A large table is kept in a temporary file."""
    found, size = np.zeros(shape[0], bool), 4 * math.prod(shape)
    if size <= _MAX_BYTES_IN_MEMORY:
        table = np.zeros(shape, "float32")
        for position, row in rows:
            table[position], found[position] = row, True
        return table, found
    try:
        # Never through a memory map, which answers a full disk by killing the process.
        with tempfile.TemporaryFile() as file:
            file.writelines(itertools.repeat(bytes(4 * shape[1]), shape[0]))  # Fails before the model runs.
            for position, row in rows:
                file.seek(4 * shape[1] * position)
                file.write(row.tobytes())
                found[position] = True
            file.flush()
            return np.asarray(np.memmap(file, "float32", "r", shape=shape)), found
    except OSError as error:
        raise OSError(
            f"The features need {size / 2**20:,.0f} MiB in the temporary folder {tempfile.gettempdir()}: "
            f"{error.strerror or error}. Make room there, or set TMPDIR to another folder."
        ) from error


def _prepared(model: keras.Model, data: Dataset, talk: bool) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"model must be a Keras model, such as keras_vit.ViTB16(), or a list of them, "
            f"not {type(model).__name__}."
        )
    model = _with_fitting_head(model, data) if can_rebuild(model) else model
    class_checks.check_classes(model, data)
    if not head.head_layers(model):
        raise ValueError(
            f'The recipe "auto" needs a model that ends in a keras_vit head or a Dense with a bias, '
            f"and {model.name!r} does not."
        )
    settle_rule(model, data, talk)
    return model


def _pixels_of(model: keras.Model) -> tuple[object, Preprocessing] | None:
    """Of a plain ViT: its input's shape, and its rule without the mean and the deviation."""
    if not is_as_built(model):
        return None
    config, options, rule = (getattr(metadata_of(model), x) for x in ("config", "options", "preprocessing"))
    if (
        not config.has_tokens
        or config.taps
        or options != Options(classifier_activation=options.classifier_activation)
    ):
        return None
    return (config.image_size, config.channels), dataclasses.replace(rule, mean=(0,), std=(1,))


def _with_fitting_head(model: keras.Model, data: Dataset) -> keras.Model:
    described, config = describe(model), metadata_of(model).config
    fits = (
        described.classes == len(data.class_names)
        and described.class_names in (None, data.class_names)
        and (described.multi_label or not data.multi_label)
        and config.regression == data.regression
        and not config.has_pre_logits
    )
    activation = "sigmoid" if data.multi_label else "auto"
    return (
        model if fits else surgery.with_head(model, data.class_names, activation, regression=data.regression)
    )


def _taps_by_depth(model: keras.Model) -> list[list[str]]:
    """The taps at a quarter, a half and three quarters of the depth, and at the last block but one.

    The last block counts through the model's own features, so a class-token ViT still skips its patches.
    """
    config, blocks = metadata_of(model).config, main_blocks(model)
    if (depth := len(blocks)) < 2:
        return []
    places = [min(max(quarter * depth // 4, 1), depth - 1) - 1 for quarter in (1, 2, 3, 4)]
    return [[f"{blocks[place].name}/{mode}" for mode in config.poolings] for place in places]


def _sets(by_depth: list[list[str]]) -> list[tuple[str, ...]]:
    """Runs of neighbouring depths: late ones suit images like the pre-training's, and early ones textures."""
    levels = [*(by_depth or [[]] * 4), [OWN_FEATURES]]
    runs = (levels[start:stop] for start, stop in ((4, 5), (3, 5), (2, 5), (0, 5), (1, 3), (0, 2)))
    return [
        each for each in dict.fromkeys(tuple(dict.fromkeys(itertools.chain(*run))) for run in runs) if each
    ]
