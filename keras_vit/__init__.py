"""The Vision Transformer for Keras 3, on JAX, TensorFlow and PyTorch.

Example:
    import keras_vit as kv

    kv.classify(kv.ViTB16(), "cat.jpg")[0].top
"""

# This must run before anything imports Keras.
from keras_vit import backend_choice  # noqa: F401

# isort: split
from keras_vit import (
    applications,
    checkpoints,
    data,
    evaluation,
    inference,
    inspection,
    layers,
    models,
    training,
)
from keras_vit.applications import (
    BiTR50x1,
    BiTR50x2,
    BiTR50x3,
    BiTR101x1,
    BiTR101x3,
    BiTR152x1,
    BiTR152x2,
    BiTR152x4,
    BiTR200x3,
    R26ViTB32,
    R26ViTS32,
    R50ViTB16,
    R50ViTB32,
    R50ViTL16,
    R50ViTL32,
    RViTTi16,
    ViTB8,
    ViTB16,
    ViTB32,
    ViTH14,
    ViTL16,
    ViTL32,
    ViTS16,
    ViTS32,
    ViTTi16,
    load_pretrained,
    preprocess_input,
)
from keras_vit.checkpoints import list_pretrained
from keras_vit.config import Preprocessing, ResNetConfig, ViTConfig, hybrid_stem
from keras_vit.data import load_image
from keras_vit.export import export_model
from keras_vit.inference import classify, embed, predict, prepare
from keras_vit.labels import decode_predictions
from keras_vit.models import BiT, VisionTransformer, metadata_of
from keras_vit.runtimes import load_exported
from keras_vit.surgery import (
    merge_lora,
    with_config,
    with_features,
    with_head,
    with_lora,
    with_resolution,
    with_token_merging,
)
from keras_vit.text import zero_shot

__version__ = "0.1.0"

__all__ = [
    "BiT",
    "BiTR50x1",
    "BiTR50x2",
    "BiTR50x3",
    "BiTR101x1",
    "BiTR101x3",
    "BiTR152x1",
    "BiTR152x2",
    "BiTR152x4",
    "BiTR200x3",
    "Preprocessing",
    "R26ViTB32",
    "R26ViTS32",
    "R50ViTB16",
    "R50ViTB32",
    "R50ViTL16",
    "R50ViTL32",
    "RViTTi16",
    "ResNetConfig",
    "ViTB8",
    "ViTB16",
    "ViTB32",
    "ViTConfig",
    "ViTH14",
    "ViTL16",
    "ViTL32",
    "ViTS16",
    "ViTS32",
    "ViTTi16",
    "VisionTransformer",
    "applications",
    "checkpoints",
    "classify",
    "data",
    "decode_predictions",
    "embed",
    "evaluation",
    "export_model",
    "hybrid_stem",
    "inference",
    "inspection",
    "layers",
    "list_pretrained",
    "load_exported",
    "load_image",
    "load_pretrained",
    "merge_lora",
    "metadata_of",
    "models",
    "predict",
    "prepare",
    "preprocess_input",
    "training",
    "with_config",
    "with_features",
    "with_head",
    "with_lora",
    "with_resolution",
    "with_token_merging",
    "zero_shot",
]
