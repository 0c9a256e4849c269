"""A model's first layer."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit.config.metadata import Metadata
from keras_vit.layers.backend_ops import constant


@keras.saving.register_keras_serializable(package="keras_vit")
class Preprocessor(keras.layers.Layer):
    """Rescales 0..255 pixels, and carries the model's `Metadata`.

    In a layer, the metadata survives reloading, nesting, cutting and cloning of a plain Functional model.

    Args:
        metadata: A `Metadata` or its `to_dict()`. Its `preprocessing` has the mean and the deviation.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        images: `(batch, height, width, channels)`.

    Returns:
        `(images / 255 - mean) / std` in float32, or the images as they are if the metadata's options say
        `include_preprocessing=False`.

    Example:
        ```python
        metadata = kv.metadata.Metadata(kv.ViTConfig())
        images = keras.Input((224, 224, 3))
        kv.layers.Preprocessor(metadata)(images)  # (None, 224, 224, 3)
        ```
    """

    def __init__(self, metadata: Metadata | dict[str, Any], **kwargs: Any) -> None:
        # Half precision would round the pixels before they are centred.
        super().__init__(**({"dtype": "float32"} | kwargs))
        self.metadata = metadata if isinstance(metadata, Metadata) else Metadata.from_dict(metadata)

    def build(self, input_shape: Any) -> None:
        self._built_size = tuple(input_shape[1:3])

    def check_size(self, size: tuple[Any, ...]) -> None:
        """Refuse images of a `(height, width)` that the model does not take."""
        config = self.metadata.config
        if None in size:
            return
        if size != config.image_size == tuple(self._built_size) and not self.metadata.options.dynamic_size:
            raise ValueError(
                f"The model was built for images of {config.image_size}, and is given {size}. Build it with "
                f"input_shape={(*size, config.channels)}, or {(None, None, config.channels)} for any size."
            )
        config.check_size(size)

    def call(self, images: Any) -> Any:
        rule = self.metadata.preprocessing
        self.check_size(tuple(images.shape[1:3]))
        images = ops.cast(images, self.compute_dtype)
        if not self.metadata.options.include_preprocessing:
            return images
        # Lists, since torch.compile cannot follow NumPy's arrays here.
        scale = constant([1 / (255 * std) for std in rule.std])
        offset = constant([-mean / std for mean, std in zip(rule.mean, rule.std, strict=True)])
        return ops.add(ops.multiply(images, scale), offset)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metadata": self.metadata.to_dict()}
