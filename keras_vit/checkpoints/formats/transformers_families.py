"""transformers' ViT families: their tensors' names, and their `config.json` to and from `ViTConfig`."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from keras_vit._utils.options import option
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.infer_config import has_edge
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import torch_attention
from keras_vit.config import Preprocessing, ViTConfig

GELU = {"gelu": "exact", "gelu_python": "exact", "quick_gelu": "quick"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "tanh"
)

_FILE_ATTENTION = {f"attention/{part}": f"attention.attention.{part}" for part in ("query", "key", "value")}
_FILE_ATTENTION |= {"attention/out": "attention.output.dense"}
_ATTENTION = {f"attention/{part}": f"attention.{part[0]}_proj" for part in ("query", "key", "value", "out")}
_MLP = {"mlp/hidden": "mlp.fc1", "mlp/out": "mlp.fc2"}
_DINO_NORMS = {"attention_norm": "norm1", "mlp_norm": "norm2"}
_DINO_NORMS |= {"attention_scale/gamma": "layer_scale1.lambda1", "mlp_scale/gamma": "layer_scale2.lambda1"}

VIT_BLOCK = {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after", **_FILE_ATTENTION}
VIT_BLOCK |= {"mlp/hidden": "intermediate.dense", "mlp/out": "output.dense"}
CLIP_BLOCK = {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2", **_MLP}
CLIP_BLOCK |= {f"attention/{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value")}
CLIP_BLOCK |= {"attention/out": "self_attn.out_proj"}
SPLIT_SWIGLU = {"mlp/gate": "mlp.gate_proj", "mlp/hidden": "mlp.up_proj", "mlp/out": "mlp.down_proj"}
FUSED_SWIGLU = {"mlp/gate": "mlp.weights_in", "mlp/hidden": "mlp.weights_in", "mlp/out": "mlp.weights_out"}


def blocks(names: dict[str, str], stack: str) -> dict[str, str]:
    """A table's rows for blocks that are numbered under `stack`."""
    return {f"block_{{i}}/{ours}": f"{stack}.{{i}}.{theirs}" for ours, theirs in names.items()}


