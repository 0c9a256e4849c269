"""timm's `VisionTransformer`: its arguments and tensor names, to a config and back."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensors, computed, renamed, zeros
from keras_vit.checkpoints.formats import conventions, timm_bit, timm_names
from keras_vit.checkpoints.formats.content import Naming
from keras_vit.checkpoints.formats.infer_config import has_edge, with_zero_rows
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Arrays, Table, resnet_units
from keras_vit.config import ViTConfig, as_vit, hybrid_stem
from keras_vit.models import Checkpoint
from keras_vit.models.adapt import adapt
from keras_vit.models.weights import with_arrays

NAMING = Naming("patch_embed.proj.weight", "patch_embed.proj.weight", ("head", "head_dist"))

GELUS = {"gelu": "exact", "gelu_tanh": "tanh", "quick_gelu": "quick"}
POOLINGS = {name: name for name in ("token", "avg", "max", "map")}
BACKBONE = "patch_embed.backbone."
# These poolings put the final norm behind them, unless `fc_norm` says otherwise.
OVER_PATCHES = ("avg", "max")
_PATCH_BIAS, _POSITIONS = "patch_embed.proj.bias", "position_embedding/table"
# Names that would say more of a model than its structure does.
_NOT_WRITTEN = re.compile("^eva_|flexivit|_miil|tipsv2|radio|intern300m")

# Arguments that are reproduced here, and those that may appear only with timm's default value.
DEFAULTS: dict[str, Any] = dict(
    in_chans=3,
    qkv_bias=True,
    class_token=True,
    reg_tokens=0,
    global_pool="token",
    pre_norm=False,
    final_norm=True,
    fc_norm=None,
    pos_embed="learn",
    no_embed_class=False,
    act_layer="gelu",
    init_values=None,
)
FIXED: dict[str, Any] = dict(
    qk_norm=False,
    scale_attn_norm=False,
    scale_mlp_norm=False,
    proj_bias=True,
    pool_include_prefix=False,
    dynamic_img_pad=False,
)

ARCHITECTURES = {name: DEFAULTS | own for name, own in timm_names.ARGUMENTS.items() if "dinov3" not in name}


TABLE = Table(
    {
        "root/conv": f"{BACKBONE}stem.conv",
        "root/norm": f"{BACKBONE}stem.norm",
        **resnet_units(BACKBONE + timm_bit.UNIT),
        "patch_embedding": "patch_embed.proj",
        "class_token/token": "cls_token",
        "distillation_token/token": "dist_token",
        "position_embedding/table": "pos_embed",
        "register_tokens/tokens": "reg_token",
        "embedding_norm": "norm_pre",
        "block_{i}/attention_norm": "blocks.{i}.norm1",
        "block_{i}/attention/query": "blocks.{i}.attn.qkv",
        "block_{i}/attention/key": "blocks.{i}.attn.qkv",
        "block_{i}/attention/value": "blocks.{i}.attn.qkv",
        "block_{i}/attention/out": "blocks.{i}.attn.proj",
        "block_{i}/attention_scale/gamma": "blocks.{i}.ls1.gamma",
        "block_{i}/mlp_norm": "blocks.{i}.norm2",
        "block_{i}/mlp/gate": "blocks.{i}.mlp.fc1",
        "block_{i}/mlp/hidden": "blocks.{i}.mlp.fc1",
        "block_{i}/mlp/out": "blocks.{i}.mlp.fc2",
        "block_{i}/mlp_scale/gamma": "blocks.{i}.ls2.gamma",
        "encoder_norm": "norm",
        "pooling/probe": "attn_pool.latent",
        "pooling/attention/query": "attn_pool.q",
        "pooling/attention/key": "attn_pool.kv",
        "pooling/attention/value": "attn_pool.kv",
        "pooling/attention/out": "attn_pool.proj",
        "pooling/mlp_norm": "attn_pool.norm",
        "pooling/mlp/hidden": "attn_pool.mlp.fc1",
        "pooling/mlp/out": "attn_pool.mlp.fc2",
        "projection/dense": "head",
        "pre_logits/dense": "pre_logits.fc",
        "head/dense": "head",
        "distillation_head/dense": "head_dist",
    }
)
# Other spellings of some rows: a hybrid without stages, the norm behind the pooling, and timm's `SwiGLU`.
ROOT_ALONE = {"root/conv": f"{BACKBONE}conv", "root/norm": f"{BACKBONE}norm"}
_FC_NORM = {"encoder_norm": "fc_norm"}
SPLIT_GATE = {"block_{i}/mlp/gate": "blocks.{i}.mlp.fc1_g", "block_{i}/mlp/hidden": "blocks.{i}.mlp.fc1_x"}
# Where Meta's code for DINOv2 and DINOv3 differs from timm's. In training it groups the blocks into chunks.
_META = {
    r"^(register|storage)_tokens$": "reg_token",
    r"^blocks\.\d+\.(?=\d+\.)": "blocks.",
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w1\.": ".mlp.fc1_g.",
    r"\.mlp\.w2\.": ".mlp.fc1_x.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}


def under_timms_names(tensors: Tensors) -> Tensors:
    return renamed(tensors, _META) if NAMING.signature in tensors else tensors


def _has_fc_norm(given: Settings) -> bool:
    return given.get("fc_norm", bool, given.get("global_pool", str) in OVER_PATCHES)


def table_of(config: ViTConfig, given: Settings) -> Table:
    table = TABLE.with_rows(ROOT_ALONE) if config.stem and not config.stem.units else TABLE
    return table.with_rows(_FC_NORM) if _has_fc_norm(given) else table


def describe(name: str, given: Settings, **common: Any) -> ViTConfig:
    """The model that timm builds from these arguments. Fields in `common` win over those of the name."""
    fields: dict[str, Any] = dict(timm_names.FIELDS[name], distillation_token="distilled" in name)
    units, width = fields.pop("units"), given.count("embed_dim", 0)
    fields["stem"] = None if units is None else hybrid_stem(units, **conventions.TORCH_RESNET)
    hidden = int(width * min(abs(given.get("mlp_ratio", float)), limits.WIDTH))
    fields |= {"mlp_width": hidden // (1 + fields["swiglu"])} | common
    class_token = given.get("class_token", bool)
    swiglu, distilled = fields["swiglu"], fields["distillation_token"]
    # Without pooling, timm's model is a backbone; its class token is then the natural summary.
    pooling = given.choice("global_pool", POOLINGS | {"": "token" if class_token else "avg"}, None)
    if _has_fc_norm(given) and (pooling == "map" or distilled):
        raise given.refuse("fc_norm", "false with this head to be supported")
    if swiglu and pooling == "map":
        raise given.refuse("global_pool", "another pooling with SwiGLU to be supported")
    if distilled:
        given.require(reg_tokens=0)
    patch_size, final_norm = given.square("patch_size", 0), given.get("final_norm", bool)
    return ViTConfig(
        patch_size=patch_size,
        drop_edge=not fields["stem"] and has_edge(common["image_size"], patch_size),
        width=width,
        depth=given.count("depth", 0),
        heads=given.count("num_heads", 0),
        pooling=pooling,
        class_token=class_token,
        registers=given.count("reg_tokens", 0, minimum=0),
        embedding_norm=given.get("pre_norm", bool),
        final_norm=final_norm,
        norm_after_pooling=final_norm and pooling in OVER_PATCHES and _has_fc_norm(given),
        qkv_bias=given.get("qkv_bias", bool),
        positions=given.choice("pos_embed", {"learn": "learned", "none": "none", "": "none"}, None),
        layer_scale=given.get("init_values", float) or None,
        gelu=given.choice("act_layer", {"silu": "exact"} if swiglu else GELUS, None),
        **fields,
    )


def _in_our_layout(tensors: Tensors, config: ViTConfig) -> Tensors:
    """The position table with rows for the class tokens and the patches; registers take in theirs."""
    table, registers, tokens = tensors.get("pos_embed"), tensors.get("reg_token"), config.tokens
    if table and table.shape == (1, tokens.patches, config.width):
        return tensors | {"pos_embed": with_zero_rows(table, tokens.positioned)}
    fitting = (1, tokens.count, config.width), (1, config.registers, config.width)
    if not table or not registers or (table.shape, registers.shape) != fitting:
        return tensors
    theirs = slice(tokens.positioned, tokens.prefix)
    shape = (1, tokens.count - config.registers, config.width)
    return tensors | {
        "reg_token": computed(registers.shape, lambda: registers.read() + table.read()[:, theirs]),
        "pos_embed": computed(shape, lambda: np.delete(table.read(), theirs, 1)),
    }


def weights(config: ViTConfig, given: Settings, tensors: Tensors, *spellings: dict[str, str]) -> Arrays:
    """Adds the rows and the bias that a model lacks."""
    absent = {_PATCH_BIAS: zeros((config.width,))} if config.embedding_norm else {}
    table = table_of(config, given).as_in(tensors, SPLIT_GATE, *spellings)
    return table.read(config, absent | _in_our_layout(tensors, config))


def with_projection(checkpoint: Checkpoint) -> Checkpoint:
    """timm keeps CLIP's projection as a classifier. No trained classifier has a bias of exactly zero."""
    config, arrays = as_vit(checkpoint.config), checkpoint.arrays
    if not config.embedding_norm or not config.classes:
        return checkpoint
    if checkpoint.class_names or config.regression or config.pre_logits or config.distillation_token:
        return checkpoint
    if arrays["head/dense/bias"].any() or not arrays["head/dense/kernel"].any():
        return checkpoint
    config = dataclasses.replace(config, projection_width=config.classes, classes=0, multi_label=False)
    return with_arrays(
        checkpoint, config, {"projection/dense/kernel": arrays["head/dense/kernel"]}, without=("head/",)
    )


