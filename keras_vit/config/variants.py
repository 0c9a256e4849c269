"""The table of named variants, and which of them a config is."""

from __future__ import annotations

import dataclasses
from typing import Any, get_args

from keras_vit.config.convnets import EfficientNetConfig, ResNetConfig, hybrid_stem
from keras_vit.config.fields import names_with_role
from keras_vit.config.vit import ViTConfig

Config = ViTConfig | ResNetConfig | EfficientNetConfig
CONFIGS: dict[str, type[Config]] = {kind.family: kind for kind in get_args(Config)}


_SIZES = {
    "Ti": (192, 12, 3, 768),
    "S": (384, 12, 6, 1536),
    "B": (768, 12, 12, 3072),
    "L": (1024, 24, 16, 4096),
    "So400m": (1152, 27, 16, 4304),
    "H": (1280, 32, 16, 5120),
    "G": (1536, 40, 24, 4096),
}
_R26, _R50, _R101, _R152, _R200 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3), (3, 24, 36, 3)
# R50 with its last stage folded into the third, which halves the stride.
_R50_STRIDE_16 = (3, 4, 9)


def _vit(size: str, patch_size: int, units: tuple[int, ...] | None = None) -> ViTConfig:
    width, depth, heads, mlp_width = _SIZES[size]
    stem = None if units is None else hybrid_stem(units)
    return ViTConfig(
        patch_size=patch_size, width=width, depth=depth, heads=heads, mlp_width=mlp_width, stem=stem
    )


def _later(size: str, patch_size: int, **options: Any) -> ViTConfig:
    usual = dataclasses.replace(_vit(size, patch_size), gelu="exact", position_resize="bicubic")
    return dataclasses.replace(usual, **options)


def _t2t(width: int, depth: int, mlp_ratio: int) -> ViTConfig:
    sizes = dict(width=width, depth=depth, heads=width // 64, mlp_width=mlp_ratio * width)
    return _later(
        "S", 16, tokens_to_token="performer", positions="sincos1d", qkv_bias=False, norm_epsilon=1e-5, **sizes
    )


def _efficientnet(width: float, depth: float, size: int) -> EfficientNetConfig:
    return EfficientNetConfig(width_factor=width, depth_factor=depth, image_size=(size, size))


_DEIT3: dict[str, Any] = dict(layer_scale=1e-6, position_resize="bicubic_antialias")
_DINOV3: dict[str, Any] = dict(layer_scale=1e-5, positions="rope", registers=4, norm_epsilon=1e-5)
_CLIP: dict[str, Any] = dict(embedding_norm=True, gelu="quick", norm_epsilon=1e-5)

VARIANTS: dict[str, Config] = {
    "ViTTi16": _vit("Ti", 16),
    "ViTS32": _vit("S", 32),
    "ViTS16": _vit("S", 16),
    "ViTB32": _vit("B", 32),
    "ViTB16": _vit("B", 16),
    "ViTB8": _vit("B", 8),
    "ViTL32": _vit("L", 32),
    "ViTL16": _vit("L", 16),
    "ViTH14": _vit("H", 14),
    "RViTTi16": _vit("Ti", 8, ()),
    "R26ViTS32": _vit("S", 1, _R26),
    "R26ViTB32": _vit("B", 1, _R26),
    "R50ViTB32": _vit("B", 1, _R50),
    "R50ViTB16": _vit("B", 1, _R50_STRIDE_16),
    "R50ViTL32": _vit("L", 1, _R50),
    "R50ViTL16": _vit("L", 1, _R50_STRIDE_16),
    "BiTR50x1": ResNetConfig(units=_R50),
    "BiTR50x2": ResNetConfig(units=_R50, width_factor=2),
    "BiTR50x3": ResNetConfig(units=_R50, width_factor=3),
    "BiTR101x1": ResNetConfig(units=_R101),
    "BiTR101x3": ResNetConfig(units=_R101, width_factor=3),
    "BiTR152x1": ResNetConfig(units=_R152),
    "BiTR152x2": ResNetConfig(units=_R152, width_factor=2),
    "BiTR152x4": ResNetConfig(units=_R152, width_factor=4),
    "BiTR200x3": ResNetConfig(units=_R200, width_factor=3),
    "ViTS8": _vit("S", 8),
    "ViTSo400m14": _vit("So400m", 14),
    "DeiT3S16": _later("S", 16, **_DEIT3),
    "DeiT3B16": _later("B", 16, **_DEIT3),
    "DeiT3L16": _later("L", 16, **_DEIT3),
    "DeiT3H14": _later("H", 14, **_DEIT3),
    "DINOv2S14": _later("S", 14, layer_scale=1e-5),
    "DINOv2B14": _later("B", 14, layer_scale=1e-5),
    "DINOv2L14": _later("L", 14, layer_scale=1e-5),
    "DINOv2G14": _later("G", 14, layer_scale=1e-5, swiglu=True),
    "DINOv3S16": _later("S", 16, **_DINOV3),
    "DINOv3S16Plus": _later("S", 16, **_DINOV3, swiglu=True),
    "DINOv3B16": _later("B", 16, **_DINOV3),
    "DINOv3L16": _later("L", 16, **_DINOV3),
    "DINOv3H16Plus": _later("H", 16, **_DINOV3, swiglu=True, heads=20),
    "CLIPB32": _later("B", 32, **_CLIP),
    "CLIPB16": _later("B", 16, **_CLIP),
    "CLIPL14": _later("L", 14, **_CLIP),
    "T2TViT7": _t2t(256, 7, 2),
    "T2TViT10": _t2t(256, 10, 2),
    "T2TViT12": _t2t(256, 12, 2),
    "T2TViT14": _t2t(384, 14, 3),
    "T2TViT19": _t2t(448, 19, 3),
    "T2TViT24": _t2t(512, 24, 3),
    "EfficientNetB0": _efficientnet(1.0, 1.0, 224),
    "EfficientNetB1": _efficientnet(1.0, 1.1, 240),
    "EfficientNetB2": _efficientnet(1.1, 1.2, 260),
    "EfficientNetB3": _efficientnet(1.2, 1.4, 300),
    "EfficientNetB4": _efficientnet(1.4, 1.8, 380),
    "EfficientNetB5": _efficientnet(1.6, 2.2, 456),
    "EfficientNetB6": _efficientnet(1.8, 2.6, 528),
    "EfficientNetB7": _efficientnet(2.0, 3.1, 600),
    "EfficientNetL2": _efficientnet(4.3, 5.3, 800),
}


def structure_of(config: Config) -> list[object]:
    """What a variant's models share. An optional part, such as layer scale, counts by its presence."""
    # Rotary positions act inside every block. They are all that tells DINOv3 from DeiT III.
    found: list[object] = [config.family, getattr(config, "positions", None) == "rope"]
    for name in names_with_role(config, "structure"):
        value, optional = getattr(config, name), getattr(type(config), name) is None
        found.append(
            structure_of(value) if isinstance(value, Config) else value is not None if optional else value
        )
    return found


def variant_of(config: Config) -> str | None:
    """The name of the variant with this config's structure, whatever its input, head and numerics."""
    wanted = structure_of(config)
    return next((name for name, variant in VARIANTS.items() if structure_of(variant) == wanted), None)


def as_vit(config: Config, what: str = "This") -> ViTConfig:
    """`config`, for something that only a ViT can do."""
    if not isinstance(config, ViTConfig):
        raise ValueError(f"{what} needs a ViT or a hybrid, and the model is {config.noun}.")
    return config