def name_in_files(name: str) -> str:
    """A name of `state_dict()` since transformers 5 as files spell it; any other name as it is."""
    stacks = r"(?:vit\.|deit\.)?layers|(?:dinov2\w*\.)?encoder\.layer|decoder\.decoder_layers"
    if not (found := re.fullmatch(rf"({stacks})(\.\d+\.)(.*)", name)):
        return re.sub(r"^model\.(?=layer\.)", "", name)
    stack, index, rest = found.groups()
    for ours, new in (_ATTENTION if stack.endswith("layer") else _ATTENTION | _MLP).items():
        if rest.startswith(f"{new}."):
            rest = VIT_BLOCK[ours] + rest.removeprefix(new)
    return re.sub(r"\blayers$", "encoder.layer", stack) + index + rest


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`.

    Attributes:
        usual: What its config class has for the keys that a file leaves out.
        keys: Our config's fields to the keys that hold the same value.
        names: The backbone's rows of the name table. In a classifier they stand under `body`.
        head: The rows that stand outside `body`.
        classes: Its classes without and with a head.
        optional_biases: The key that says whether a layer has a bias, which we always have.
    """

    usual: ViTConfig
    keys: dict[str, str]
    names: dict[str, str]
    body: str
    head: dict[str, str] = field(default_factory=lambda: {"head/dense": "classifier"})
    classes: tuple[str, ...]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    optional_biases: dict[str, str] = field(default_factory=dict)


def _usual(**fields: Any) -> ViTConfig:
    return dataclasses.replace(ViTConfig(classes=0, gelu="exact", position_resize="bicubic"), **fields)


_SIZES = dict(channels="num_channels", width="hidden_size", depth="num_hidden_layers")
_SIZES |= dict(heads="num_attention_heads", norm_epsilon="layer_norm_eps")
_VIT_KEYS = _SIZES | dict(qkv_bias="qkv_bias", dropout_rate="hidden_dropout_prob")
_VIT_KEYS |= dict(attention_dropout_rate="attention_probs_dropout_prob")
_CLIP_KEYS = _SIZES | dict(mlp_width="intermediate_size", attention_dropout_rate="attention_dropout")
_DINO_KEYS = dict(layer_scale="layerscale_value", drop_path_rate="drop_path_rate")

_TOKENS = {"class_token/token": "embeddings.cls_token"}
_REGISTERS = {"register_tokens/tokens": "embeddings.register_tokens"}
_VIT_ENDS = _TOKENS | {
    "patch_embedding": "embeddings.patch_embeddings.projection",
    "position_embedding/table": "embeddings.position_embeddings",
    "encoder_norm": "layernorm",
}
_TOWER = blocks(CLIP_BLOCK, "encoder.layers") | {
    "patch_embedding": "embeddings.patch_embedding",
    "position_embedding/table": "embeddings.position_embedding.weight",
    "encoder_norm": "post_layernorm",
}
_ATTENTION_POOLING = {
    "pooling/probe": "head.probe",
    **torch_attention("pooling/attention", "head.attention"),
    "pooling/mlp_norm": "head.layernorm",
    **{f"pooling/{ours}": f"head.{theirs}" for ours, theirs in _MLP.items()},
}

_VIT = Family(
    usual=_usual(norm_epsilon=1e-12),
    keys=_VIT_KEYS | dict(mlp_width="intermediate_size"),
    names=_VIT_ENDS | blocks(VIT_BLOCK, "encoder.layer") | {"pre_logits/dense": "pooler.dense"},
    body="vit.",
    classes=("ViTModel", "ViTForImageClassification"),
)
_DINOV2 = Family(
    usual=_usual(patch_size=14, layer_scale=1.0),
    keys=_VIT_KEYS | _DINO_KEYS | dict(swiglu="use_swiglu_ffn"),
    names=_VIT_ENDS | _REGISTERS | blocks(_DINO_NORMS | _FILE_ATTENTION, "encoder.layer"),
    body="dinov2.",
    classes=("Dinov2Model", "Dinov2ForImageClassification"),
    preprocessing=conventions.DINO,
)
FAMILIES = {
    "vit": _VIT,
    "deit": dataclasses.replace(
        _VIT,
        usual=_usual(norm_epsilon=1e-12, distillation_token=True),
        names=_VIT.names | {"distillation_token/token": "embeddings.distillation_token"},
        body="deit.",
        head={"head/dense": "cls_classifier", "distillation_head/dense": "distillation_classifier"},
        classes=("DeiTModel", "DeiTForImageClassificationWithTeacher"),
    ),
    # It is written as a "vit", since ViTMAEModel hides and shuffles patches even in evaluation.
    "vit_mae": dataclasses.replace(_VIT, preprocessing=conventions.SQUASHED),
    "dinov2": _DINOV2,
    "dinov2_with_registers": dataclasses.replace(
        _DINOV2,
        usual=_usual(layer_scale=1.0, registers=4, position_resize="bicubic_antialias"),
        keys=_DINOV2.keys | dict(registers="num_register_tokens"),
        body="dinov2_with_registers.",
        classes=("Dinov2WithRegistersModel", "Dinov2WithRegistersForImageClassification"),
    ),
    "dinov3_vit": Family(
        usual=_usual(
            width=384, heads=6, mlp_width=1536, norm_epsilon=1e-5, layer_scale=1.0, positions="rope"
        ),
        keys=_CLIP_KEYS
        | _DINO_KEYS
        | dict(swiglu="use_gated_mlp", registers="num_register_tokens", rope_base="rope_theta"),
        names=_TOKENS
        | _REGISTERS
        | {"patch_embedding": "embeddings.patch_embeddings", "encoder_norm": "norm"}
        | blocks(_DINO_NORMS | _ATTENTION | SPLIT_SWIGLU, "layer"),
        body="",
        classes=("DINOv3ViTModel",),
        preprocessing=conventions.SQUASHED,
        optional_biases={f"attention/{part}": f"{part}_bias" for part in ("query", "key", "value")}
        | {"attention/out": "proj_bias"}
        | dict.fromkeys(SPLIT_SWIGLU, "mlp_bias"),
    ),
    "siglip": Family(
        usual=_usual(gelu="tanh", pooling="map"),
        keys=_CLIP_KEYS,
        names=_TOWER | _ATTENTION_POOLING,
        body="vision_model.",
        classes=("SiglipVisionModel", "SiglipForImageClassification"),
        preprocessing=conventions.SIGLIP,
    ),
    "clip": Family(
        usual=_usual(patch_size=32, gelu="quick", norm_epsilon=1e-5, embedding_norm=True),
        keys=_CLIP_KEYS,
        names=_TOWER | {"class_token/token": "embeddings.class_embedding", "embedding_norm": "pre_layrnorm"},
        body="vision_model.",
        head={"head/dense": "classifier", "projection/dense": "visual_projection"},
        classes=("CLIPVisionModel", "CLIPForImageClassification"),
        preprocessing=conventions.CLIP,
    ),
}
TWO_TOWERS = ("siglip", "clip")


def names_of(kind: str, swiglu: dict[str, str] | None) -> dict[str, str]:
    """The backbone's rows. DINOv2 names its MLP by whether, and how, it is gated."""
    mlp = blocks(swiglu or _MLP, "encoder.layer") if kind.startswith("dinov2") else {}
    return FAMILIES[kind].names | mlp


def tower(settings: Settings, which: str) -> Settings:
    """The `"vision"` or `"text"` part of a config of two towers; any other config as it is."""
    if settings.get("model_type", str) not in TWO_TOWERS:
        return settings
    # In CLIP's early files the second key wins, with its defaults too.
    return settings.section(
        f"{which}_config_dict" if f"{which}_config_dict" in settings else f"{which}_config"
    )


def _dinov2_mlp_width(width: int, ratio: float, swiglu: bool) -> int:
    return (int(int(width * ratio) * 2 / 3) + 7) // 8 * 8 if swiglu else int(width * ratio)


def has_bias(settings: Settings, key: str) -> bool:
    return settings.get(key, bool, key != "key_bias")


def vit_config(settings: Settings, kind: str) -> ViTConfig:
    """The backbone that a `config.json` describes."""
    family, settings = FAMILIES[kind], tower(settings, "vision")
    usual, fields = family.usual, dict[str, Any]()
    for name, key in family.keys.items():
        default = getattr(usual, name)
        is_count = type(default) is int
        minimum = int(name != "registers")
        fields[name] = (
            settings.count(key, default, minimum) if is_count else settings.get(key, type(default), default)
        )
    patch_size = settings.square("patch_size", usual.patch_size)
    if kind.startswith("dinov2") or kind in TWO_TOWERS:
        image_size = (settings.square("image_size", 224),) * 2
    else:
        image_size = settings.pair("image_size", (224, 224))
    fields |= dict(image_size=image_size, patch_size=patch_size, drop_edge=has_edge(image_size, patch_size))

    if not fields.get("swiglu"):
        fields["gelu"] = settings.choice("hidden_act", GELU, _activation(usual))
    elif kind == "dinov3_vit":
        settings.choice("hidden_act", {"silu": None, "swish": None}, "gelu")
    if kind.startswith("dinov2"):
        ratio = settings.get("mlp_ratio", float, 4)
        if not 0 < ratio < 1e6:
            raise settings.refuse("mlp_ratio", "a positive number such as 4")
        fields["mlp_width"] = _dinov2_mlp_width(fields["width"], ratio, fields["swiglu"])
    elif kind == "dinov3_vit":
        fields["qkv_bias"] = any(has_bias(settings, f"{part}_bias") for part in ("query", "key", "value"))
    elif kind == "siglip" and not settings.get("vision_use_head", bool, True):
        fields["pooling"] = "avg"
    return dataclasses.replace(usual, **fields)


def _activation(config: ViTConfig) -> str:
    return {"exact": "gelu", "tanh": "gelu_pytorch_tanh", "quick": "quick_gelu"}[config.gelu]


def kind_for(config: ViTConfig) -> str:
    """The family that comes nearest to holding a model."""
    if config.stem:
        raise ValueError("transformers has no hybrid model.")
    if config.pre_logits and config.classes:
        raise ValueError("a transformers classifier has no place for pre_logits.")
    if config.positions == "rope":
        if config.classes:
            raise ValueError("transformers has no DINOv3 with a head; write the model without it.")
        return "dinov3_vit"
    if config.positions != "learned":
        raise ValueError('transformers has only positions="learned" and "rope".')
    if config.layer_scale is not None:
        return "dinov2_with_registers" if config.registers else "dinov2"
    if config.embedding_norm or not config.has_class_token:
        kind = "clip" if config.embedding_norm else "siglip"
        if config.classes and (config.pooling != "avg" or config.projection_width):
            raise ValueError(
                f"its {FAMILIES[kind].classes[1]} reads only the mean of the patches; write the model "
                "without its head."
            )
        return kind
    if config.pooling != "token":
        raise ValueError(f"transformers' ViT has only {option('pooling', 'token')}.")
    return "deit" if config.distillation_token else "vit"


def vit_settings(config: ViTConfig, kind: str) -> dict[str, Any]:
    """The `config.json` of that family, but for its labels."""
    family = FAMILIES[kind]
    values = {
        key: type(getattr(family.usual, name))(getattr(config, name) or 0)
        for name, key in family.keys.items()
    }
    height, width = config.image_size
    if config.position_grid not in (None, config.grid):
        height, width = (side * config.patch_size for side in config.position_grid)
    if height != width and (kind.startswith("dinov2") or kind in TWO_TOWERS):
        raise ValueError(
            f"its {family.classes[0]} keeps positions only for square images, not {height}x{width}."
        )
    values |= {
        "image_size": height if height == width else [height, width],
        "patch_size": config.patch_size,
        "hidden_act": "silu" if config.swiglu else _activation(config),
    }
    name = family.classes[config.classes > 0]
    if kind.startswith("dinov2"):
        values["mlp_ratio"] = round(config.mlp_width * (1.5 if config.swiglu else 1) / config.width)
        if _dinov2_mlp_width(config.width, values["mlp_ratio"], config.swiglu) != config.mlp_width:
            raise ValueError(
                f"no whole-number mlp_ratio gives its DINOv2 an mlp_width of {config.mlp_width}."
            )
    elif kind == "siglip":
        values["vision_use_head"] = config.pooling == "map"
    elif kind == "clip" and config.projection_width:
        name, values["projection_dim"] = f"{name}WithProjection", config.projection_width
    if kind in TWO_TOWERS:
        values = {"vision_config": values} if config.classes else values
        kind += "" if config.classes else "_vision_model"
    return {"architectures": [name], "model_type": kind, **values}