def storable(checkpoint: Checkpoint) -> Checkpoint:
    """A model with the same outputs whose table has the image's grid, and whose head is one layer."""
    config = as_vit(checkpoint.config)
    if config.pre_logits:
        raise ValueError("timm's models have no place for pre_logits.")
    if config.position_grid:
        checkpoint = adapt(checkpoint, config := dataclasses.replace(config, position_grid=None))
    if config.projection_width and config.classes:
        kernel = checkpoint.arrays["projection/dense/kernel"] @ checkpoint.arrays["head/dense/kernel"]
        config = dataclasses.replace(config, projection_width=None)
        return with_arrays(checkpoint, config, {"head/dense/kernel": kernel}, without=("projection/",))
    return checkpoint


def _ratio(hidden: int, width: int) -> float:
    """timm truncates the product."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


def arguments_for(config: ViTConfig) -> dict[str, Any]:
    height, width = config.image_size
    return dict(
        img_size=height if height == width else [height, width],
        in_chans=config.channels,
        patch_size=config.patch_size,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        mlp_ratio=_ratio(config.mlp_width, config.width),
        qkv_bias=config.qkv_bias,
        class_token=config.has_class_token,
        reg_tokens=config.registers,
        global_pool=config.pooling,
        pre_norm=config.embedding_norm,
        final_norm=config.final_norm,
        fc_norm=config.norm_after_pooling,
        pos_embed="learn" if config.positions == "learned" else "none",
        init_values=config.layer_scale or 0,
        act_layer={ours: theirs for theirs, ours in GELUS.items()}[config.gelu],
    )


def candidates(config: ViTConfig, arrays: Arrays) -> dict[str, dict[str, Any]]:
    """The architectures that can be the model, and the arguments that each then needs."""
    units, distilled = config.stem.units if config.stem else None, config.distillation_token
    fitting = {
        name: fields["norm_epsilon"]
        for name in ARCHITECTURES
        if not _NOT_WRITTEN.search(name)
        and ((fields := timm_names.FIELDS[name])["units"], fields["swiglu"], "distilled" in name)
        == (units, config.swiglu, distilled)
    }
    if not fitting:
        what = f"{'distilled ' * distilled}architecture{' with SwiGLU' * config.swiglu}"
        raise ValueError(
            f"timm has no {what}{'' if units is None else f' whose ResNet has the units {units}'}."
        )
    # An epsilon that no name has becomes timm's usual one.
    epsilon = config.norm_epsilon if config.norm_epsilon in fitting.values() else min(fitting.values())

    wanted = arguments_for(config)
    if config.swiglu:
        wanted |= dict(mlp_ratio=_ratio(2 * config.mlp_width, config.width), act_layer="silu")
    if config.positions == "learned" and config.tokens.prefix:
        class_rows = arrays[_POSITIONS][:, : config.tokens.positioned]
        wanted["no_embed_class"] = not class_rows.any()

    def needed(own: dict[str, Any]) -> dict[str, Any]:
        """Without the arguments for which the architecture's own value has the same effect."""
        moot = dict(
            fc_norm=_has_fc_norm(Settings("", own | {"global_pool": config.pooling})) == wanted["fc_norm"],
            init_values=not own["init_values"] and not config.layer_scale,
            mlp_ratio=int(config.width * own["mlp_ratio"]) == int(config.width * wanted["mlp_ratio"]),
        )
        return {key: value for key, value in wanted.items() if not moot.get(key)}

    return {name: needed(ARCHITECTURES[name]) for name in fitting if fitting[name] == epsilon}


