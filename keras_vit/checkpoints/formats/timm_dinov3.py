"""timm's DINOv3. Its class is `Eva`, which has other names for some of a ViT's arguments and tensors."""

from __future__ import annotations

import dataclasses
from typing import Any

from keras_vit.checkpoints.containers.tensor import Tensors, zeros
from keras_vit.checkpoints.formats import timm_names, timm_vit
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Arrays, Table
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


def _as_vit(given: Settings) -> Settings:
    renamed = {theirs: given.values[ours] for theirs, ours in _RENAMED.items()}
    return Settings(given.name, timm_vit.DEFAULTS | given.values | renamed | {"pos_embed": "none"})


def _splits_biases(given: Settings) -> bool:
    """Eva's own attention has a query bias, a value bias and no key bias."""
    return given.choice("attn_type", {"eva": True, "rope": False}, None)


def table_of(config: ViTConfig, given: Settings) -> Table:
    names = {
        "block_{i}/attention_scale/gamma": "blocks.{i}.gamma_1",
        "block_{i}/mlp_scale/gamma": "blocks.{i}.gamma_2",
    }
    if _splits_biases(given):
        for part in ("query", "key", "value"):
            names[f"block_{{i}}/attention/{part}/bias"] = f"blocks.{{i}}.attn.{part[0]}_bias"
    if config.swiglu and given.get("swiglu_align_to", int):
        names |= {
            "block_{i}/mlp/gate": "blocks.{i}.mlp.fc1_g",
            "block_{i}/mlp/hidden": "blocks.{i}.mlp.fc1_x",
        }
    table = timm_vit.table_of(config, _as_vit(given))
    return dataclasses.replace(table, names={**table.names, **names})


def describe(name: str, given: Settings, **common: Any) -> ViTConfig:
    # Eva's attention pooling also reads the registers.
    given.choice("global_pool", dict.fromkeys(["token", "avg", "max", ""]), None)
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


def _key_biases(config: ViTConfig, given: Settings) -> list[str]:
    absent = config.qkv_bias and _splits_biases(given)
    return [f"blocks.{index}.attn.k_bias" for index in range(config.depth * absent)]


def weights(config: ViTConfig, given: Settings, tensors: Tensors) -> tuple[ViTConfig, Arrays]:
    absent = dict.fromkeys(_key_biases(config, given), zeros((config.width,)))
    return timm_vit.weights(config, _as_vit(given), absent | tensors, table_of(config, given))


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
    absent = _key_biases(config, given)
    tensors, roles = timm_vit.stored(config, arrays, _as_vit(given), table_of(config, given))
    return {name: tensor for name, tensor in tensors.items() if name not in absent}, roles
