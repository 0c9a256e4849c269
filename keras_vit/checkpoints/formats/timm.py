"""timm's files. Its `config.json` names an architecture, with `model_args` on top."""

from __future__ import annotations

import dataclasses
import warnings
from types import ModuleType
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.errors import brief
from keras_vit.checkpoints.formats import conventions, timm_bit, timm_vit
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.infer_config import I21K_CLASSES, require_32_groups, without_erased_head
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Config, Preprocessing
from keras_vit.metadata import Provenance
from keras_vit.models import Checkpoint

# One module for each family of configs, with the names that `timm_vit` has.
_FAMILIES: dict[str, ModuleType] = {"vit": timm_vit, "resnet": timm_bit}
ARCHITECTURES = {name: family for family in _FAMILIES.values() for name in family.ARCHITECTURES}

_ANY_VALUE = {"img_size", "num_classes", "dynamic_img_size", "weight_init", "fix_init"}
_INTERPOLATIONS = {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos")} | {"box": "area"}


def recognises(tensors: Tensors) -> bool:
    return any(family.SIGNATURE in tensors for family in _FAMILIES.values())


def _pretrained_cfg(settings: Settings) -> Settings:
    """Old files have these fields at the top level."""
    return settings.section("pretrained_cfg") if "pretrained_cfg" in settings else settings


def _arguments(settings: Settings) -> Settings:
    """The arguments timm builds the model with."""
    name = settings.get("architecture", str)
    if name not in ARCHITECTURES:
        raise ValueError(
            f"it is timm's {brief(name)}, and only its plain ViT, DeiT, hybrid and BiT architectures, such "
            "as vit_base_patch16_224 and resnetv2_50x1_bit, are supported. Choose a checkpoint of one of "
            "those."
        )
    family, given = ARCHITECTURES[name], settings.section("model_args")
    defaults = family.ARCHITECTURES[name]
    given.require(**family.FIXED)
    for key in given.values.keys() - defaults.keys() - family.FIXED.keys() - _ANY_VALUE:
        if key in given and not key.endswith("_rate"):
            raise given.refuse(key, "absent to be supported")

    # `model_args` is recent. Before it, the input and the pooling were recorded only here.
    recorded = {key: settings.values[key] for key in ("global_pool",) if key in settings}
    if size := _pretrained_cfg(settings).several("input_size", int):
        recorded |= {"in_chans": size[0], "img_size": size[1:]}
    stated = {key: value for key, value in given.values.items() if value is not None}
    return Settings(settings.name, defaults | recorded | stated)


def describe(settings: Settings) -> Config:
    """The model of a `config.json`, apart from what only the tensors show."""
    given, name = _arguments(settings), settings.get("architecture", str)
    classes = given.count("num_classes", _pretrained_cfg(settings).count("num_classes", 1000, 0), 0)
    config = ARCHITECTURES[name].describe(
        name,
        given,
        image_size=given.pair("img_size", (224, 224)),
        channels=given.count("in_chans", 0),
        classes=settings.count("num_classes", classes, 0),
    )
    limits.check_config(config)
    return config


def _preprocessing(cfg: Settings, channels: int) -> Preprocessing:
    """The defaults are those of timm's `resolve_data_config`."""
    return Preprocessing(
        mean=cfg.several("mean", float, conventions.IMAGENET_MEAN),
        std=cfg.several("std", float, conventions.IMAGENET_STD),
        keep_aspect=cfg.choice("crop_mode", {"center": True, "squash": False}, "center"),
        crop_fraction=cfg.get("crop_pct", float, 0.875),
        interpolation=cfg.choice("interpolation", _INTERPOLATIONS, "bicubic"),
        round_crop_offset=True,
    ).for_channels(channels)


def _class_names(settings: Settings, classes: int) -> tuple[str, ...] | None:
    """`label_names` is a list, or a dict with gaps; `label_descriptions` turns ids into words."""
    for holder in (settings, _pretrained_cfg(settings)):
        key = "label_names" if "label_names" in holder else "labels"
        if not classes or not holder.values.get(key):
            continue
        if isinstance(labels := holder.values[key], dict):
            names = tuple(str(labels.get(str(index), index)) for index in range(classes))
        elif len(names := holder.several(key, str)) != classes:
            raise holder.refuse(key, f"a list of {classes} names")
        descriptions = holder.get("label_descriptions", dict, {})
        return tuple(str(descriptions.get(name, name)) for name in names)
    return None


def _read_described(settings: Settings, tensors: Tensors) -> Checkpoint:
    config, given = describe(settings), _arguments(settings)
    config = dataclasses.replace(config, multi_label=config.classes == I21K_CLASSES)
    family = _FAMILIES[config.family]
    config, tensors = family.complete(config, given, tensors)
    arrays = family.table_of(config, given).read(config, tensors)
    cfg = _pretrained_cfg(settings)
    provenance = Provenance(license=cfg.get("license", str))
    names = _class_names(settings, config.classes)
    return Checkpoint(config, arrays, _preprocessing(cfg, config.channels), names, provenance)


def _read_bare(tensors: Tensors) -> Checkpoint:
    family = next(family for family in _FAMILIES.values() if family.SIGNATURE in tensors)
    config, table, tensors, preprocessing = family.infer(tensors)
    arrays = table.read(config, tensors)
    warnings.warn(
        f"The checkpoint has no {CONFIG} beside it. Assuming timm's usual numerics and number of heads, "
        f"mean {preprocessing.mean} and deviation {preprocessing.std}. If it was trained otherwise, as DeiT "
        f"without distillation was, put its {CONFIG} in the same folder.",
        stacklevel=2,
    )
    return Checkpoint(config, arrays, preprocessing)


def read(content: Content) -> Checkpoint:
    checkpoint = (
        _read_described(content.config, content.tensors) if content.config else _read_bare(content.tensors)
    )
    # timm's first copies of Google's ImageNet-21k files kept both pre_logits and the erased head.
    return without_erased_head(checkpoint) if "pre_logits/dense/kernel" in checkpoint.arrays else checkpoint


def write(checkpoint: Checkpoint) -> Content:
    config, family = checkpoint.config, _FAMILIES[checkpoint.config.family]
    require_32_groups(config)
    candidates = family.candidates(config)
    changes = {
        name: {key: value for key, value in wanted.items() if value != family.ARCHITECTURES[name][key]}
        for name, wanted in candidates.items()
    }
    name, model_args = min(changes.items(), key=lambda item: len(item[1]))
    table = family.table_of(config, Settings(CONFIG, candidates[name]))
    preprocessing = checkpoint.preprocessing.for_channels(config.channels)
    cfg = {
        "custom_load": False,
        "input_size": [config.channels, *config.image_size],
        "interpolation": {ours: theirs for theirs, ours in _INTERPOLATIONS.items()}[
            preprocessing.interpolation
        ],
        "crop_pct": preprocessing.crop_fraction,
        "crop_mode": "center" if preprocessing.keep_aspect else "squash",
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "num_classes": config.classes,
        **family.layer_roles(config, table),
    }
    if checkpoint.provenance.license:
        cfg["license"] = checkpoint.provenance.license
    values: dict[str, Any] = {
        "architecture": name,
        "num_classes": config.classes,
        "num_features": config.width,
    }
    if checkpoint.class_names:
        values["label_names"] = list(checkpoint.class_names)
    if model_args:
        values["model_args"] = model_args
    return Content(table.write(config, checkpoint.arrays), Settings(CONFIG, values | {"pretrained_cfg": cfg}))
