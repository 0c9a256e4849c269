"""EfficientNet's layers (Tan and Le, 2019). Both take and give `(batch, height, width, channels)`."""

from __future__ import annotations

import functools
import math
from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import Rate
from keras_vit._utils.tensors import Tensor
from keras_vit.layers import backend_ops, initializers
from keras_vit.layers.base import Composite
from keras_vit.layers.batch_norm import STATISTICS, BatchNorm
from keras_vit.layers.lora import LowRank
from keras_vit.layers.residual import Masks, ResidualBlock, dropout
from keras_vit.layers.resnet import strided_shape
from keras_vit.layers.shapes import Shapes, dense_shapes, nested, norm_shapes


def conv_shapes(size: int, inputs: int, filters: int) -> Shapes:
    statistics: Shapes = {f"norm/{name}": (filters,) for name in STATISTICS}
    return {"kernel": (size, size, inputs, filters)} | norm_shapes("norm", filters) | statistics


class ConvNorm(Composite):
    """A convolution without bias, batch norm and SiLU: EfficientNet's stem, its top and its blocks' parts.

    Args:
        filters: Output channels.
        kernel_size: The side of the filters.
        stride: Each side of the output is the input's divided by this, rounded up.
        depthwise: Filter each channel on its own; `filters` must equal the input's channels.
        activate: End with SiLU.
        even_padding: Pad all sides alike, as PyTorch does, and not as TensorFlow's `"same"` does.
        norm_epsilon: What batch norm adds to the variance.
        norm_momentum: The share of batch norm's statistics that a training step keeps.
        frozen_statistics: Use the stored statistics in training too, and leave them unchanged.
        lora_rank: The rank of an adapter on the kernel; 0 adds none.
        lora_scale: The factor on the adapter's output.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Returns:
        From a call, `(batch, height / stride, width / stride, filters)`.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        kv.layers.ConvNorm(32, 3, stride=2)(images)  # (None, 112, 112, 32)
        ```
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        depthwise: bool = False,
        activate: bool = True,
        even_padding: bool = False,
        norm_epsilon: float = 1e-3,
        norm_momentum: float = 0.9,
        frozen_statistics: bool = False,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.norm = BatchNorm(
            frozen_statistics, epsilon=norm_epsilon, momentum=norm_momentum, **self.part("norm")
        )
        self.lora = LowRank(filters, lora_rank, lora_scale, **self.part("lora")) if lora_rank else None

    def build(self, input_shape: Any) -> None:
        shape = (self.kernel_size, self.kernel_size, 1 if self.depthwise else input_shape[-1], self.filters)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer=initializers.lecun())
        self.norm.build((None, None, None, self.filters))
        if self.lora is not None:
            self.lora.build((None, math.prod(shape[:3])))

    def _padded(self, x: Tensor) -> Tensor:
        if not (half := self.kernel_size // 2):
            return x
        # TensorFlow's SAME pads less in front where the stride would leave the last pixels unread.
        unread = [0 if self.even_padding else (side - 1) % self.stride for side in ops.shape(x)[1:3]]
        rows, columns = ((half - (n + 1) // 2, half - n // 2) for n in unread)
        return ops.pad(x, ((0, 0), rows, columns, (0, 0)))

    def transform(self, x: Tensor, training: bool) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `norm.update` takes. It changes no variable."""
        kernel = ops.cast(self.kernel, x.dtype)
        if self.lora is not None:
            kernel = kernel + ops.reshape(ops.cast(self.lora.delta(), x.dtype), kernel.shape)
        if self.depthwise:
            x = _depthwise(self._padded(x), kernel, self.stride)
        else:
            x = ops.conv(self._padded(x), kernel, self.stride, "valid", "channels_last")
        x, moments = self.norm.normalize(x, training)
        return ops.silu(x) if self.activate else x, moments

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        y, moments = self.transform(x, training)
        self.norm.update(moments)
        return y

    def compute_output_shape(self, input_shape: Any) -> Any:
        return strided_shape(input_shape, self.stride, self.filters)


