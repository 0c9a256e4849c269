"""The Vision Transformer for Keras 3, on JAX, TensorFlow and PyTorch.

Example:

```python
import keras_vit as kv

print(kv.classify(kv.ViTB16(), "cat.jpg")[0].top)
```
"""

# This must run before anything imports Keras.
from keras_vit._utils import backend_choice  # noqa: F401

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
from keras_vit.applications import *  # noqa: F403  (a constructor for each variant)
from keras_vit.checkpoints import list_pretrained
from keras_vit.config import VARIANTS as _VARIANTS
from keras_vit.config import (
    EfficientNetConfig,
    Preprocessing,
    ResNetConfig,
    ViTConfig,
    hybrid_stem,
    metadata,  # noqa: F401  (the reference shows kv.metadata.Metadata)
)
from keras_vit.data import load_image
from keras_vit.export import export_model
from keras_vit.inference.api import classify, embed, predict, prepare
from keras_vit.labels import decode_predictions
from keras_vit.loading import load_pretrained, preprocess_input
from keras_vit.models import BiT, EfficientNet, VisionTransformer, metadata_of
from keras_vit.models.surgery import (
    merge_lora,
    with_config,
    with_features,
    with_head,
    with_lora,
    with_resolution,
    with_token_merging,
)
from keras_vit.runtimes import load_exported
from keras_vit.text import zero_shot

__version__ = "0.2.0"

__all__ = [
    *_VARIANTS,
    "BiT",
    "EfficientNet",
    "EfficientNetConfig",
    "Preprocessing",
    "ResNetConfig",
    "ViTConfig",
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
