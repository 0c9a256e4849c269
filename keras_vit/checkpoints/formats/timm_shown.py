"""What a ViT's tensors show of timm's arguments. Users often give those to `create_model`, not to a file."""

from __future__ import annotations

import dataclasses
from typing import Any

from keras_vit.checkpoints.errors import read_with
from keras_vit.checkpoints.formats import conventions, timm_dinov3, timm_vit
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.infer_config import Shapes, infer_vit, usual_heads
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import ViTConfig

_ARGUMENTS = (
    "in_chans",
    "patch_size",
    "embed_dim",
    "depth",
    "qkv_bias",
    "class_token",
    "reg_tokens",
    "pre_norm",
)
# No argument that a config can hold gives these exactly.
_FIELDS = ("mlp_width", "swiglu", "stem", "distillation_token", "pre_logits")


def _at_its_size(shapes: Shapes, given: Settings) -> ViTConfig:
    """The given size if the positions confirm it, or else that of a square grid."""
    size = given.pair("img_size", (224, 224))
    found = infer_vit(shapes, size, conventions.TORCH_RESNET, heads=1, positions="learned")
    if not shapes.has("position_embedding/table"):
        return found
    rows = shapes.rows("position_embedding/table")
    # Rows for every token in front of the patches, for all but the registers, or for none.
    spare = [found.tokens.prefix, found.tokens.positioned, 0]
    if rows - found.tokens.patches in spare:
        return found
    # Without another sign, a square number of rows may be a class token and a grid that is not square.
    if not (found.registers or found.layer_scale or given.get("no_embed_class", bool)):
        spare.pop()
    return dataclasses.replace(found, image_size=(shapes.square_side(spare) * found.stride,) * 2)


def _heads(found: ViTConfig, given: Settings, stated: Settings, content: Content) -> int:
    same_width = found.width == given.values["embed_dim"]
    if content.config is None:
        return content.request.heads or (given.values["num_heads"] if same_width else usual_heads(found))
    if same_width or "embed_dim" in stated:
        return given.values["num_heads"]
    if content.request.heads is None:
        raise ValueError(
            f"its tensors have a width of {found.width} and its {CONFIG} has {given.values['embed_dim']}. If "
            f"they do belong together, give the number of attention heads with {read_with('heads')}."
        )
    return content.request.heads


def read(name: str, given: Settings, stated: Settings, content: Content) -> tuple[Settings, dict[str, Any]]:
    """`given` with what the tensors show in place of what was not `stated`, and further config fields."""
    tensors = content.tensors
    table = timm_vit.TABLE.as_in(tensors, timm_vit.ROOT_ALONE, timm_vit.SPLIT_GATE, *timm_dinov3.OWN_NAMES)
    found = _at_its_size(Shapes(table, tensors), given)
    shown = {key: timm_vit.arguments_for(found)[key] for key in ("img_size", *_ARGUMENTS)}
    shown["fc_norm"] = "fc_norm.weight" in tensors or "fc_norm.bias" in tensors
    shown["init_values"] = found.layer_scale and (given.values["init_values"] or found.layer_scale)
    if found.swiglu or given.values.get("act_layer") == "silu":
        shown["act_layer"] = "silu" if found.swiglu else "gelu"
    if "map" in (found.pooling, given.values["global_pool"]) or not found.has_class_token:
        shown["global_pool"] = found.pooling
    if shown["fc_norm"] and not stated.values.keys() & {"fc_norm", "use_fc_norm"}:
        shown["global_pool"] = "avg"
    if name in timm_dinov3.ARCHITECTURES:
        shown = timm_dinov3.shown(shown, found, given, tensors)
    if "num_heads" not in shown and "num_heads" not in stated:
        shown["num_heads"] = _heads(found, given, stated, content)
    arguments = Settings(given.name, given.values | shown | stated.values)
    return arguments, {field: getattr(found, field) for field in _FIELDS}