def _depthwise(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Without padding, by a kernel of `(size, size, 1, channels)`."""
    if backend_ops.on_cpu("jax"):
        import jax

        # On a CPU, XLA runs a sum of shifted copies ten times as fast as its grouped convolution.
        size, (count, height, width, channels) = kernel.shape[0], x.shape
        return sum(
            jax.lax.slice(
                x,
                (0, i, j, 0),
                (count, height - size + i + 1, width - size + j + 1, channels),
                (1, stride, stride, 1),
            ).astype("float32")
            * kernel[i, j, 0]
            for i in range(size)
            for j in range(size)
        )
    return ops.depthwise_conv(x, ops.transpose(kernel, (0, 1, 3, 2)), stride, "valid", "channels_last")


def block_shapes(given: int, width: int, kernel_size: int, expansion: int) -> Shapes:
    inner = given * expansion
    return (
        (nested("expand", conv_shapes(1, given, inner)) if expansion > 1 else {})
        | nested("depthwise", conv_shapes(kernel_size, 1, inner))
        | dense_shapes("squeeze", inner, given // 4)
        | dense_shapes("excite", given // 4, inner)
        | nested("project", conv_shapes(1, inner, width))
    )


class MBConv(ResidualBlock):
    """An inverted bottleneck: expand, filter each channel, squeeze and excite, project.

    The input is added to the result if the two have one shape.

    Args:
        input_width: Input channels.
        width: Output channels.
        kernel_size: The side of the depthwise convolution's filters.
        stride: The depthwise convolution's stride.
        expansion: The inner width is this times `input_width`; at 1 there is no first convolution.
        even_padding: Pad all sides alike, as PyTorch does, and not as TensorFlow's `"same"` does.
        norm_epsilon: What batch norm adds to the variance.
        norm_momentum: The share of batch norm's statistics that a training step keeps.
        frozen_statistics: Use the stored statistics in training too, and leave them unchanged.
        drop_path_rate: The chance that training skips the block for an image, if it has a shortcut.
        lora_rank: The rank of adapters on the 1x1 convolutions; 0 adds none.
        lora_scale: The factor on the adapters' outputs.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Returns:
        From a call, a map of `width` channels whose sides are the input's divided by `stride`.

    Example:
        ```python
        maps = keras.Input((112, 112, 16))
        kv.layers.MBConv(16, 24, stride=2)(maps)  # (None, 56, 56, 24)
        ```
    """

    def __init__(
        self,
        input_width: int,
        width: int,
        kernel_size: int = 3,
        stride: int = 1,
        expansion: int = 6,
        *,
        even_padding: bool = False,
        norm_epsilon: float = 1e-3,
        norm_momentum: float = 0.9,
        frozen_statistics: bool = False,
        drop_path_rate: Rate = 0.0,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self._has_shortcut = stride == 1 and input_width == width
        conv = functools.partial(
            ConvNorm,
            even_padding=even_padding,
            norm_epsilon=norm_epsilon,
            norm_momentum=norm_momentum,
            frozen_statistics=frozen_statistics,
        )
        dense = functools.partial(keras.layers.Dense, kernel_initializer=initializers.lecun())
        lora: dict[str, Any] = {"lora_rank": lora_rank, "lora_scale": lora_scale}
        inner = input_width * expansion
        if expansion > 1:
            self.expand = conv(inner, **lora, **self.part("expand"))
        self.depthwise = conv(inner, kernel_size, stride, depthwise=True, **self.part("depthwise"))
        self.squeeze = dense(input_width // 4, "silu", **self.part("squeeze"))
        self.excite = dense(inner, "sigmoid", **self.part("excite"))
        self.project = conv(width, activate=False, **lora, **self.part("project"))
        self.use_rates(drop_path_rate)

    def build(self, input_shape: Any) -> None:
        inner = self.depthwise.filters
        if self.expansion > 1:
            self.expand.build(input_shape)
        self.depthwise.build((None, None, None, inner))
        self.squeeze.build((None, inner))
        self.excite.build((None, self.squeeze.units))
        self.project.build((None, None, None, inner))

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        return {"path": (self.drop_path_rate * self._has_shortcut, (input_shape[0], 1, 1, 1))}

    def transform(self, x: Tensor, masks: Masks, batch_statistics: bool = False) -> Any:
        """The output, and the statistics of each part that used the batch's."""
        y, moments = x, {}
        if self.expansion > 1:
            y, moments["expand"] = self.expand.transform(y, batch_statistics)
        y, moments["depthwise"] = self.depthwise.transform(y, batch_statistics)
        y = y * self.excite(self.squeeze(ops.mean(y, axis=(1, 2))))[:, None, None]
        y, moments["project"] = self.project.transform(y, batch_statistics)
        return x + dropout(y, self.drop_path_rate, masks.get("path")) if self._has_shortcut else y, moments

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        # Stored out here, so that a block that is recomputed does not count its batch twice.
        y, moments = self.run(x, training, batch_statistics=bool(training))
        for part, values in moments.items():
            getattr(self, part).norm.update(values)
        return y

    def compute_output_shape(self, input_shape: Any) -> Any:
        return strided_shape(input_shape, self.stride, self.width)
