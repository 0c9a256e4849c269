"""timm's ViT, DeiT, DeiT III and hybrids: their architectures, arguments and tensor names."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, has_edge, infer_vit, with_zero_rows
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import TORCH_SUFFIXES, Table
from keras_vit.checkpoints.formats.timm_bit import unit_names
from keras_vit.config import Preprocessing, ViTConfig, hybrid_stem

NAMING = Naming("patch_embed.proj.weight", "patch_embed.proj.weight", ("head", "head_dist"))

_NUMERICS: dict[str, Any] = dict(gelu="exact", norm_epsilon=1e-6, position_resize="bicubic_antialias")
_GELU = {"gelu": "exact", "gelu_tanh": "tanh"}
_POOLINGS = {name: name for name in ("token", "avg", "max", "map")}
_BACKBONE = "patch_embed.backbone."
# These poolings put the final norm behind them, unless `fc_norm` says otherwise.
_OVER_PATCHES = ("avg", "max")

_SIZES: dict[str, dict[str, Any]] = {
    "tiny": dict(embed_dim=192, depth=12, num_heads=3),
    "small": dict(embed_dim=384, depth=12, num_heads=6),
    "medium": dict(embed_dim=512, depth=12, num_heads=8),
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
    "deit3_small_patch16": (16, _BOTH, None),
    "deit3_medium_patch16": (16, _ONLY_224, None),
    "deit3_base_patch16": (16, _BOTH, None),
    "deit3_large_patch16": (16, _BOTH, None),
    "deit3_huge_patch14": (14, _ONLY_224, None),
    "vit_tiny_r_s16_p8": (8, _BOTH, ()),
    "vit_small_r26_s32": (1, _BOTH, (2, 2, 2, 2)),
    "vit_base_r26_s32": (1, _ONLY_224, (2, 2, 2, 2)),
    "vit_base_r50_s16": (1, _BOTH, (3, 4, 9)),
    "vit_large_r50_s32": (1, _BOTH, (3, 4, 6, 3)),
}

# Arguments that are reproduced here, and those that may appear only with timm's default value.
_DEFAULTS: dict[str, Any] = dict(
    in_chans=3,
    mlp_ratio=4.0,
    qkv_bias=True,
    class_token=True,
    global_pool="token",
    fc_norm=None,
    pos_embed="learn",
    no_embed_class=False,
    act_layer="gelu",
    init_values=None,
)
_DEIT3: dict[str, Any] = dict(init_values=1e-6, no_embed_class=True)
FIXED: dict[str, Any] = dict(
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

ARCHITECTURES = {
    f"{name}_{side}": _DEFAULTS
    | _SIZES[name.split("_")[1]]
    | {"patch_size": patch, "img_size": side}
    | (_DEIT3 if name.startswith("deit3") else {})
    for name, (patch, sides, _) in _VITS.items()
    for side in sides
}


def _stem_units(name: str) -> tuple[int, ...] | None:
    return _VITS[name.rpartition("_")[0]][2]


def _table(root_alone: bool, fc_norm: bool) -> Table:
    root = _BACKBONE if root_alone else f"{_BACKBONE}stem."
    names = {
        "root/conv": f"{root}conv",
        "root/norm": f"{root}norm",
        **unit_names(_BACKBONE),
        "patch_embedding": "patch_embed.proj",
        "class_token/token": "cls_token",
        "distillation_token/token": "dist_token",
        "position_embedding/table": "pos_embed",
        "block_{i}/attention_norm": "blocks.{i}.norm1",
        "block_{i}/attention/query": "blocks.{i}.attn.qkv",
        "block_{i}/attention/key": "blocks.{i}.attn.qkv",
        "block_{i}/attention/value": "blocks.{i}.attn.qkv",
        "block_{i}/attention/out": "blocks.{i}.attn.proj",
        "block_{i}/attention_scale/gamma": "blocks.{i}.ls1.gamma",
        "block_{i}/mlp_norm": "blocks.{i}.norm2",
        "block_{i}/mlp/hidden": "blocks.{i}.mlp.fc1",
        "block_{i}/mlp/out": "blocks.{i}.mlp.fc2",
        "block_{i}/mlp_scale/gamma": "blocks.{i}.ls2.gamma",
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


def _has_fc_norm(given: Settings) -> bool:
    return given.get("fc_norm", bool, given.get("global_pool", str) in _OVER_PATCHES)


def table_of(config: ViTConfig, given: Settings) -> Table:
    return _table(config.stem is not None and not config.stem.units, _has_fc_norm(given))


def describe(name: str, given: Settings, **common: Any) -> ViTConfig:
    """The model that timm builds from these arguments."""
    class_token, units = given.get("class_token", bool), _stem_units(name)
    # Without pooling, timm's model is a backbone; its class token is then the natural summary.
    pooling = given.choice("global_pool", _POOLINGS | {"": "token" if class_token else "avg"}, None)
    if _has_fc_norm(given) and (pooling == "map" or "distilled" in name):
        raise given.refuse("fc_norm", "false with this head to be supported")
    width, patch_size = given.count("embed_dim", 0), given.square("patch_size", 0)
    return ViTConfig(
        patch_size=patch_size,
        drop_edge=units is None and has_edge(common["image_size"], patch_size),
        width=width,
        depth=given.count("depth", 0),
        heads=given.count("num_heads", 0),
        mlp_width=int(width * min(abs(given.get("mlp_ratio", float)), limits.WIDTH)),
        stem=None if units is None else hybrid_stem(units, **conventions.TORCH_RESNET),
        pooling=pooling,
        class_token=class_token,
        norm_after_pooling=pooling in _OVER_PATCHES and _has_fc_norm(given),
        distillation_token="distilled" in name,
        qkv_bias=given.get("qkv_bias", bool),
        positions=given.choice("pos_embed", {"learn": "learned", "none": "none", "": "none"}, None),
        layer_scale=given.get("init_values", float) or None,
        **_NUMERICS | {"gelu": given.choice("act_layer", _GELU, None)},
        **common,
    )


def complete(config: ViTConfig, given: Settings, tensors: Tensors) -> tuple[ViTConfig, Tensors]:
    """Adds `pre_logits`, which only old files' tensors show, and the position rows that a model lacks."""
    if given.get("no_embed_class", bool) and "pos_embed" in tensors:
        tensors = tensors | {"pos_embed": with_zero_rows(tensors["pos_embed"], config.prefix_tokens)}
    return dataclasses.replace(config, pre_logits="pre_logits.fc.weight" in tensors), tensors


