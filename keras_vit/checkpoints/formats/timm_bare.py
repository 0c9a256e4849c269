"""A ViT of timm's without its config: what its tensors show, and what timm's training script noted."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats import conventions, timm_names, timm_vit
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.infer_config import Shapes, infer_vit
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.timm_vit import ARCHITECTURES, NAMING
from keras_vit.models import Checkpoint

# Meta's own DINOv2 files differ from timm's in these names.
_META = {"register_tokens": "reg_token", "w12": "fc1", "w3": "fc2"}
# The family that a tensor points to when no script names the architecture. The first that is present wins.
_USUAL = {
    "norm_pre.weight": "vit_base_patch16_clip_224",
    "dist_token": "deit_base_distilled_patch16_224",
    "blocks.0.ls1.gamma": "deit3_base_patch16_224",
    NAMING.signature: "vit_base_patch16_224",
}


def script_of(content: Content) -> tuple[str, dict[str, Any]]:
    """The architecture that a training script names, and the arguments that it gave."""
    script = content.arguments.values
    name, keywords, pooling = script.get("model"), script.get("model_kwargs"), script.get("gp")
    given = {"global_pool": pooling} if isinstance(pooling, str) and pooling else {}
    if isinstance(keywords, dict):
        given |= {key: value for key, value in keywords.items() if isinstance(key, str) and value is not None}
    return name.partition(".")[0] if isinstance(name, str) else "", given


def _trained_size(
    content: Content, keywords: dict[str, Any], spare_rows: tuple[int, ...]
) -> tuple[int, int] | None:
    """The size in a training script's arguments, if the positions confirm it."""
    script, tensors = content.arguments.values, content.tensors
    match keywords.get("img_size") or script.get("input_size") or script.get("img_size"):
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
    return (height, width) if patches > 0 and rows - patches in spare_rows else None


def _usual_heads(name: str, tensors: Tensors) -> int:
    """Those of the named architecture, or else of all of timm's that have this width and depth."""
    width, depth = tensors[NAMING.signature].shape[:1], sum(key.endswith(".norm1.weight") for key in tensors)
    if width == (ARCHITECTURES.get(name, {}).get("embed_dim"),):
        return ARCHITECTURES[name]["num_heads"]
    found = {
        own["num_heads"]
        for own in ARCHITECTURES.values()
        if ((own["embed_dim"],), own["depth"], own["class_token"]) == (width, depth, "cls_token" in tensors)
    }
    return found.pop() if len(found) == 1 else 0


def _with_our_positions(
    content: Content, tensors: Tensors, keywords: dict[str, Any], may_lack_rows: bool
) -> tuple[Tensors, tuple[int, int] | None]:
    """The tensors in our layout, and the image's size if the script gives it."""
    positioned = ("cls_token" in tensors) + ("dist_token" in tensors)
    registers = math.prod(tensors["reg_token"].shape[:-1]) if "reg_token" in tensors else 0
    # Rows for every token in front of the patches, for none of them, or as in Meta's files.
    layouts = (positioned + registers, 0, positioned)
    size = _trained_size(content, keywords, layouts)
    if "pos_embed" not in tensors:
        return tensors, size
    rows, patch = math.prod(tensors["pos_embed"].shape[:-1]), math.prod(tensors[NAMING.signature].shape[-1:])

    def fits(spare: int) -> bool:
        if size:
            return rows - spare == (size[0] // patch) * (size[1] // patch)
        # Without another sign, a square number of rows may be a class token and a grid that is not square.
        return (
            bool(spare or registers or may_lack_rows)
            and math.isqrt(max(rows - spare, 0)) ** 2 == rows - spare
        )

    spare = next(filter(fits, layouts), positioned)
    if spare == positioned or "register_tokens" in content.tensors:
        return tensors, size
    return timm_vit.in_our_layout(tensors, positioned, no_embed_class=not spare), size


def infer(content: Content) -> Checkpoint:
    tensors = {
        re.sub(r"^register_tokens$|(?<=\.mlp\.)w(12|3)(?=\.)", lambda old: _META[old[0]], key): tensor
        for key, tensor in content.tensors.items()
    }
    if "pos_embed" not in tensors and "blocks.0.gamma_1" in tensors:
        raise ValueError(
            "it has no position table, and its tensors do not show which rotary positions it uses. For "
            f'DINOv3, put a {CONFIG} beside it, such as {{"architecture": "vit_small_patch16_dinov3"}}.'
        )
    name, keywords = script_of(content)
    usual = name if name in ARCHITECTURES else next(_USUAL[key] for key in _USUAL if key in tensors)
    given = Settings("its model_kwargs", ARCHITECTURES[usual] | keywords)
    given.require(norm_layer=None, **timm_vit.FIXED)

    fc_norm, scaled = "fc_norm.weight" in tensors, "blocks.0.ls1.gamma" in tensors
    table = timm_vit.name_table(f"{timm_vit.BACKBONE}conv.weight" in tensors, fc_norm)
    tensors, size = _with_our_positions(
        content, tensors, keywords, scaled or given.get("no_embed_class", bool)
    )
    heads = content.request.heads or Settings(given.name, keywords).count(
        "num_heads", _usual_heads(name, tensors), 0
    )
    shapes = Shapes(table, tensors)
    config = infer_vit(shapes, size, conventions.TORCH_RESNET, heads, norm_after_pooling=fc_norm)

    mlp_width, fields = shapes.shape("block_0/mlp/out/kernel", 2)[0], timm_names.FIELDS[usual]
    swiglu = config.mlp_width == 2 * mlp_width
    stated = "global_pool" in keywords or name in ARCHITECTURES
    pooling = given.choice("global_pool", timm_vit.POOLINGS | {"": None}, None) if stated else None
    # A script may have swapped the pooling of the architecture that it names.
    if not keywords.keys() & {"global_pool", "fc_norm"} and (fc_norm or "map" in (pooling, config.pooling)):
        pooling = None
    pooling = pooling or config.pooling
    config = dataclasses.replace(
        config,
        positions="learned",
        pooling=pooling,  # type: ignore[arg-type]
        class_token=config.has_class_token,
        norm_after_pooling=fc_norm and pooling in timm_vit.OVER_PATCHES,
        final_norm=given.get("final_norm", bool),
        registers=math.prod(tensors["reg_token"].shape[:-1]) if "reg_token" in tensors else 0,
        embedding_norm="norm_pre.weight" in tensors,
        layer_scale=(given.get("init_values", float) or 1e-6) if scaled else None,
        swiglu=swiglu,
        mlp_width=mlp_width if swiglu else config.mlp_width,
        gelu="exact" if swiglu else given.choice("act_layer", timm_vit.GELUS, None),
        norm_epsilon=fields["norm_epsilon"],
        position_resize=fields["position_resize"],
    )
    deit = (scaled and config.has_class_token) or config.distillation_token or name.startswith("deit")
    rule = conventions.timm_vit(config.image_size[0], deit=deit)
    if re.search("_clip_|radio", usual):
        rule = dataclasses.replace(rule, mean=conventions.CLIP.mean, std=conventions.CLIP.std)
    return Checkpoint(config, table.read(config, timm_vit.with_patch_bias(config, tensors)), rule)
