"""Rotary positions (RoPE) in two dimensions, as in DINOv3."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from keras import ops

from keras_vit._utils.tensors import Tensor
from keras_vit.layers.backend_ops import constant
from keras_vit.layers.base import Composite
from keras_vit.layers.interpolation import cell_indices


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn each channel of `(batch, tokens, heads, depth)` with the one that is half the depth away."""
    half = x.shape[-1] // 2
    rotation = ops.cast(rotation[:, : ops.shape(x)[1], None], x.dtype)
    cos, sin, first, second = rotation[..., :half], rotation[..., half:], x[..., :half], x[..., half:]
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class RotaryPositions(Composite):
    """The angles by which blocks turn their queries and keys, in place of added positions.

    Args:
        head_width: The size of one attention head, a multiple of 4.
        patch_size: The side of a patch, in pixels.
        prefix_tokens: How many tokens, such as the class token, come before the patches. They are not turned.
        base: The longest period, in half sides of the image.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        images: `(batch, height, width, channels)`. Only its shape is read.

    Returns:
        `(1, tokens, head_width)`, the cosines and then the sines, for each block's `rotation`.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        tokens = keras.Input((197, 768))
        rotation = kv.layers.RotaryPositions(head_width=64, patch_size=16)(images)
        kv.layers.TransformerBlock(768, 12, 3072)(tokens, rotation=rotation)  # (None, 197, 768)
        ```
    """

    def __init__(
        self, head_width: int, patch_size: int, prefix_tokens: int = 1, base: float = 100.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def _angles(self, side: Any) -> Tensor:
        cells = side // self.patch_size
        count = cells if isinstance(cells, int) else ops.cast(cells, "float32")
        centres = 2 * (cell_indices(cells) + 0.5) / count - 1
        frequencies = 2 * math.pi * self.base ** -np.arange(0, 1, 4 / self.head_width)
        return ops.outer(centres, constant(frequencies))

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = ops.shape(images)
        quarter = self.head_width // 4
        rows = ops.pad(self._angles(height), ((0, 0), (0, quarter)))[:, None]
        columns = ops.pad(self._angles(width), ((0, 0), (quarter, 0)))[None]
        angles = ops.pad(ops.reshape(rows + columns, (-1, 2 * quarter)), ((self.prefix_tokens, 0), (0, 0)))
        return ops.cast(ops.concatenate([ops.cos(angles), ops.sin(angles)], axis=1)[None], self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        _, height, width, _ = input_shape
        patches = height and width and (height // self.patch_size) * (width // self.patch_size)
        return 1, patches and self.prefix_tokens + patches, self.head_width
