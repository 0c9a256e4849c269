"""All that is known of older formats. Writers store every field, and readers call `upgrade` once.

Format 1 left a field out while it had its default. The tables hold those, so that today's may change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

FORMAT = 2

Values = dict[str, Any]
Kind = Literal["model", "npz", "export", "run", "checkpoint", "results"]

_PREPROCESSING = {"round_long_side": False, "pixel_max": None}
_HEAD = {"regression": False, "taps": []}
_CONFIGS: dict[str, Values] = {
    "efficientnet": _HEAD,
    "resnet": _HEAD | {"max_pooling": False},
    "vit": _HEAD
    | dict(layer_scale=None, drop_edge=False, registers=0, embedding_norm=False, swiglu=False)
    | dict(projection_width=None, normalize_features=False, position_grid=None, rope_base=100.0)
    | dict(final_norm=True, tokens_to_token=None, token_width=64, performer_dropout_rate=0.1, qk_scale=None),
}
_BLOCK = {"layer_scale": None, "swiglu": False, "causal": False, "qk_scale": None}
_LAYERS: dict[str, Values] = {
    "TransformerBlock": _BLOCK,
    "MergingBlock": _BLOCK,
    "Attention": {"qk_scale": None},
    "Mlp": {"swiglu": False},
    "PatchEmbedding": {"drop_edge": False},
}
_RECIPE: Values = (
    dict(beta_2=0.999, keep_best=False, patience=None, metric="auto")
    | dict(decoder_width=512, decoder_depth=8, normalize_targets=True)
    | dict(frozen_statistics=None, tf32=None)
)
_AUGMENTATION = {"quarter_turns": False, "crop_sampler": "torchvision", "vertical_flip": False}


class LaterFormat(ValueError):
    """A file that a later release wrote."""


def upgrade(kind: Kind, values: Values, where: object) -> Values:
    """Stored JSON values in today's shape, without their version. `where` names the file in an error."""
    key, migrate = _KINDS[kind]
    values = dict(values)
    if (version := values.pop(key)) == 1:
        return migrate(values)
    if version != FORMAT:
        raise LaterFormat(
            f"{where} is in format {version}, and this release reads up to format {FORMAT}; "
            "upgrade keras_vit."
        )
    return values


def stamped(kind: Kind, values: Values) -> Values:
    """`values` with today's version, to be stored."""
    return {_KINDS[kind][0]: FORMAT, **values}


def upgrade_layer(class_name: str, config: Values) -> Values:
    """A layer's config has no version of its own."""
    return _LAYERS.get(class_name, {}) | config


def _model(values: Values) -> Values:
    config = _CONFIGS[values["family"]] | values["config"]
    if config.get("stem"):
        config["stem"] = _CONFIGS["resnet"] | config["stem"]
    return values | {"config": config, "preprocessing": _PREPROCESSING | values["preprocessing"]}


def _npz(values: Values) -> Values:
    return {"regression": False, "reads_first_patch": False} | values


def _export(values: Values) -> Values:
    spec = values["input"] | {"preprocessing": _PREPROCESSING | values["input"]["preprocessing"]}
    return {"bfloat16": False, "needs_vnni": False, "tuning": None} | values | {"input": spec}


def _run(values: Values) -> Values:
    settings = dict(values.get("settings", {}))
    for name, recipe in settings.items():
        if isinstance(recipe, dict) and "augmentation" in recipe:
            settings[name] = _RECIPE | recipe | {"augmentation": _AUGMENTATION | recipe["augmentation"]}
    return values | {"settings": settings}


_KINDS: dict[Kind, tuple[str, Callable[[Values], Values]]] = {
    "model": ("format_version", _model),
    "npz": ("keras_vit", _npz),
    "export": ("format_version", _export),
    "run": ("format", _run),
    "checkpoint": ("format", dict),
    "results": ("format", dict),
}
