"""The checkpoints of T2T-ViT's authors. They have no config file, and are only read."""

from __future__ import annotations

import dataclasses
import functools
import math
import re

import numpy as np

from keras_vit.checkpoints.formats import conventions, timm_vit
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, unknown_heads, warn_of_assumptions
from keras_vit.checkpoints.formats.name_table import Table
from keras_vit.config import VARIANTS, ViTConfig, as_vit
from keras_vit.config.vit import TokenKind
from keras_vit.models import Checkpoint
from keras_vit.models.weights import LazyArrays

_PROJECTION = "tokens_to_token.project"
NAMINGS = (Naming(f"{_PROJECTION}.weight", f"{_PROJECTION}.weight", ("head",)),)

# The performer fuses its three projections in another order.
_TOKEN_LAYER = {
    "performer": dict.fromkeys(("key", "query", "value"), "kqv")
    | {"out": "proj", "mlp/hidden": "mlp.0", "mlp/out": "mlp.2", "random_features": "w"},
    "transformer": dict.fromkeys(("query", "key", "value"), "attn.qkv")
    | {"out": "attn.proj", "mlp/hidden": "mlp.fc1", "mlp/out": "mlp.fc2"},
}
# The weights whose first axis runs over a window.
_ON_WINDOWS = re.compile(r"patch_embedding/(\w+/attention_norm/|(\w+/(query|key|value)|projection)/kernel)")
# Every model of the authors has heads of 64 channels, but for the one that they name for ResNeXt.
_HEAD_WIDTH, _RESNEXT_HEADS = 64, 32


def _table(kind: TokenKind) -> Table:
    own = _TOKEN_LAYER[kind] | {"attention_norm": "norm1", "mlp_norm": "norm2"}
    stem = {
        f"patch_embedding/{layer}/{ours}": f"tokens_to_token.attention{number}.{theirs}"
        for number, layer in enumerate(("first", "second"), 1)
        for ours, theirs in own.items()
    }
    stem |= {"patch_embedding/projection": _PROJECTION, "position_embedding/fixed_table": "pos_embed"}
    return timm_vit.TABLE.with_rows(stem)


def _config(content: Content, shapes: Shapes, kind: TokenKind) -> ViTConfig:
    joined, width = shapes.shape("patch_embedding/projection/kernel", 2)
    rows = shapes.shape("position_embedding/fixed_table", 3)[1]
    resnext = "resnext" in str(content.arguments.values.get("model"))
    heads = content.request.heads or (_RESNEXT_HEADS if resnext else width / _HEAD_WIDTH)
    if heads % 1:
        raise unknown_heads(width)
    usual = as_vit(VARIANTS["T2TViT14"])
    return dataclasses.replace(
        usual,
        tokens_to_token=kind,
        token_width=joined // 9,
        image_size=(max(math.isqrt(rows - 1), 1) * usual.patch_size,) * 2,
        channels=max(shapes.tensor("patch_embedding/first/attention_norm/gamma").size // 49, 1),
        width=width,
        depth=shapes.depth(),
        heads=int(heads),
        mlp_width=shapes.tensor("block_0/mlp/hidden/bias").size,
        qkv_bias=shapes.has("block_0/attention/query/bias"),
        **shapes.head(),
    )


def read(content: Content) -> Checkpoint:
    kind: TokenKind = "performer" if any(".kqv." in name for name in content.tensors) else "transformer"
    table = _table(kind)
    config = _config(content, Shapes(table, content.tensors), kind)
    arrays = table.read(config, content.tensors)

    def in_our_order(name: str) -> np.ndarray:
        """PyTorch unfolds a window channel by channel, and we do pixel by pixel."""
        array = arrays[name]
        if not _ON_WINDOWS.match(name):
            return array
        channels = config.channels if "/first/" in name else config.token_width
        return array.reshape(channels, len(array) // channels, -1).swapaxes(0, 1).reshape(array.shape)

    ours = LazyArrays({name: functools.partial(in_our_order, name) for name in arrays})
    checkpoint = Checkpoint(config, ours, conventions.T2T)
    cause = (
        f"T2T-ViT's files have no config, and the authors' pretrained=True has qk_scale={config.width}**-0.5"
    )
    warn_of_assumptions(f"{cause}, where their training commands scale by a head's width", checkpoint)
    return checkpoint
