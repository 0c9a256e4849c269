"""timm's BiT: its architectures, arguments and tensor names."""

from __future__ import annotations

from typing import Any

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, bit_widths, infer_bit
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Arrays, Table, resnet_units
from keras_vit.config import VARIANTS, ResNetConfig
from keras_vit.config.convnets import rounded_width
from keras_vit.models import Checkpoint

NAMING = Naming("stages.0.blocks.0.conv3.weight", "norm.weight", ("head.fc",), convolutional=True)

_BITS: dict[str, Any] = {
    f"resnetv2_{size}_bit": VARIANTS[f"BiTR{size}"]
    for size in ("50x1", "50x3", "101x1", "101x3", "152x2", "152x4")
}

# Arguments that are reproduced here, and those that may appear only with timm's default value.
_DEFAULTS: dict[str, Any] = dict(in_chans=3, channels=[256, 512, 1024, 2048], stem_chs=64, global_pool="avg")
FIXED: dict[str, Any] = dict(output_stride=32, avg_down=False, preact=True, basic=False, bottle_ratio=0.25)

ARCHITECTURES = dict.fromkeys(_BITS, _DEFAULTS)


UNIT = "stages.{s}.blocks.{u}."
_TABLE = Table(
    {"root/conv": "stem.conv", **resnet_units(UNIT), "final_norm": "norm", "head/dense": "head.fc"},
    reshapes={"head/dense/kernel": lambda shape, _: (*shape, 1, 1)},
)


def describe(name: str, given: Settings, **common: Any) -> ResNetConfig:
    units, factor = _BITS[name].units, _BITS[name].width_factor
    widths = [rounded_width(width * factor) for width in given.several("channels", int)[: len(units)]]
    return ResNetConfig(
        units=units[: len(widths)],
        max_pooling=given.choice("global_pool", {"avg": False, "": False, "max": True}, None),
        **bit_widths(widths, rounded_width(given.count("stem_chs", 0) * factor)),
        **conventions.TORCH_RESNET,
        **common,
    )


def weights(config: ResNetConfig, given: Settings, tensors: Tensors) -> Arrays:
    return _TABLE.read(config, tensors)


def infer(content: Content) -> Checkpoint:
    """Without a config, the stages need not be those of a named architecture."""
    max_pooling = content.arguments.values.get("gp") == "max"
    config = infer_bit(Shapes(_TABLE, content.tensors), max_pooling=max_pooling, **conventions.TORCH_RESNET)
    return Checkpoint(config, _TABLE.read(config, content.tensors))


def candidates(config: ResNetConfig, arrays: Arrays) -> dict[str, dict[str, Any]]:
    widths, root = [4 * config.inner_width(stage) for stage in range(len(config.units))], config.root_channels
    found = {
        name: dict(
            in_chans=config.channels,
            channels=[width // bit.width_factor for width in widths],
            stem_chs=root // bit.width_factor,
            global_pool=config.head_pooling,
        )
        for name, bit in _BITS.items()
        if widths
        and bit.units[: len(widths)] == config.units
        and not any(width % bit.width_factor for width in (*widths, root))
    }
    if not found:
        raise ValueError(f"timm has no architecture whose ResNet has the units {config.units} at this width.")
    return found


def stored(config: ResNetConfig, arrays: Arrays, given: Settings) -> tuple[Tensors, dict[str, Any]]:
    roles = {"fixed_input_size": False, "first_conv": "stem.conv", "classifier": "head.fc"}
    return _TABLE.write(config, arrays), roles
