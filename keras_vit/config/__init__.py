"""Frozen values that describe a model. Their field names are stored in `.keras` files."""

from keras_vit.config.convnets import EfficientNetConfig, ResNetConfig, hybrid_stem
from keras_vit.config.preprocessing import Preprocessing
from keras_vit.config.variants import VARIANTS, Config, as_vit, variant_of
from keras_vit.config.vit import ViTConfig

__all__ = [
    "VARIANTS",
    "Config",
    "EfficientNetConfig",
    "Preprocessing",
    "ResNetConfig",
    "ViTConfig",
    "as_vit",
    "hybrid_stem",
    "variant_of",
]
