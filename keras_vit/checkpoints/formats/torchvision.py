"""torchvision's `VisionTransformer`, the class of `vit_b_16`. It has no config file, and is only read."""

from __future__ import annotations

from keras_vit.checkpoints.containers.tensor import renamed
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, infer_vit, warn_of_assumptions
from keras_vit.checkpoints.formats.name_table import Table, torch_attention
from keras_vit.models import Checkpoint

NAMINGS = (Naming("encoder.pos_embedding", "conv_proj.weight", ("heads.head", "heads.pre_logits")),)

_BLOCK = "encoder.layers.encoder_layer_{i}"
_TABLE = Table(
    {
        "patch_embedding": "conv_proj",
        "class_token/token": "class_token",
        "position_embedding/table": "encoder.pos_embedding",
        "block_{i}/attention_norm": f"{_BLOCK}.ln_1",
        **torch_attention("block_{i}/attention", f"{_BLOCK}.self_attention"),
        "block_{i}/mlp_norm": f"{_BLOCK}.ln_2",
        "block_{i}/mlp/hidden": f"{_BLOCK}.mlp.0",
        "block_{i}/mlp/out": f"{_BLOCK}.mlp.3",
        "encoder_norm": "encoder.ln",
        "pre_logits/dense": "heads.pre_logits",
        "head/dense": "heads.head",
    }
)
# The released weights still have the names of torchvision 0.12.
_OLD_MLP = {r"\.mlp\.linear_1": ".mlp.0", r"\.mlp\.linear_2": ".mlp.3"}


def read(content: Content) -> Checkpoint:
    tensors, heads = renamed(content.tensors, _OLD_MLP), content.request.heads
    shapes, numerics = Shapes(_TABLE, tensors), dict(gelu="exact", position_resize="aligned_bicubic")
    config = infer_vit(shapes, None, None, heads, pooling="token", class_token=None, **numerics)
    checkpoint = Checkpoint(
        config, _TABLE.read(config, tensors), conventions.torchvision(config.image_size[0])
    )
    warn_of_assumptions("torchvision's files have no config", checkpoint)
    return checkpoint
