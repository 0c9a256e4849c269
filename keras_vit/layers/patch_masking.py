"""The corruption of masked patch prediction (appendix B.1.2 of the paper)."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import Share
from keras_vit.layers import initializers
from keras_vit.layers.base import Composite
from keras_vit.layers.seeds import Seeds


class PatchMasking(Composite):
    """Corrupts some of each image's patches, and says which.

    Of the selected patches 80% become a learned embedding, 10% become another patch of the image and 10%
    stay.

    Args:
        rate: The share of patches to select, above 0 and below 1.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        patches: `(batch, patches, width)`, with a known number of patches.
        training: Whether to draw anew. Outside training every call makes the same draw.

    Returns:
        The corrupted patches, and `(batch, patches)` flags that are 1 for the selected and 0 for the rest.

    Example:
        ```python
        patches = keras.Input((196, 768))
        corrupted, selected = kv.layers.PatchMasking(0.5)(patches)
        selected  # (None, 196)
        ```
    """

    def __init__(self, rate: Share = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.seed_generator = Seeds()

    def build(self, input_shape: Any) -> None:
        _, patches, width = input_shape
        if patches is None or patches < 2:
            raise ValueError(f"Masking needs a fixed size of two patches or more, not {patches}.")
        self.embedding = self.add_weight(
            name="embedding", shape=(width,), initializer=initializers.normal(0.02)
        )

    def call(self, patches: Any, training: bool = False) -> Any:
        count = patches.shape[1]
        seed = self.seed_generator if training else 0
        draws = keras.random.uniform((ops.shape(patches)[0], count, 3), dtype="float32", seed=seed)
        order, fate, distance = ops.unstack(draws, axis=2)
        # A random permutation, so that every image has the same number selected.
        selected = ops.argsort(order, axis=1) < min(max(round(self.rate * count), 1), count - 1)
        distance = 1 + ops.minimum(ops.cast(distance * (count - 1), "int32"), count - 2)
        others = ops.take_along_axis(patches, ops.mod(ops.arange(count) + distance, count)[..., None], axis=1)
        corrupted = ops.where((fate < 0.8)[..., None], ops.cast(self.embedding, patches.dtype), others)
        changed = ops.logical_and(selected, fate < 0.9)
        return ops.where(changed[..., None], corrupted, patches), ops.cast(selected, patches.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return tuple(input_shape), tuple(input_shape[:2])
