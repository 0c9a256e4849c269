"""timm's `config.json`: an architecture's name, with `model_args` on top, to and from a config."""

from __future__ import annotations

import math
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import brief
from keras_vit.checkpoints.formats.conventions import TORCH_RESNET
from keras_vit.checkpoints.formats.infer_config import bit_widths, rounded_width
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Config, ResNetConfig, ViTConfig, hybrid_stem

NUMERICS: dict[str, Any] = dict(gelu="exact", norm_epsilon=1e-6, position_resize="bicubic_antialias")

_SIZES: dict[str, dict[str, Any]] = {
    "tiny": dict(embed_dim=192, depth=12, num_heads=3),
    "small": dict(embed_dim=384, depth=12, num_heads=6),
    "base": dict(embed_dim=768, depth=12, num_heads=12),
    "large": dict(embed_dim=1024, depth=24, num_heads=16),
    "huge": dict(embed_dim=1280, depth=32, num_heads=16),
    "giant": dict(embed_dim=1408, depth=40, num_heads=16, mlp_ratio=48 / 11),
    "gigantic": dict(embed_dim=1664, depth=48, num_heads=16, mlp_ratio=64 / 13),
}
_BOTH, _ONLY_224 = (224, 384), (224,)
# Name without its resolution: the patch, the resolutions, and a hybrid's units.
_VITS: dict[str, tuple[int, tuple[int, ...], tuple[int, ...] | None]] = {
    "vit_base_patch16": (16, _BOTH, None),
    "vit_base_patch32": (32, _BOTH, None),
    "vit_base_patch8": (8, _ONLY_224, None),
    "vit_tiny_patch16": (16, _BOTH, None),
    "vit_small_patch32": (32, _BOTH, None),
    "vit_small_patch16": (16, _BOTH, None),
    "vit_small_patch8": (8, _ONLY_224, None),
    "vit_large_patch32": (32, _BOTH, None),
    "vit_large_patch16": (16, _BOTH, None),
    "vit_large_patch14": (14, _ONLY_224, None),
    "vit_huge_patch14": (14, _ONLY_224, None),
    "vit_giant_patch14": (14, _ONLY_224, None),
    "vit_gigantic_patch14": (14, _ONLY_224, None),
    "deit_tiny_patch16": (16, _ONLY_224, None),
    "deit_small_patch16": (16, _ONLY_224, None),
    "deit_base_patch16": (16, _BOTH, None),
    "deit_tiny_distilled_patch16": (16, _ONLY_224, None),
    "deit_small_distilled_patch16": (16, _ONLY_224, None),
    "deit_base_distilled_patch16": (16, _BOTH, None),
    "vit_tiny_r_s16_p8": (8, _BOTH, ()),
    "vit_small_r26_s32": (1, _BOTH, (2, 2, 2, 2)),
    "vit_base_r26_s32": (1, _ONLY_224, (2, 2, 2, 2)),
    "vit_base_r50_s16": (1, _BOTH, (3, 4, 9)),
    "vit_large_r50_s32": (1, _BOTH, (3, 4, 6, 3)),
}
_BITS = {
    "resnetv2_50x1_bit": ((3, 4, 6, 3), 1),
    "resnetv2_50x3_bit": ((3, 4, 6, 3), 3),
    "resnetv2_101x1_bit": ((3, 4, 23, 3), 1),
    "resnetv2_101x3_bit": ((3, 4, 23, 3), 3),
    "resnetv2_152x2_bit": ((3, 8, 36, 3), 2),
    "resnetv2_152x4_bit": ((3, 8, 36, 3), 4),
}
ARCHITECTURES = (*(f"{name}_{side}" for name, (_, sides, _) in _VITS.items() for side in sides), *_BITS)

# Arguments that are reproduced here, and those that may appear only with timm's default value.
_VIT_DEFAULTS: dict[str, Any] = dict(
    in_chans=3,
    mlp_ratio=4.0,
    qkv_bias=True,
    class_token=True,
    global_pool="token",
    fc_norm=None,
    pos_embed="learn",
    no_embed_class=False,
    act_layer="gelu",
)
_VIT_FIXED: dict[str, Any] = dict(
    qk_norm=False,
    scale_attn_norm=False,
    scale_mlp_norm=False,
    proj_bias=True,
    reg_tokens=0,
    pre_norm=False,
    final_norm=True,
    pool_include_prefix=False,
    dynamic_img_pad=False,
)
_BIT_DEFAULTS: dict[str, Any] = dict(in_chans=3, channels=[256, 512, 1024, 2048], stem_chs=64)
_BIT_FIXED: dict[str, Any] = dict(
    output_stride=32, avg_down=False, preact=True, basic=False, bottle_ratio=0.25
)
_ANY_VALUE = {"img_size", "num_classes", "global_pool", "dynamic_img_size", "weight_init", "fix_init"}


def _defaults(name: str) -> dict[str, Any]:
    if name in _BITS:
        return _BIT_DEFAULTS
    family, _, side = name.rpartition("_")
    return (
        _VIT_DEFAULTS | _SIZES[name.split("_")[1]] | {"patch_size": _VITS[family][0], "img_size": int(side)}
    )


def _stem_units(name: str) -> tuple[int, ...] | None:
    return _VITS[name.rpartition("_")[0]][2]


def pretrained_cfg(settings: Settings) -> Settings:
    """Old files have these fields at the top level."""
    return settings.section("pretrained_cfg") if "pretrained_cfg" in settings else settings