def stored(
    config: ViTConfig, arrays: Arrays, given: Settings, names: dict[str, str] | None = None
) -> tuple[Tensors, dict[str, Any]]:
    """The reverse of `weights`, and what `pretrained_cfg` says of the first and the last layer."""
    table = table_of(config, given).with_rows(names or {})
    tensors = table.write(config, arrays)
    roles = {
        "fixed_input_size": True,
        "first_conv": table.names["root/conv" if config.stem else "patch_embedding"],
        "classifier": ["head", "head_dist"] if config.distillation_token else "head",
    }
    if config.projection_width:
        tensors["head.bias"] = zeros((config.projection_width,))
    bias = tensors.pop(_PATCH_BIAS) if config.embedding_norm else None
    if "pos_embed" not in tensors:
        if bias and bias.read().any():
            raise ValueError("timm has no place for patch_embedding/bias in front of an embedding norm.")
        return tensors, roles
    tokens, bare = config.tokens, given.get("no_embed_class", bool)

    def positions() -> np.ndarray:
        prefix, patches = np.split(arrays[_POSITIONS], [tokens.positioned], axis=1)
        # timm has no patch bias in front of an embedding norm, and the positions can carry it.
        patches = patches + bias.read() if bias else patches
        registers = np.zeros((1, config.registers, config.width), "float32")
        return np.concatenate([patches] if bare else [prefix, registers, patches], axis=1, dtype="float32")

    rows = tokens.patches if bare else tokens.count
    return tensors | {"pos_embed": computed((1, rows, config.width), positions)}, roles
