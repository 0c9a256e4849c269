"""A config for a file of timm's that has none, from its tensors and what a training script noted."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from keras_vit.checkpoints.formats import conventions, timm_dinov3, timm_efficientnet, timm_names, timm_vit
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Config, EfficientNetConfig, Preprocessing, ViTConfig

# The family that a tensor points to when no script names the architecture. The first that is present wins.
_USUAL = {
    timm_dinov3.PERIODS: "vit_base_patch16_dinov3",
    "norm_pre.weight": "vit_base_patch16_clip_224",
    "dist_token": "deit_base_distilled_patch16_224",
    timm_vit.NAMING.signature: "vit_base_patch16_224",
}


def _architecture(named: str, content: Content) -> str:
    tensors = content.tensors
    if timm_efficientnet.NAMING.signature in tensors:
        # Tensors do not tell timm's own EfficientNets from Google's, which they are taken for unless named.
        size = timm_efficientnet.size_of(tensors)
        return size if named == size else f"tf_{size}"
    if named in timm_names.ARGUMENTS or timm_names.lacking(named):
        return named
    if "pos_embed" not in tensors and "blocks.0.gamma_1" in tensors:
        raise ValueError(
            "it has no position table, and its tensors do not show which rotary positions it uses. For "
            f'DINOv3, put a {CONFIG} beside it, such as {{"architecture": "vit_small_patch16_dinov3"}}.'
        )
    return next(name for mark, name in _USUAL.items() if mark in tensors)


def _named(content: Content) -> str:
    return str(content.arguments.values.get("model"))[:200].partition(".")[0]


def config_for(content: Content) -> Settings:
    """Scripts other than timm's may mean anything by its names, so values of another type are passed over."""
    script, name = content.arguments.values, _architecture(_named(content), content)
    stated: dict[str, Any] = {}
    if timm_dinov3.PERIODS in content.tensors:  # Meta's code reads the class token, unlike timm's.
        stated["global_pool"] = "token"
    if isinstance(script.get("gp"), str) and script["gp"]:
        stated["global_pool"] = script["gp"]
    if "efficientnet" in name:
        stated |= {key: script.get(key) for key in ("bn_eps", "bn_momentum")}
        stated["in_chans"] = timm_efficientnet.channels_of(content.tensors)
    if isinstance(keywords := script.get("model_kwargs"), dict):
        stated |= {key: value for key, value in keywords.items() if isinstance(key, str)}
    match script.get("input_size") or script.get("img_size"):
        case [*_, int(height), int(width)] | (int(height) as width) if min(height, width) >= 16:
            cfg = {"input_size": [3, height, width]}
        case _:
            cfg = {}
    return Settings(content.arguments.name, dict(architecture=name, model_args=stated, pretrained_cfg=cfg))


def _usual_preprocessing(config: Config, named: str) -> Preprocessing:
    size = config.image_size[0]
    if isinstance(config, EfficientNetConfig):
        return conventions.timm_efficientnet(size)
    if not isinstance(config, ViTConfig):
        return conventions.timm_bit(size)
    deit = (config.layer_scale and config.has_class_token) or config.distillation_token or "deit" in named
    rule = conventions.timm_vit(size, deit=bool(deit))
    if config.embedding_norm or re.search("_clip_|radio", named):
        return dataclasses.replace(rule, mean=conventions.CLIP.mean, std=conventions.CLIP.std)
    return dataclasses.replace(rule, crop_fraction=1.0) if config.positions == "rope" else rule


def preprocessing_for(config: Config, content: Content) -> Preprocessing:
    """The family's, with what timm's training script was told."""
    usual, script = _usual_preprocessing(config, _named(content)), content.arguments.values
    changes: dict[str, Any] = {}
    for name in ("mean", "std"):
        values = script.get(name)
        if isinstance(values, list | tuple) and all(type(value) in (int, float) for value in values):
            changes[name] = tuple(values) * 3 if len(values) == 1 else values
    if type(script.get("crop_pct")) is float:
        changes["crop_fraction"] = script["crop_pct"]
    if isinstance(method := script.get("interpolation"), str) and method in conventions.TIMM_FILTERS:
        changes["interpolation"] = conventions.TIMM_FILTERS[method]
    try:
        return dataclasses.replace(usual, **changes)
    except (ValueError, OverflowError):
        return usual
