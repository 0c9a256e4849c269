"""The two-layer perceptron of a block."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import (
    Count,
)
from keras_vit.config.vit import Gelu
from keras_vit.layers import backend_ops, initializers
from keras_vit.layers.backend_ops import reshape, shape
from keras_vit.layers.base import Composite
from keras_vit.layers.residual import dropout
from keras_vit.layers.shapes import Shapes, dense_shapes


def shapes(width: int, mlp_width: int, swiglu: bool = False) -> Shapes:
    found = dense_shapes("hidden", width, mlp_width) | dense_shapes("out", mlp_width, width)
    return found | (dense_shapes("gate", width, mlp_width) if swiglu else {})


class Mlp(Composite):
    """The perceptron of a block: dense, GELU, dense.

    Args:
        width: The size of each token.
        mlp_width: The size of the hidden layer.
        gelu: The form of GELU: `"tanh"`, `"exact"`, or CLIP's `"quick"`.
        dropout_rate: The share of hidden values that a call's `keep` drops. The layer draws no mask itself.
        swiglu: Compute `out(SiLU(gate(x)) * hidden(x))` instead, as DINOv2's largest model does.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(..., width)`.
        keep: A boolean dropout mask, `(rows, mlp_width)` with the leading axes of `x` as rows, or `None`.
        training: Whether gradients will be taken. It changes only the speed.

    Returns:
        A tensor of the input's shape.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.Mlp(width=768, mlp_width=3072)(tokens)  # (None, 197, 768)
        ```
    """

    calls_its_parts = True

    def __init__(
        self,
        width: Count,
        mlp_width: Count,
        gelu: Gelu = "tanh",
        dropout_rate: float = 0.0,
        swiglu: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.hidden = self._dense("hidden", mlp_width)
        self.out = self._dense("out", width)
        if swiglu:
            self.gate = self._dense("gate", mlp_width)

    def _dense(self, name: str, units: int) -> keras.layers.Dense:
        kernel, bias = initializers.xavier(), initializers.normal(1e-6)
        return keras.layers.Dense(units, kernel_initializer=kernel, bias_initializer=bias, **self.part(name))

    def build(self, input_shape: Any) -> None:
        self.build_parts((None, self.width), "hidden")
        self.build_parts((None, self.mlp_width), "out")
        self.build_parts((None, self.width), *["gate"] * self.swiglu)

    def call(self, x: Any, keep: Any = None, training: bool = False) -> Any:
        flat = reshape(x, (-1, self.width))
        hidden = backend_ops.project(self.hidden, flat)
        if self.swiglu:
            hidden = ops.silu(backend_ops.project(self.gate, flat)) * hidden
        elif self.gelu == "quick":
            hidden = hidden * ops.sigmoid(1.702 * hidden)
        else:
            hidden = backend_ops.gelu(hidden, self.gelu == "tanh", training)
        hidden = dropout(hidden, self.dropout_rate, keep)
        return reshape(backend_ops.project(self.out, hidden), (-1, *shape(x)[1:]))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
