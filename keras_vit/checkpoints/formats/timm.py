"""timm: ViT, DeiT, the hybrids and BiT."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats import timm_config as architectures
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.infer_config import (
    I21K_CLASSES,
    Shapes,
    infer_bit,
    infer_vit,
    require_32_groups,
    with_zero_rows,
    without_erased_head,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import TORCH_SUFFIXES, Table
from keras_vit.config import Config, Preprocessing, ResNetConfig, ViTConfig
from keras_vit.metadata import Provenance
from keras_vit.models import Checkpoint

describe = architectures.describe

_BACKBONE = "patch_embed.backbone."
_INTERPOLATIONS = {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos")} | {"box": "area"}


def _units(prefix: str) -> dict[str, str]:
    unit = prefix + "stages.{s}.blocks.{u}"
    return {
        **{f"stage_{{s}}_unit_{{u}}/conv{n}": f"{unit}.conv{n}" for n in (1, 2, 3)},
        **{f"stage_{{s}}_unit_{{u}}/norm{n}": f"{unit}.norm{n}" for n in (1, 2, 3)},
        "stage_{s}_unit_{u}/projection": f"{unit}.downsample.conv",
        "stage_{s}_unit_{u}/projection_norm": f"{unit}.downsample.norm",
    }


def _vit_table(root_alone: bool, fc_norm: bool) -> Table:
    root = _BACKBONE if root_alone else f"{_BACKBONE}stem."
    names = {
        "root/conv": f"{root}conv",
        "root/norm": f"{root}norm",
        **_units(_BACKBONE),
        "patch_embedding": "patch_embed.proj",
        "class_token/token": "cls_token",
        "distillation_token/token": "dist_token",
        "position_embedding/table": "pos_embed",
        "block_{i}/attention_norm": "blocks.{i}.norm1",
        "block_{i}/attention/query": "blocks.{i}.attn.qkv",
        "block_{i}/attention/key": "blocks.{i}.attn.qkv",
        "block_{i}/attention/value": "blocks.{i}.attn.qkv",
        "block_{i}/attention/out": "blocks.{i}.attn.proj",
        "block_{i}/mlp_norm": "blocks.{i}.norm2",
        "block_{i}/mlp/hidden": "blocks.{i}.mlp.fc1",
        "block_{i}/mlp/out": "blocks.{i}.mlp.fc2",
        "encoder_norm": "fc_norm" if fc_norm else "norm",
        "pooling/probe": "attn_pool.latent",
        "pooling/attention/query": "attn_pool.q",
        "pooling/attention/key": "attn_pool.kv",
        "pooling/attention/value": "attn_pool.kv",
        "pooling/attention/out": "attn_pool.proj",
        "pooling/mlp_norm": "attn_pool.norm",
        "pooling/mlp/hidden": "attn_pool.mlp.fc1",
        "pooling/mlp/out": "attn_pool.mlp.fc2",
        "pre_logits/dense": "pre_logits.fc",
        "head/dense": "head",
        "distillation_head/dense": "head_dist",
    }
    return Table(names, TORCH_SUFFIXES, outputs_first=True)


BIT = Table(
    {"root/conv": "stem.conv", **_units(""), "final_norm": "norm", "head/dense": "head.fc"},
    TORCH_SUFFIXES,
    outputs_first=True,
    reshapes={"head/dense/kernel": lambda shape, heads: (*shape, 1, 1)},
)


def _table(config: Config, fc_norm: bool) -> Table:
    if isinstance(config, ResNetConfig):
        return BIT
    return _vit_table(config.stem is not None and not config.stem.units, fc_norm)


def recognises(tensors: Tensors) -> bool:
    return "patch_embed.proj.weight" in tensors or "stages.0.blocks.0.conv3.weight" in tensors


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
    for holder in (settings, architectures.pretrained_cfg(settings)):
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
    config, given = describe(settings), architectures.arguments(settings)
    config = dataclasses.replace(config, multi_label=config.classes == I21K_CLASSES)
    if isinstance(config, ViTConfig):
        config = dataclasses.replace(config, pre_logits="pre_logits.fc.weight" in tensors)
        if given.get("no_embed_class", bool) and "pos_embed" in tensors:
            tensors = tensors | {"pos_embed": with_zero_rows(tensors["pos_embed"], config.prefix_tokens)}
    arrays = _table(config, architectures.has_fc_norm(given)).read(config, tensors)
    cfg = architectures.pretrained_cfg(settings)
    provenance = Provenance(license=cfg.get("license", str))
    names = _class_names(settings, config.classes)
    return Checkpoint(config, arrays, _preprocessing(cfg, config.channels), names, provenance)


def _read_bare(tensors: Tensors) -> Checkpoint:
    config: Config
    if "patch_embed.proj.weight" in tensors:
        fc_norm = "fc_norm.weight" in tensors
        table = _vit_table(f"{_BACKBONE}conv.weight" in tensors, fc_norm)
        numerics = architectures.NUMERICS | {"norm_after_pooling": fc_norm}
        config = infer_vit(Shapes(table, tensors), None, conventions.TORCH_RESNET, **numerics)
        config = dataclasses.replace(config, positions="learned")
        preprocessing = conventions.timm_vit(config.image_size[0], deit=config.distillation_token)
    else:
        table, config = BIT, infer_bit(Shapes(BIT, tensors), **conventions.TORCH_RESNET)
        preprocessing = conventions.timm_bit(config.image_size[0])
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
    config = checkpoint.config
    if getattr(config, "pre_logits", False):
        raise ValueError("timm's models have no place for pre_logits.")
    require_32_groups(config)
    name, model_args = architectures.closest(config)
    table = _table(config, getattr(config, "norm_after_pooling", False))
    preprocessing = checkpoint.preprocessing.for_channels(config.channels)
    is_vit = isinstance(config, ViTConfig)
    heads = [table.names[head] for head in ("head/dense", "distillation_head/dense") if head in table.names]
    cfg = {
        "custom_load": False,
        "input_size": [config.channels, *config.image_size],
        "fixed_input_size": is_vit,
        "interpolation": {ours: theirs for theirs, ours in _INTERPOLATIONS.items()}[
            preprocessing.interpolation
        ],
        "crop_pct": preprocessing.crop_fraction,
        "crop_mode": "center" if preprocessing.keep_aspect else "squash",
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "num_classes": config.classes,
        "first_conv": table.names[
            "patch_embedding" if is_vit and not getattr(config, "stem", None) else "root/conv"
        ],
        "classifier": heads if "distilled" in name else heads[0],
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
