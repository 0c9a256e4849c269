"""Adapting a checkpoint's weights to another image size, number of channels or head."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.config import Config, ViTConfig, as_vit
from keras_vit.config.classifier import JOINED
from keras_vit.config.metadata import Provenance
from keras_vit.layers.initializers import lecun
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import Checkpoint, LazyArrays, with_arrays

_HEADS = ("head/", "distillation_head/")


def adapt(checkpoint: Checkpoint, config: Config, new_head: bool = False, partly: bool = False) -> Checkpoint:
    """Carry a checkpoint's weights over to `config`.

    Positions are resized and the first filters fitted to the channels. The head starts at zero if
    `new_head` or its size changed; a `pre_logits` layer that is new is drawn at random. With `partly`,
    weights that only `config` has are left out instead of refused.
    """
    old, arrays = checkpoint.config, checkpoint.arrays
    if old.differing({"tokens_to_token": None}) and config.channels != old.channels:
        raise ValueError(
            f"A T2T-ViT normalises each window over its {old.channels} channels, so its weights cannot be "
            f"fitted to {config.channels}; give it {old.channels}, or pass {option('weights', None)}."
        )
    before, after = weight_shapes(old), weight_shapes(config)
    absent = {name for name in after if partly and name not in before and not name.startswith(_HEADS)}
    new_head = new_head or config.classes != old.classes
    reads_others = config.taps != old.taps or bool(config.joined) != bool(old.joined)

    def maker(name: str, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        if name.startswith(_HEADS) and new_head:
            return lambda: np.full(shape, config.head_bias if name.endswith("bias") else 0, "float32")
        if name.startswith("standardization/") and reads_others:
            return lambda: np.full(shape, name.endswith("scale"), "float32")
        if name.startswith("pre_logits/") and name not in before:
            return lambda: lecun().array(shape) if name.endswith("kernel") else np.zeros(shape, "float32")
        if name.removeprefix(JOINED).startswith("position_embedding/") and name in before:
            pair = (as_vit(x.joined if x.joined and name.startswith(JOINED) else x) for x in (old, config))
            return functools.partial(_resize_positions, name, arrays, *pair)
        if name == next(iter(after)) and name in before and config.channels != old.channels:
            return lambda: _fit_channels(arrays[name], config.channels, standardized=name.startswith("root/"))
        if before.get(name) != shape:
            raise ValueError(
                f"The new config needs {name} of shape {shape}, and the weights have {before.get(name)}; "
                "trained weights cannot be kept when layer sizes or structure change."
            )
        return functools.partial(arrays.__getitem__, name)

    makers = {name: maker(name, shape) for name, shape in after.items() if name not in absent}
    # A model that was cut short lacks its later weights, and one with LoRA has more.
    makers = {
        name: make
        for name, make in makers.items()
        if name in arrays or name not in before or (new_head and name.startswith(_HEADS))
    }
    makers |= {name: functools.partial(arrays.__getitem__, name) for name in arrays if name not in before}
    return dataclasses.replace(
        checkpoint,
        config=config,
        arrays=LazyArrays(makers),
        class_names=None if new_head else checkpoint.class_names,
    )


def with_new_head(checkpoint: Checkpoint, config: Config, partly: bool = False) -> Checkpoint:
    """`adapt` with a head for other classes, which sees the whole photo."""
    rule = checkpoint.preprocessing.for_new_head()
    return dataclasses.replace(adapt(checkpoint, config, True, partly), preprocessing=rule)


def join(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    """Two ViTs with taps as one, with a new head."""
    config = dataclasses.replace(as_vit(first.config), joined=as_vit(second.config))
    mean, deviation, own_mean, own_deviation = (
        np.array(x) for each in (first, second) for x in (each.preprocessing.mean, each.preprocessing.std)
    )
    pixels = {
        f"{JOINED}pixels/mean": ((own_mean - mean) / deviation).astype("float32"),
        f"{JOINED}pixels/scale": (deviation / own_deviation).astype("float32"),
    }
    body = (name for name in second.arrays if not name.startswith(("standardization/", *_HEADS)))
    makers = {JOINED + name: functools.partial(second.arrays.__getitem__, name) for name in body}
    both = with_arrays(adapt(first, config, new_head=True, partly=True), config, LazyArrays(makers))
    one, other = first.provenance, second.provenance
    provenance = Provenance(
        source=" + ".join(filter(None, (one.public_source, other.public_source))),
        license=" AND ".join(dict.fromkeys(filter(None, (one.license, other.license)))) or None,
        tag="joined",
    )
    return dataclasses.replace(with_arrays(both, config, pixels), provenance=provenance)


def with_class_order(checkpoint: Checkpoint, names: tuple[str, ...]) -> Checkpoint | None:
    """The checkpoint with its head in the order of `names`; `None` unless those are its own classes."""
    own = tuple(checkpoint.class_names or ())
    if own == names:
        return checkpoint
    if sorted(own) != sorted(names) or len(set(own)) < len(own):
        return None
    place = {name: index for index, name in enumerate(own)}
    order = [place[name] for name in names]
    heads = (name for name in weight_shapes(checkpoint.config) if name.startswith(_HEADS))
    arrays = {name: checkpoint.arrays[name][..., order] for name in heads}
    return dataclasses.replace(with_arrays(checkpoint, checkpoint.config, arrays), class_names=names)


def _resize_positions(name: str, arrays: Mapping[str, Any], old: ViTConfig, new: ViTConfig) -> np.ndarray:
    table: np.ndarray = arrays[name]
    before, after = (config.position_grid or config.grid for config in (old, new))
    if before == after and old.tokens.positioned == new.tokens.positioned:
        return table
    rows, columns = (
        interpolation_matrix(a, b, new.position_resize) for a, b in zip(before, after, strict=True)
    )
    if not name.endswith("table"):
        return ((rows if name.endswith("rows") else columns) @ table).astype("float32")
    prefix, patches = np.split(table, [old.tokens.positioned], axis=1)
    prefix = np.pad(prefix, ((0, 0), (0, new.tokens.positioned), (0, 0)))[:, : new.tokens.positioned]
    patches = np.einsum("ai,bj,ijd->abd", rows, columns, patches.reshape(*before, -1), optimize=True)
    return np.concatenate([prefix, patches.reshape(1, -1, old.width)], axis=1, dtype="float32")


def _fit_channels(kernel: np.ndarray, channels: int, standardized: bool) -> np.ndarray:
    have = kernel.shape[2]
    if channels == 1:
        return kernel.sum(axis=2, keepdims=True)
    if channels < have or have == 1:
        raise ValueError(
            f"Weights for {have} channels cannot be fitted to {channels}; they can be summed to 1 channel, "
            f"and colour weights can be extended to more. Change the channels, or pass "
            f"{option('weights', None)}."
        )
    if standardized:
        # Centred filters stay zero on the new channels when they are standardised.
        kernel = kernel - kernel.mean(axis=(0, 1, 2))
    return np.pad(kernel, ((0, 0), (0, 0), (0, channels - have), (0, 0)))
