"""Images to tokens, and tokens back to a grid."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import (
    Count,
    check_divisible,
)
from keras_vit.layers import initializers
from keras_vit.layers.backend_ops import reshape, transpose
from keras_vit.layers.base import Composite


class PatchEmbedding(Composite):
    """Cuts images into square patches and projects each to a token.

    The kernel has a convolution's shape, as in every checkpoint.

    Args:
        width: The size of each token.
        patch_size: The side of a patch, in pixels.
        drop_edge: Accept any size, and ignore the pixels beyond the last whole patches.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        images: `(batch, height, width, channels)`.

    Returns:
        `(batch, patches, width)`, with the patches row by row.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        kv.layers.PatchEmbedding(width=768, patch_size=16)(images)  # (None, 196, 768)
        ```
    """

    def __init__(self, width: Count, patch_size: Count, drop_edge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: Any) -> None:
        shape = (self.patch_size, self.patch_size, input_shape[-1], self.width)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer=initializers.lecun())
        self.bias = self.add_weight(name="bias", shape=(self.width,), initializer="zeros")

    def call(self, images: Any) -> Any:
        self.compute_output_shape(tuple(images.shape))  # refuses a size that leaves pixels over
        _, height, width, channels = ops.shape(images)
        side = self.patch_size
        rows, columns = height // side, width // side
        if self.drop_edge:
            images = images[:, : rows * side, : columns * side]
        patches = reshape(ops.cast(images, self.compute_dtype), (-1, rows, side, columns, side, channels))
        patches = reshape(transpose(patches, (0, 1, 3, 2, 4, 5)), (-1, side * side * channels))
        tokens = ops.add(ops.matmul(patches, reshape(self.kernel, (-1, self.width))), self.bias)
        return reshape(tokens, (-1, rows * columns, self.width))

    def compute_output_shape(self, input_shape: Any) -> Any:
        batch, height, width, _ = input_shape
        if height is None or width is None:
            return batch, None, self.width
        if not self.drop_edge:
            check_divisible((height, width), self.patch_size)
        return batch, (height // self.patch_size) * (width // self.patch_size), self.width


class PatchGrid(Composite):
    """Drops the prefix tokens and lays the patches out as a feature map.

    Args:
        patch_size: The side of a patch, in pixels.
        prefix_tokens: How many tokens, such as the class token, come before the patches.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, prefix_tokens + rows * columns, width)`.
        images: What was cut into patches. Only its shape is read.

    Returns:
        `(batch, rows, columns, width)`.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        tokens = keras.Input((197, 768))
        kv.layers.PatchGrid(patch_size=16)(tokens, images)  # (None, 14, 14, 768)
        ```
    """

    def __init__(self, patch_size: Count, prefix_tokens: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def call(self, tokens: Any, images: Any) -> Any:
        shape = self.compute_output_shape(ops.shape(tokens), ops.shape(images))
        return reshape(tokens[:, self.prefix_tokens :], (-1, *shape[1:]))

    def compute_output_shape(self, tokens_shape: Any, images_shape: Any) -> Any:
        rows, columns = (None if side is None else side // self.patch_size for side in images_shape[1:3])
        return tokens_shape[0], rows, columns, tokens_shape[-1]
