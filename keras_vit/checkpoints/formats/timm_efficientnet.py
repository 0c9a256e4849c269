"""timm's EfficientNets, Google's (`tf_`) and its own: their architectures, arguments and tensor names."""

from __future__ import annotations

import dataclasses
from typing import Any

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats.content import Naming
from keras_vit.checkpoints.formats.infer_config import Shapes
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import TORCH_SUFFIXES, Arrays, Table
from keras_vit.config import VARIANTS, EfficientNetConfig
from keras_vit.config.variants import structure_of

NAMING = Naming("blocks.0.0.se.conv_reduce.weight", "bn2.weight", ("classifier",), kept=("conv_head.",))

_SIZES: dict[str, Any] = {
    name.lower().replace("net", "net_"): config for name, config in VARIANTS.items() if "EfficientNet" in name
}
# Arguments that are reproduced here, and those that may appear only with timm's default value.
_DEFAULTS: dict[str, Any] = dict(in_chans=3, global_pool="avg", bn_momentum=0.1)
FIXED: dict[str, Any] = dict(output_stride=32, channel_divisor=8)

ARCHITECTURES = {
    **{f"tf_{name}": _DEFAULTS | dict(pad_type="same", bn_eps=1e-3) for name in _SIZES},
    **{name: _DEFAULTS | dict(pad_type="", bn_eps=1e-5) for name in _SIZES},
}


def _conv(ours: str, conv: str, norm: str, block: str = "") -> dict[str, str]:
    return {ours: block + conv, f"{ours}/norm": block + norm}


_UNIT, _BLOCK = "stage_{s}_unit_{u}", "blocks.{s}.{u}."
_SUFFIXES = TORCH_SUFFIXES | {"moving_mean": ".running_mean", "moving_variance": ".running_var"}
_NAMES = {
    **_conv("stem", "conv_stem", "bn1"),
    **_conv(f"{_UNIT}/expand", "conv_pw", "bn1", _BLOCK),
    **_conv(f"{_UNIT}/depthwise", "conv_dw", "bn2", _BLOCK),
    f"{_UNIT}/squeeze": f"{_BLOCK}se.conv_reduce",
    f"{_UNIT}/excite": f"{_BLOCK}se.conv_expand",
    **_conv(f"{_UNIT}/project", "conv_pwl", "bn3", _BLOCK),
    **_conv("top", "conv_head", "bn2"),
    "head/dense": "classifier",
}
# The first stage does not expand, and timm numbers its layers from the start.
_FIRST_STAGE = Table(
    _NAMES
    | _conv(f"{_UNIT}/depthwise", "conv_dw", "bn1", _BLOCK)
    | _conv(f"{_UNIT}/project", "conv_pw", "bn2", _BLOCK),
    _SUFFIXES,
)


class _Table(Table):
    def _locate(self, weight: str) -> tuple[int, str] | None:
        return _FIRST_STAGE._locate(weight) if weight.startswith("stage_0_") else super()._locate(weight)


_TABLE = _Table(
    _NAMES,
    _SUFFIXES,
    reshapes={f"*/{name}/kernel": lambda shape, _: (*shape, 1, 1) for name in ("squeeze", "excite")},
)


def describe(name: str, given: Settings, **common: Any) -> EfficientNetConfig:
    usual = _SIZES[name.removeprefix("tf_")]
    common["image_size"] = given.pair("img_size", usual.image_size)
    return dataclasses.replace(
        usual,
        max_pooling=given.choice("global_pool", {"avg": False, "": False, "max": True}, None),
        even_padding=given.choice("pad_type", {"same": False, "": True}, None),
        norm_epsilon=given.get("bn_eps", float),
        norm_momentum=1 - given.get("bn_momentum", float),
        **common,
    )


def weights(config: EfficientNetConfig, given: Settings, tensors: Tensors) -> Arrays:
    tensors = {name: each for name, each in tensors.items() if not name.endswith(".num_batches_tracked")}
    return _TABLE.read(config, tensors)


def size_of(tensors: Tensors) -> str:
    width = Shapes(_TABLE, tensors).tensor("top/norm/gamma").size
    depth = sum(name.endswith(".conv_dw.weight") for name in tensors)
    for name, config in _SIZES.items():
        if (config.width, config.depth) == (width, depth):
            return name
    raise ValueError(
        f"it has {depth} blocks and {width} features, unlike EfficientNet-B0 to B7 and L2. "
        "It is another architecture, or was edited."
    )


def channels_of(tensors: Tensors) -> int:
    return Shapes(_TABLE, tensors).shape("stem/kernel", 4)[2]


def candidates(config: EfficientNetConfig, arrays: Arrays) -> dict[str, dict[str, Any]]:
    size = next((name for name, each in _SIZES.items() if structure_of(each) == structure_of(config)), None)
    if size is None:
        raise ValueError("timm has no EfficientNet of this width and depth, only B0 to B7 and L2.")
    wanted = dict(
        in_chans=config.channels,
        global_pool=config.head_pooling,
        pad_type="" if config.even_padding else "same",
        bn_eps=config.norm_epsilon,
    )
    return {f"tf_{size}": wanted, size: wanted}


def stored(config: EfficientNetConfig, arrays: Arrays, given: Settings) -> tuple[Tensors, dict[str, Any]]:
    roles = {"fixed_input_size": False, "first_conv": "conv_stem", "classifier": "classifier"}
    return _TABLE.write(config, arrays), roles
