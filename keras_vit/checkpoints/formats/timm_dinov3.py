"""DINOv3, from timm's class `Eva` or Meta's code, which rename some of a ViT's arguments and tensors."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from keras_vit.checkpoints.containers.tensor import Tensor, Tensors, without, zeros
from keras_vit.checkpoints.formats import timm_names, timm_vit
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Arrays
from keras_vit.config import ViTConfig

_RENAMED = dict(reg_tokens="num_reg_tokens", fc_norm="use_fc_norm", pre_norm="use_pre_transformer_norm")

# Arguments that are reproduced here, and those that may appear only with the architecture's value.
_DEFAULTS: dict[str, Any] = dict(
    in_chans=3,
    class_token=True,
    num_reg_tokens=4,
    use_fc_norm=False,
    use_pre_transformer_norm=False,
    swiglu_mlp=False,
    swiglu_align_to=0,
    rope_temperature=100,
    attn_type="eva",
    dynamic_img_size=True,
    # These act in training only.
    **dict.fromkeys(["rope_shift_coords", "rope_jitter_coords", "rope_rescale_coords"]),
)
FIXED: dict[str, Any] = dict(
    rope_type="dinov3", rope_rotate_half=True, use_rot_pos_emb=True, use_abs_pos_emb=False, qkv_fused=True
)

ARCHITECTURES = {name: _DEFAULTS | own for name, own in timm_names.ARGUMENTS.items() if "dinov3" in name}

_SCALES = {
    "block_{i}/attention_scale/gamma": "blocks.{i}.gamma_1",
    "block_{i}/mlp_scale/gamma": "blocks.{i}.gamma_2",
}
_BIASES = {
    f"block_{{i}}/attention/{part}/bias": f"blocks.{{i}}.attn.{part[0]}_bias"
    for part in ("query", "key", "value")
}
OWN_NAMES = (_SCALES, _BIASES)
# Only Meta's files have these: the periods of the rotary positions, and layers that serve training alone.
PERIODS, _UNUSED = "rope_embed.periods", ("local_cls_norm.", "projectors.")


def _as_vit(given: Settings) -> Settings:
    renamed = {theirs: given.values[ours] for theirs, ours in _RENAMED.items()}
    return Settings(given.name, timm_vit.DEFAULTS | given.values | renamed | {"pos_embed": "none"})


def _rope_base(periods: Tensor, usual: float) -> float:
    """The periods are powers of the base, which Meta's files round to bfloat16."""
    values, count = periods.read().ravel().astype(float), periods.size
    with np.errstate(all="ignore"):
        for base in (usual, values[-1] ** (count / max(count - 1, 1))):
            if np.allclose(values, base ** (np.arange(count) / count), rtol=0.01):
                return float(base)
    raise ValueError(
        f"its {PERIODS} are not the powers of one base, and no other rotary positions are supported."
    )


def shown(arguments: dict[str, Any], found: ViTConfig, given: Settings, tensors: Tensors) -> dict[str, Any]:
    """What the tensors show of a ViT's arguments under Eva's names, and what they show of its own."""
    own = {_RENAMED.get(key, key): value for key, value in arguments.items()}
    own |= dict(swiglu_mlp=found.swiglu, swiglu_align_to=0)
    if periods := tensors.get(PERIODS):
        own["rope_temperature"] = _rope_base(periods, given.get("rope_temperature", float))
        own["num_heads"] = found.width // (4 * periods.size)
    return own


def describe(name: str, given: Settings, **common: Any) -> ViTConfig:
    # Eva's attention pooling also reads the registers.
    given.choice("global_pool", dict.fromkeys(["token", "avg", "max", ""]), None)
    given.choice("attn_type", dict.fromkeys(["eva", "rope"]), None)
    config = timm_vit.describe(name, _as_vit(given), **common)
    swiglu = given.get("swiglu_mlp", bool)
    multiple = given.count("swiglu_align_to", 0, minimum=0) if swiglu else 0
    return dataclasses.replace(
        config,
        positions="rope",
        rope_base=float(given.get("rope_temperature", float)),
        swiglu=swiglu,
        mlp_width=config.mlp_width + -config.mlp_width % (multiple or 1),
    )


def weights(config: ViTConfig, given: Settings, tensors: Tensors) -> Arrays:
    tensors = without((PERIODS, *_UNUSED), tensors)
    for layer in (f"blocks.{index}.attn." for index in range(config.depth)):
        if f"{layer}q_bias" in tensors:
            tensors.setdefault(f"{layer}k_bias", zeros((config.width,)))
        bias, mask = tensors.get(f"{layer}qkv.bias"), tensors.get(f"{layer}qkv.bias_mask")
        if bias and mask and bias.shape == mask.shape:
            tensors[f"{layer}qkv.bias"] = bias.changed(functools.partial(np.multiply, mask.read()))
            del tensors[f"{layer}qkv.bias_mask"]
    return timm_vit.weights(config, _as_vit(given), tensors, *OWN_NAMES)


def candidates(config: ViTConfig, arrays: Arrays) -> dict[str, dict[str, Any]]:
    if not config.layer_scale or config.stem or config.distillation_token:
        raise ValueError("timm's models with rotary positions have layer scale, no stem and one head.")
    # A key bias that training has moved counts, since it is turned with the key.
    key_bias = config.qkv_bias and any(
        arrays[f"block_{i}/attention/key/bias"].any() for i in range(config.depth)
    )
    wanted = {_RENAMED.get(key, key): value for key, value in timm_vit.arguments_for(config).items()} | dict(
        swiglu_mlp=config.swiglu,
        rope_temperature=config.rope_base,
        attn_type="rope" if key_bias else "eva",
        dynamic_img_size=not config.drop_edge,
    )
    return {
        name: {key: value for key, value in wanted.items() if key in own}
        | ({"swiglu_align_to": 1} if config.mlp_width % (own["swiglu_align_to"] or 1) else {})
        for name, own in ARCHITECTURES.items()
    }


def stored(config: ViTConfig, arrays: Arrays, given: Settings) -> tuple[Tensors, dict[str, Any]]:
    # Eva's own attention has a query bias, a value bias and no key bias.
    rows = _SCALES | (_BIASES if given.values["attn_type"] == "eva" else {})
    rows |= timm_vit.SPLIT_GATE if config.swiglu and given.get("swiglu_align_to", int) else {}
    tensors, roles = timm_vit.stored(config, arrays, _as_vit(given), rows)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".k_bias")}, roles
