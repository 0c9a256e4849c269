"""Google's `.npz` layouts: the original and AugReg ViTs and hybrids, BiT, and big_vision's names for each."""

from __future__ import annotations

import dataclasses
import functools
import math
import re

from keras_vit._utils.options import option
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Shape, Tensor, Tensors, computed, renamed, under, without
from keras_vit.checkpoints.errors import brief, read_with, some
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.content import Content, Request
from keras_vit.checkpoints.formats.infer_config import (
    Shapes,
    infer_bit,
    infer_vit,
    with_zero_rows,
    without_erased_head,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Table, resnet_units
from keras_vit.config import ViTConfig
from keras_vit.models import Checkpoint

_FLAX_SUFFIXES = {"kernel": "/kernel", "bias": "/bias", "gamma": "/scale", "beta": "/bias"}
_POSITIONS = "Transformer/posembed_input/pos_embedding"
_PROJECTIONS = ("query", "key", "value", "out")
_SHORTCUT = "conv_proj", "gn_proj"


def _by_head(shape: Shape, config: ViTConfig) -> Shape:
    return (*shape[:-1], config.heads, shape[-1] // config.heads)


def _four_axes(shape: Shape, _: object) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def _vit_table(attention: str, mlp_norm: str, mlp: str) -> Table:
    block = "Transformer/encoderblock_{i}"
    names = {
        "root/conv": "conv_root",
        "root/norm": "gn_root",
        **resnet_units("block{s1}/unit{u1}/", "gn", _SHORTCUT),
        "patch_embedding": "embedding",
        "class_token/token": "cls",
        "position_embedding/table": _POSITIONS,
        "block_{i}/attention_norm": f"{block}/LayerNorm_0",
        **{f"block_{{i}}/attention/{part}": f"{block}/{attention}/{part}" for part in _PROJECTIONS},
        "block_{i}/mlp_norm": f"{block}/{mlp_norm}",
        "block_{i}/mlp/hidden": f"{block}/{mlp}/Dense_0",
        "block_{i}/mlp/out": f"{block}/{mlp}/Dense_1",
        "encoder_norm": "Transformer/encoder_norm",
        "pooling/probe": "MAPHead_0/probe",
        **{f"pooling/attention/{p}": f"MAPHead_0/MultiHeadDotProductAttention_0/{p}" for p in _PROJECTIONS},
        "pooling/mlp_norm": "MAPHead_0/LayerNorm_0",
        "pooling/mlp/hidden": "MAPHead_0/MlpBlock_0/Dense_0",
        "pooling/mlp/out": "MAPHead_0/MlpBlock_0/Dense_1",
        "pre_logits/dense": "pre_logits",
        "head/dense": "head",
    }
    reshapes = {
        **{f"*/attention/{part}/*": _by_head for part in ("query", "key", "value")},
        "*/attention/out/kernel": lambda shape, config: (*_by_head(shape[:1], config), shape[1]),
        "root/norm/*": _four_axes,
        "stage_*norm*": _four_axes,
    }
    return Table(names, _FLAX_SUFFIXES, outputs_first=False, reshapes=reshapes)


ORIGINAL = _vit_table("MultiHeadDotProductAttention_1", "LayerNorm_2", "MlpBlock_3")
RENUMBERED = _vit_table("MultiHeadDotProductAttention_0", "LayerNorm_1", "MlpBlock_0")

_UNIT = "block{s1}/unit{u1:02}"
BIT = Table(
    {
        "root/conv": "resnet/root_block/standardized_conv2d",
        "stage_{s}_unit_{u}/norm1": f"resnet/{_UNIT}/a/group_norm",
        "stage_{s}_unit_{u}/conv1": f"resnet/{_UNIT}/a/standardized_conv2d",
        "stage_{s}_unit_{u}/norm2": f"resnet/{_UNIT}/b/group_norm",
        "stage_{s}_unit_{u}/conv2": f"resnet/{_UNIT}/b/standardized_conv2d",
        "stage_{s}_unit_{u}/norm3": f"resnet/{_UNIT}/c/group_norm",
        "stage_{s}_unit_{u}/conv3": f"resnet/{_UNIT}/c/standardized_conv2d",
        "stage_{s}_unit_{u}/projection": f"resnet/{_UNIT}/a/proj/standardized_conv2d",
        "final_norm": "resnet/group_norm",
        "head/dense": "resnet/head/conv2d",
    },
    {"kernel": "/kernel", "bias": "/bias", "gamma": "/gamma", "beta": "/beta"},
    outputs_first=False,
    reshapes={"head/dense/kernel": _four_axes},
)
BIG_VISION_BIT = Table(
    {
        "root/conv": "root_block/conv_root",
        **resnet_units(f"{_UNIT}/", "gn", _SHORTCUT),
        "final_norm": "norm-pre-head",
        "head/dense": "head",
    },
    _FLAX_SUFFIXES,
    outputs_first=False,
    reshapes={"*norm*": _four_axes},
)

# Optimiser state, and the text tower of a two-tower model, sit outside these prefixes.
_USUAL_PREFIXES = ("params/img/", "params/", "opt/target/", "")
_MODEL = re.compile(r"((?:[^/]*/)*?)(?:Transformer|resnet|root_block)/")
_HEAD = re.compile(r"(resnet/)?(\w{0,40}head|pre_logits)\w*/")
_SCANNED = "Transformer/encoderblock/"


def _prefixes(tensors: Tensors) -> list[str]:
    return sorted({found[1] for name in tensors if (found := _MODEL.match(name))})


def _parameters(tensors: Tensors, key: str | None) -> Tensors:
    prefixes = [prefix for prefix in _prefixes(tensors) if key is None or f"/{key}/" in f"/{prefix}"]
    usual = [prefix for prefix in _USUAL_PREFIXES if prefix in prefixes]
    if not usual and len(prefixes) != 1:
        keys = some([brief(prefix.rstrip("/")) for prefix in _prefixes(tensors)], 6)
        raise ValueError(f"its models are under {keys}. Choose one with {read_with('key')}.")
    return under([*usual, *prefixes][0], tensors)


def recognises(tensors: Tensors) -> bool:
    return bool(_prefixes(tensors))


def _unstacked(tensors: Tensors) -> Tensors:
    """A scanned encoder, whose arrays have a leading axis of blocks, as one set of names per block."""
    stacks = under(_SCANNED, tensors)
    limits.at_most("tensors", sum(math.prod(stack.shape[:1]) for stack in stacks.values()), limits.TENSORS)
    result = without(_SCANNED, tensors)
    for name, stack in stacks.items():
        for index in range(math.prod(stack.shape[:1])):
            block = functools.partial(stack.read, index, *stack.shape[:1])
            result[f"Transformer/encoderblock_{index}/{name}"] = computed(stack.shape[1:], block, stack.dtype)
    return result


def _lacks_class_row(positions: Tensor) -> bool:
    rows = math.prod(positions.shape[:-1])
    return math.isqrt(rows) ** 2 == rows


def _read_vit(tensors: Tensors, size: tuple[int, int] | None, request: Request) -> Checkpoint:
    tensors = _unstacked(tensors)
    # vit_jax on later Flax numbers its layers as big_vision does; only the positions tell them apart.
    renumbered = any(re.search(r"encoderblock_\d+/MlpBlock_0/", name) for name in tensors)
    from_big_vision = renumbered and _POSITIONS not in tensors
    tensors = renamed(tensors, {r"^(Transformer/)?pos_embedding$": _POSITIONS})
    positions = tensors.get(_POSITIONS)
    if from_big_vision and "cls" in tensors and positions and _lacks_class_row(positions):
        tensors[_POSITIONS] = with_zero_rows(positions, 1)
    table = RENUMBERED if renumbered else ORIGINAL
    config = infer_vit(Shapes(table, tensors), size)
    # Fixed positions occur in big_vision's files and in ours; any other file without a table has lost it.
    if not from_big_vision and size is None:
        config = dataclasses.replace(config, positions="learned")
    preprocessing = conventions.big_vision(config.image_size[0]) if from_big_vision else conventions.GOOGLE
    arrays = table.read(config, tensors)
    if from_big_vision and config.pooling == "avg":
        if request.pooling == "first":
            config = dataclasses.replace(config, pooling="first")
        elif config.classes and request.pooling != "avg":
            raise ValueError(
                'it does not show whether its head reads the average patch (pool_type="gap" in big_vision) '
                'or the first (pool_type="0"). '
                f"Pass {option('pooling', 'avg')} or {option('pooling', 'first')}."
            )
    return Checkpoint(config, arrays, preprocessing)


def _read_bit(tensors: Tensors, size: tuple[int, int] | None, request: Request) -> Checkpoint:
    tensors = renamed(tensors, {r"standardized_conv2d_\d+": "standardized_conv2d"})
    original = any(name.startswith("resnet/") for name in tensors)
    table = BIT if original else BIG_VISION_BIT
    config = infer_bit(Shapes(table, tensors), size, pool_pads_with_zeros=original)
    preprocessing = conventions.GOOGLE if original else conventions.big_vision(config.image_size[0])
    return Checkpoint(config, table.read(config, tensors), preprocessing)


def read(content: Content) -> Checkpoint:
    note, request = content.note, content.request
    tensors = _parameters(content.tensors, request.key)
    if not request.head:
        tensors = {name: tensor for name, tensor in tensors.items() if not _HEAD.match(name)}
    reader = _read_vit if any(name.startswith("Transformer/") for name in tensors) else _read_bit
    if not note:
        return without_erased_head(reader(tensors, None, request))
    checkpoint = reader(tensors, note.pair("image_size", ()), request)
    if note.get("reads_first_patch", bool):
        return dataclasses.replace(checkpoint, config=checkpoint.config.changed(pooling="first"))
    return checkpoint


def write(checkpoint: Checkpoint) -> Content:
    """The original names, which vit_jax, big_vision and timm all read."""
    config = checkpoint.config
    if (table := {"vit": ORIGINAL, "resnet": BIT}.get(config.family)) is None:
        raise ValueError('an EfficientNet is written only as "timm".')
    # The arrays cannot show these, such as whether a grid is 2x8 or 4x4.
    note = {"image_size": config.image_size, "reads_first_patch": config.head_pooling == "first"}
    return Content(table.write(config, checkpoint.arrays), note=Settings("the note", note))
