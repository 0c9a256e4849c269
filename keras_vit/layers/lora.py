"""Low-rank adapters (Hu et al., 2021).

Keras's `enable_lora` computes the full kernel's gradient, and saves the adapters merged and zeroed, after
which they cannot train. These are ordinary weights.
"""

from __future__ import annotations

from typing import Any

from keras import ops

from keras_vit._utils.checks import Count
from keras_vit.layers.base import Composite
from keras_vit.layers.initializers import Draw


class LowRank(Composite):
    """A LoRA adapter, `scale * x @ down @ up`, to add to a frozen layer's output.

    Args:
        units: The number of outputs.
        rank: The inner size: `down` is `(inputs, rank)` and `up` is `(rank, units)`.
        scale: The factor on the output.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(rows, inputs)`.

    Returns:
        `(rows, units)`, which is zero until the adapter is trained.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.LowRank(units=768, rank=8)(features)  # (None, 768)
        ```
    """

    def __init__(self, units: Count, rank: Count, scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def build(self, input_shape: Any) -> None:
        # No checkpoint holds a new adapter, and one that is zero on both sides cannot train.
        initializer = Draw("lecun", even_if_blank=True)
        self.down = self.add_weight(name="down", shape=(input_shape[-1], self.rank), initializer=initializer)
        self.up = self.add_weight(name="up", shape=(self.rank, self.units), initializer="zeros")

    def call(self, x: Any) -> Any:
        return ops.matmul(ops.matmul(x, self.down) * self.scale, self.up)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    def delta(self) -> Any:
        """What the adapter adds to a kernel: `(inputs, units)`."""
        return ops.matmul(ops.cast(self.down, "float32"), ops.cast(self.up, "float32")) * self.scale