def arguments(settings: Settings) -> Settings:
    """The arguments timm builds the model with."""
    name = settings.get("architecture", str)
    if name not in ARCHITECTURES:
        raise ValueError(
            f"it is timm's {brief(name)}, and only its plain ViT, DeiT, hybrid and BiT architectures, such "
            "as vit_base_patch16_224 and resnetv2_50x1_bit, are supported. Choose a checkpoint of one of "
            "those."
        )
    given, defaults = settings.section("model_args"), _defaults(name)
    fixed = _BIT_FIXED if name in _BITS else _VIT_FIXED
    given.require(**fixed)
    for key in given.values.keys() - defaults.keys() - fixed.keys() - _ANY_VALUE:
        if key in given and not key.endswith("_rate"):
            raise given.refuse(key, "absent to be supported")

    # `model_args` is recent. Before it, the input and the pooling were recorded only here.
    recorded = {key: settings.values[key] for key in ("global_pool",) if key in settings}
    if size := pretrained_cfg(settings).several("input_size", int):
        recorded |= {"in_chans": size[0], "img_size": size[1:]}
    stated = {key: value for key, value in given.values.items() if value is not None}
    return Settings(settings.name, defaults | recorded | stated)


def _vit_config(name: str, given: Settings, **common: Any) -> ViTConfig:
    class_token, units = given.get("class_token", bool), _stem_units(name)
    # Without pooling, timm's model is a backbone; its class token is then the natural summary.
    poolings = {"token": "token", "avg": "avg", "map": "map", "": "token" if class_token else "avg"}
    pooling = given.choice("global_pool", poolings, None)
    if has_fc_norm(given) and (pooling == "map" or "distilled" in name):
        raise given.refuse("fc_norm", "false with this head to be supported")
    width = given.count("embed_dim", 0)
    return ViTConfig(
        patch_size=given.square("patch_size", 0),
        width=width,
        depth=given.count("depth", 0),
        heads=given.count("num_heads", 0),
        mlp_width=int(width * min(abs(given.get("mlp_ratio", float)), limits.WIDTH)),
        stem=None if units is None else hybrid_stem(units, **TORCH_RESNET),
        pooling=pooling,
        class_token=class_token,
        norm_after_pooling=pooling == "avg" and has_fc_norm(given),
        distillation_token="distilled" in name,
        qkv_bias=given.get("qkv_bias", bool),
        positions=given.choice("pos_embed", {"learn": "learned", "none": "none", "": "none"}, None),
        **NUMERICS | {"gelu": given.choice("act_layer", {"gelu": "exact", "gelu_tanh": "tanh"}, None)},
        **common,
    )


def has_fc_norm(given: Settings) -> bool:
    return given.get("fc_norm", bool, given.get("global_pool", str) == "avg")


def _bit_config(name: str, given: Settings, **common: Any) -> ResNetConfig:
    given.choice("global_pool", {"avg": None, "": None}, "avg")
    units, factor = _BITS[name]
    widths = [rounded_width(width * factor) for width in given.several("channels", int)[: len(units)]]
    root = rounded_width(given.count("stem_chs", 0) * factor)
    return ResNetConfig(units=units[: len(widths)], **bit_widths(widths, root), **TORCH_RESNET, **common)


def describe(settings: Settings) -> Config:
    """The model of a `config.json`, apart from `pre_logits`, which only old files' tensors show."""
    given, name = arguments(settings), settings.get("architecture", str)
    classes = given.count("num_classes", pretrained_cfg(settings).count("num_classes", 1000, 0), 0)
    config = (_bit_config if name in _BITS else _vit_config)(
        name,
        given,
        image_size=given.pair("img_size", (224, 224)),
        channels=given.count("in_chans", 0),
        classes=settings.count("num_classes", classes, 0),
    )
    limits.check_config(config)
    return config


def _vit_candidates(config: ViTConfig) -> dict[str, dict[str, Any]]:
    ratio = config.mlp_width / config.width
    height, width = config.image_size
    wanted = dict(
        img_size=height if height == width else [height, width],
        in_chans=config.channels,
        patch_size=config.patch_size,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        # timm truncates the product.
        mlp_ratio=ratio if int(config.width * ratio) == config.mlp_width else math.nextafter(ratio, math.inf),
        qkv_bias=config.qkv_bias,
        class_token=config.has_class_token,
        global_pool=config.pooling,
        fc_norm=config.norm_after_pooling if config.pooling == "avg" else None,
        pos_embed="learn" if config.positions == "learned" else "none",
        act_layer="gelu" if config.gelu == "exact" else "gelu_tanh",
    )
    units = config.stem.units if config.stem else None
    return {
        name: wanted
        for name in ARCHITECTURES
        if name not in _BITS
        and _stem_units(name) == units
        and ("distilled" in name) == config.distillation_token
    }


def _bit_candidates(config: ResNetConfig) -> dict[str, dict[str, Any]]:
    widths = [4 * config.inner_width(stage) for stage in range(len(config.units))]
    return {
        name: dict(
            in_chans=config.channels,
            channels=[width // factor for width in widths],
            stem_chs=config.root_channels // factor,
        )
        for name, (units, factor) in _BITS.items()
        if widths
        and units[: len(widths)] == config.units
        and not any(width % factor for width in (*widths, config.root_channels))
    }


def closest(config: Config) -> tuple[str, dict[str, Any]]:
    """The architecture that needs the fewest `model_args` to be `config`, and those."""
    candidates = _vit_candidates(config) if isinstance(config, ViTConfig) else _bit_candidates(config)
    if not candidates:
        resnet = config.stem if isinstance(config, ViTConfig) else config
        what = "distilled hybrid" if getattr(config, "distillation_token", False) else "architecture"
        raise ValueError(
            f"timm has no {what} whose ResNet has the units {resnet and resnet.units} at this width."
        )
    changes = {
        name: {key: value for key, value in wanted.items() if value != _defaults(name)[key]}
        for name, wanted in candidates.items()
    }
    return min(changes.items(), key=lambda item: len(item[1]))
