"""timm's files. Its `config.json` names an architecture, with `model_args` on top."""

from __future__ import annotations

import dataclasses
import math
from types import ModuleType
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import brief
from keras_vit.checkpoints.formats import (
    conventions,
    timm_bare,
    timm_bit,
    timm_dinov3,
    timm_efficientnet,
    timm_names,
    timm_shown,
    timm_vit,
)
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.infer_config import (
    I21K_CLASSES,
    warn_of_assumptions,
    without_erased_head,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Config, Preprocessing, ResNetConfig, ViTConfig, as_vit
from keras_vit.config.metadata import Provenance
from keras_vit.models import Checkpoint

# A module for each of timm's classes, with `describe`, `weights`, `candidates` and `stored` as in `timm_vit`.
ARCHITECTURES: dict[str, ModuleType] = {
    name: family
    for family in (timm_vit, timm_dinov3, timm_bit, timm_efficientnet)
    for name in family.ARCHITECTURES
}
NAMINGS = (timm_vit.NAMING, timm_bit.NAMING, timm_efficientnet.NAMING)

_ANY_VALUE = {"img_size", "num_classes", "dynamic_img_size", "weight_init", "fix_init"}
_CLASSIFIERS = ("head.weight", "head.fc.weight", "classifier.weight")


def _pretrained_cfg(settings: Settings) -> Settings:
    """Old files have these fields at the top level."""
    return settings.section("pretrained_cfg") if "pretrained_cfg" in settings else settings


def _unsupported(name: str) -> ValueError:
    which = f", which has {what}," if (what := timm_names.lacking(name)) else ","
    return ValueError(
        f"it is timm's {brief(name)}{which} and only its ViT, DeiT, DINO, CLIP, SigLIP, hybrid, BiT and "
        "EfficientNet architectures, such as vit_base_patch16_224, resnetv2_50x1_bit and tf_efficientnet_b0, "
        "are supported. Choose a checkpoint of one of those."
    )


def check(settings: Settings, with_head: bool = False) -> tuple[Settings, Settings]:
    """Refuse what is not reproduced. Gives the arguments that timm builds with, and those that are stated."""
    name = settings.get("architecture", str)
    if name not in ARCHITECTURES:
        raise _unsupported(name)
    family, given = ARCHITECTURES[name], settings.section("model_args")
    defaults = family.ARCHITECTURES[name]
    given.require(**family.FIXED)
    for key in given.values.keys() - defaults.keys() - family.FIXED.keys() - _ANY_VALUE:
        if key in given and not key.endswith("_rate"):
            raise given.refuse(key, "absent to be supported")

    # `model_args` is recent. Before it, the input and the pooling were recorded only here.
    if size := _pretrained_cfg(settings).several("input_size", int):
        defaults = defaults | {"in_chans": size[0], "img_size": size[1:]}
    values = {key: settings.values[key] for key in ("global_pool",) if key in settings}
    values |= {key: value for key, value in given.values.items() if value is not None}
    stated = _poolable(Settings(settings.name, values), "global_pool", with_head)
    return Settings(settings.name, defaults | stated.values), stated


def _poolable(given: Settings, key: str, with_head: bool) -> Settings:
    """No head here mixes the mean and the maximum, but such a model's backbone is that of the mean."""
    if given.values.get(key) not in ("avgmax", "catavgmax"):
        return given
    if with_head:
        raise given.refuse(key, "another pooling, unless include_top=False")
    return Settings(given.name, given.values | {key: "avg"})


def describe(settings: Settings, given: Settings | None = None, **fields: Any) -> Config:
    """The model of a `config.json`. Other arguments and `fields` come from the tensors."""
    given, name = given or check(settings)[0], settings.get("architecture", str)
    classes = given.count("num_classes", _pretrained_cfg(settings).count("num_classes", 1000, 0), 0)
    config = ARCHITECTURES[name].describe(
        name,
        given,
        image_size=given.pair("img_size", (224, 224)),
        channels=given.count("in_chans", 0),
        classes=settings.count("num_classes", classes, 0),
        **fields,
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
        interpolation=cfg.choice("interpolation", conventions.TIMM_FILTERS, "bicubic"),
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


def notes_quick_gelu(settings: Settings) -> bool:
    cfg = _pretrained_cfg(settings).values
    return "quickgelu" in str(cfg.get("notes")).lower() or cfg.get("tag") == "openai"


def _trained_with_quick_gelu(settings: Settings, content: Content) -> bool:
    """timm's `_clip_` names run exact GELU even on such weights, so a classifier trained there has met it."""
    tensors = content.tensors | content.left_out
    biases = (tensors[name] for name in tensors if name.startswith("head.") and name.endswith(".bias"))
    return (
        notes_quick_gelu(settings) and not content.classes and not any(bias.read().any() for bias in biases)
    )


def _read_described(settings: Settings, content: Content) -> Checkpoint:
    name, cfg = settings.get("architecture", str), _pretrained_cfg(settings)
    given, stated = check(settings, content.request.head)
    fields: dict[str, Any] = {}
    if name in timm_names.ARGUMENTS and not content.request.as_stated:
        if given.values.get("act_layer") == "gelu" and _trained_with_quick_gelu(settings, content):
            given = Settings(given.name, given.values | {"act_layer": "quick_gelu"})
        given, fields = timm_shown.read(name, given, stated, content)
    config = describe(settings, given, **fields)

    stored = (math.prod(content.tensors[key].shape[:1]) for key in _CLASSIFIERS if key in content.tensors)
    classes = next(stored, config.classes) if content.classes is None else content.classes
    as_described = content.classes in (None, config.classes)
    regression = as_described and settings.values.get("problem_type") == "regression"
    multi_label = classes == I21K_CLASSES and not regression
    config = dataclasses.replace(config, classes=classes, multi_label=multi_label, regression=regression)
    arrays = ARCHITECTURES[name].weights(config, given, content.tensors)
    names = _class_names(settings, classes) if as_described else None
    provenance = Provenance(license=cfg.get("license", str))
    return Checkpoint(config, arrays, _preprocessing(cfg, config.channels), names, provenance)


def _read_bare(content: Content) -> Checkpoint:
    content = dataclasses.replace(content, arguments=_poolable(content.arguments, "gp", content.request.head))
    if timm_bit.NAMING.signature in content.tensors:
        checkpoint = timm_bit.infer(content)
    else:
        checkpoint = _read_described(timm_bare.config_for(content), content)
    rule = timm_bare.preprocessing_for(checkpoint.config, content)
    checkpoint = dataclasses.replace(checkpoint, preprocessing=rule)
    warn_of_assumptions(f"The checkpoint has no {CONFIG} of timm's beside it", checkpoint)
    return checkpoint


def read(content: Content) -> Checkpoint:
    content = dataclasses.replace(content, tensors=timm_vit.under_timms_names(content.tensors))
    checkpoint = _read_described(content.config, content) if content.config else _read_bare(content)
    # A head that a script replaced is a classifier.
    if content.classes is None and checkpoint.config.has_tokens:
        checkpoint = timm_vit.with_projection(checkpoint)
    # timm's first copies of Google's ImageNet-21k files kept both pre_logits and the erased head.
    return without_erased_head(checkpoint) if "pre_logits/dense/kernel" in checkpoint.arrays else checkpoint


def write(checkpoint: Checkpoint) -> Content:
    config, outputs = checkpoint.config, checkpoint.config.classes
    family: ModuleType = timm_bit if isinstance(config, ResNetConfig) else timm_efficientnet
    if isinstance(config, ViTConfig):
        checkpoint = timm_vit.storable(checkpoint)
        config = as_vit(checkpoint.config)
        family = timm_dinov3 if config.positions == "rope" else timm_vit
        outputs = config.projection_width or outputs
    changes = {
        name: {key: value for key, value in wanted.items() if value != family.ARCHITECTURES[name][key]}
        for name, wanted in family.candidates(config, checkpoint.arrays).items()
    }
    name, model_args = min(changes.items(), key=lambda item: len(item[1]))
    given = Settings(CONFIG, family.ARCHITECTURES[name] | model_args)
    tensors, roles = family.stored(config, checkpoint.arrays, given)
    preprocessing = checkpoint.preprocessing.for_channels(config.channels)
    cfg = {
        "custom_load": False,
        "input_size": [config.channels, *config.image_size],
        "interpolation": {ours: theirs for theirs, ours in conventions.TIMM_FILTERS.items()}[
            preprocessing.interpolation
        ],
        "crop_pct": preprocessing.crop_fraction,
        "crop_mode": "center" if preprocessing.keep_aspect else "squash",
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "num_classes": outputs,
        **roles,
    }
    if checkpoint.provenance.license:
        cfg["license"] = checkpoint.provenance.license
    values: dict[str, Any] = {"architecture": name, "num_classes": outputs, "num_features": config.width}
    if checkpoint.class_names:
        values["label_names"] = list(checkpoint.class_names)
    if config.regression:  # timm ignores this key, which is transformers'.
        values["problem_type"] = "regression"
    if model_args:
        values["model_args"] = model_args
    return Content(tensors, Settings(CONFIG, values | {"pretrained_cfg": cfg}))
