"""torchvision's `VisionTransformer`, the class of `vit_b_16`. It has no config file, and is only read."""

from __future__ import annotations

import dataclasses
import re

from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, infer_vit, warn_of_assumptions
from keras_vit.checkpoints.formats.name_table import TORCH_SUFFIXES, Table
from keras_vit.models import Checkpoint

NAMINGS = (Naming("encoder.pos_embedding", "conv_proj.weight", ("heads.head", "heads.pre_logits")),)

_BLOCK = "encoder.layers.encoder_layer_{i}"
_TABLE = Table(
    {
        "patch_embedding": "conv_proj",
        "class_token/token": "class_token",
        "position_embedding/table": "encoder.pos_embedding",
        "block_{i}/attention_norm": f"{_BLOCK}.ln_1",
        **{
            f"block_{{i}}/attention/{part}/{ours}": f"{_BLOCK}.self_attention.in_proj_{theirs}"
            for part in ("query", "key", "value")
            for ours, theirs in (("kernel", "weight"), ("bias", "bias"))
        },
        "block_{i}/attention/out": f"{_BLOCK}.self_attention.out_proj",
        "block_{i}/mlp_norm": f"{_BLOCK}.ln_2",
        "block_{i}/mlp/hidden": f"{_BLOCK}.mlp.0",
        "block_{i}/mlp/out": f"{_BLOCK}.mlp.3",
        "encoder_norm": "encoder.ln",
        "pre_logits/dense": "heads.pre_logits",
        "head/dense": "heads.head",
    },
    TORCH_SUFFIXES,
    outputs_first=True,
)
# The released weights still have the names of torchvision 0.12.
_OLD_MLP = {"linear_1": "0", "linear_2": "3"}


def read(content: Content) -> Checkpoint:
    tensors = {
        re.sub(r"(?<=\.mlp\.)linear_[12]", lambda old: _OLD_MLP[old[0]], name): tensor
        for name, tensor in content.tensors.items()
    }
    config = infer_vit(
        Shapes(_TABLE, tensors), heads=content.request.heads, gelu="exact", position_resize="aligned_bicubic"
    )
    config = dataclasses.replace(config, pooling="token", class_token=None)
    checkpoint = Checkpoint(
        config, _TABLE.read(config, tensors), conventions.torchvision(config.image_size[0])
    )
    warn_of_assumptions("torchvision's files have no config", checkpoint)
    return checkpoint