def _trained_size(content: Content, given: Settings, spare_rows: int) -> tuple[int, int] | None:
    """The size in a training script's arguments, if the positions confirm it."""
    script, tensors = content.arguments.values, content.tensors
    match given.values.get("img_size") or script.get("input_size") or script.get("img_size"):
        case [*_, int(height), int(width)]:
            pass
        case int(height):
            width = height
        case _:
            return None
    if "pos_embed" not in tensors or not (patch := math.prod(tensors[NAMING.signature].shape[-1:])):
        return None
    patches = max(height // patch, 0) * (width // patch)
    rows = math.prod(tensors["pos_embed"].shape[:-1])
    return (height, width) if patches > 0 and rows in (patches, patches + spare_rows) else None


def infer(content: Content) -> tuple[ViTConfig, Table, Tensors, Preprocessing]:
    """The model of a file without a config: its shapes, and what timm's training script noted."""
    tensors, script = content.tensors, content.arguments.values
    keywords = script.get("model_kwargs")
    given = Settings("its model_kwargs", keywords if isinstance(keywords, dict) else {})
    given.require(norm_layer=None, **FIXED)
    fc_norm, scaled = "fc_norm.weight" in tensors, "blocks.0.ls1.gamma" in tensors
    table = _table(f"{_BACKBONE}conv.weight" in tensors, fc_norm)
    stated = _NUMERICS | {"norm_after_pooling": fc_norm, "gelu": given.choice("act_layer", _GELU, "gelu")}
    if scaled:
        stated["layer_scale"] = _DEIT3["init_values"]

    prefix_tokens = ("cls_token" in tensors) + ("dist_token" in tensors)
    size = _trained_size(content, given, prefix_tokens)
    # DeiT III's table has no row for the class token.
    if "pos_embed" in tensors and (size or scaled or given.get("no_embed_class", bool)):
        rows, patch = math.prod(tensors["pos_embed"].shape[:-1]), tensors[NAMING.signature].shape[-1:]
        if rows == ((size[0] // patch[0]) * (size[1] // patch[0]) if size else math.isqrt(rows) ** 2):
            tensors = tensors | {"pos_embed": with_zero_rows(tensors["pos_embed"], prefix_tokens)}

    name = script["model"].partition(".")[0] if isinstance(script.get("model"), str) else ""
    named = ARCHITECTURES.get(name, {})
    usual = named["num_heads"] if tensors[NAMING.signature].shape[:1] == (named.get("embed_dim"),) else 0
    heads = content.request.heads or given.count("num_heads", usual, minimum=0)
    config = infer_vit(Shapes(table, tensors), size, conventions.TORCH_RESNET, heads, **stated)
    changes: dict[str, Any] = {"positions": "learned"}
    pooling = given.values.get("global_pool") or script.get("gp")
    if isinstance(pooling, str) and pooling:
        pooling = Settings(content.arguments.name, {"gp": pooling}).choice("gp", _POOLINGS, None)
        after = fc_norm and pooling in _OVER_PATCHES
        changes |= dict(pooling=pooling, class_token=config.has_class_token, norm_after_pooling=after)
    deit = config.distillation_token or scaled or name.startswith("deit")
    preprocessing = conventions.timm_vit(config.image_size[0], deit=deit)
    return dataclasses.replace(config, **changes), table, tensors, preprocessing


def candidates(config: ViTConfig) -> dict[str, dict[str, Any]]:
    """The architectures that can be `config`, and the arguments that each then needs."""
    if config.pre_logits:
        raise ValueError("timm's models have no place for pre_logits.")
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
        fc_norm=config.norm_after_pooling if config.pooling in _OVER_PATCHES else None,
        pos_embed="learn" if config.positions == "learned" else "none",
        no_embed_class=False,
        init_values=config.layer_scale,
        act_layer="gelu" if config.gelu == "exact" else "gelu_tanh",
    )
    units, distilled = config.stem.units if config.stem else None, config.distillation_token
    names = [name for name in ARCHITECTURES if (_stem_units(name), "distilled" in name) == (units, distilled)]
    if not names:
        what = "distilled hybrid" if distilled else "architecture"
        raise ValueError(f"timm has no {what} whose ResNet has the units {units}.")
    return dict.fromkeys(names, wanted)


def layer_roles(config: ViTConfig, table: Table) -> dict[str, Any]:
    """What `pretrained_cfg` says of the model's two ends."""
    return {
        "fixed_input_size": True,
        "first_conv": table.names["root/conv" if config.stem else "patch_embedding"],
        "classifier": ["head", "head_dist"] if config.distillation_token else "head",
    }
