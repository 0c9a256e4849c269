"""The ResNet layers of BiT (pre-activation) and of the hybrids' stem (post-activation).

All take and give `(batch, height, width, channels)`. The hybrids pad as TensorFlow's SAME does on even
sizes, one pixel less before than after when striding; BiT pads evenly.
"""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import Rate
from keras_vit.layers import initializers
from keras_vit.layers.base import Composite
from keras_vit.layers.lora import LowRank
from keras_vit.layers.residual import Masks, ResidualBlock, dropout
from keras_vit.layers.shapes import Shapes, norm_shapes


def _pad(x: Any, before: int, after: int, value: float = 0.0) -> Any:
    return (
        ops.pad(x, ((0, 0), (before, after), (before, after), (0, 0)), constant_values=value) if after else x
    )


def _max_pool(x: Any) -> Any:
    """Windows of 3x3 at a stride of 2, without padding."""
    if keras.backend.backend() != "jax":
        return ops.max_pool(x, 3, 2, "valid", "channels_last")
    # JAX's ONNX converter turns a pool with channels last into one that cannot run.
    x = ops.maximum(ops.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return ops.maximum(ops.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])


def strided_shape(shape: Any, stride: int, channels: int) -> Any:
    return shape[0], *(None if side is None else math.ceil(side / stride) for side in shape[1:3]), channels


class StandardizedConv(Composite):
    """A convolution without bias whose filters are brought to mean 0 and variance 1 in every call.

    Args:
        filters: The number of output channels.
        kernel_size: The side of a filter; odd.
        stride: The step between outputs.
        even_padding: Pad both sides alike, as BiT does; or else as TensorFlow's SAME does on even sizes.
        epsilon: Keeps the standardisation from dividing by zero.
        epsilon_on_variance: Add it to the variance, or else to the deviation.
        lora_rank: The rank of a `LowRank` adapter on the kernel; 0 for none.
        lora_scale: The factor on that adapter.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(batch, height, width, channels)`.

    Returns:
        `(batch, height / stride, width / stride, filters)`, with the sides rounded up.

    Example:
        ```python
        maps = keras.Input((56, 56, 64))
        kv.layers.StandardizedConv(filters=128, kernel_size=3, stride=2)(maps)  # (None, 28, 28, 128)
        ```
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        stride: int = 1,
        *,
        even_padding: bool = True,
        epsilon: float = 1e-10,
        epsilon_on_variance: bool = True,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.lora = LowRank(filters, lora_rank, lora_scale, **self.part("lora")) if lora_rank else None

    def build(self, input_shape: Any) -> None:
        shape = (self.kernel_size, self.kernel_size, input_shape[-1], self.filters)
        # The epsilon is below what half precision can hold.
        self.kernel = self.add_weight(
            name="kernel", shape=shape, initializer=initializers.lecun(), autocast=False
        )
        if self.lora is not None:
            self.lora.build((None, math.prod(shape[:3])))

    def standardized_kernel(self) -> Any:
        kernel = ops.cast(self.kernel, "float32")
        if self.lora is not None:
            kernel = kernel + ops.reshape(self.lora.delta(), kernel.shape)
        kernel = kernel - ops.mean(kernel, axis=(0, 1, 2))
        variance = ops.mean(ops.square(kernel), axis=(0, 1, 2))
        if self.epsilon_on_variance:
            return kernel / ops.sqrt(variance + self.epsilon)
        return kernel / (ops.sqrt(variance) + self.epsilon)

    def call(self, x: Any) -> Any:
        after = self.kernel_size // 2
        x = _pad(x, after if self.even_padding else max(after - self.stride + 1, 0), after)
        return ops.conv(
            x, ops.cast(self.standardized_kernel(), x.dtype), self.stride, "valid", "channels_last"
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return strided_shape(input_shape, self.stride, self.filters)


class _ResNetParts(Composite):
    """The settings and sublayers that the root and the units have in common."""

    def _conv(self, name: str, filters: int, size: int, stride: int = 1, **lora: Any) -> StandardizedConv:
        return StandardizedConv(
            filters,
            size,
            stride,
            even_padding=self.preactivation,
            epsilon=self.kernel_epsilon,
            epsilon_on_variance=self.kernel_epsilon_on_variance,
            **lora,
            **self.part(name),
        )

    def _norm(self, name: str, scale: str = "ones") -> keras.layers.GroupNormalization:
        return keras.layers.GroupNormalization(
            self.groups, epsilon=self.norm_epsilon, gamma_initializer=scale, **self.part(name)
        )


class ResNetRoot(_ResNetParts):
    """A ResNet's first layers: a 7x7 convolution and a 3x3 max-pool, each of stride 2.

    Args:
        width: The number of output channels.
        preactivation: BiT's root, or else a hybrid's, which has a norm and ReLU before the pool.
        groups: The number of groups in each group norm.
        norm_epsilon: Added to the variance in each norm.
        kernel_epsilon: The `epsilon` of each `StandardizedConv`.
        kernel_epsilon_on_variance: Its `epsilon_on_variance`.
        pool_pads_with_zeros: BiT only. Google's pool sees a border of zeros; big_vision's ignores it.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        images: `(batch, height, width, channels)`.

    Returns:
        A feature map of `width` channels, with a quarter of the images' height and width.

    Example:
        ```python
        images = keras.Input((224, 224, 3))
        kv.layers.ResNetRoot(width=64)(images)  # (None, 56, 56, 64)
        ```
    """

    def __init__(
        self,
        width: int,
        *,
        preactivation: bool = True,
        groups: int = 32,
        norm_epsilon: float = 1e-5,
        kernel_epsilon: float = 1e-10,
        kernel_epsilon_on_variance: bool = True,
        pool_pads_with_zeros: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.conv = self._conv("conv", width, 7, 2)
        if not preactivation:
            self.norm = self._norm("norm")

    def build(self, input_shape: Any) -> None:
        self.conv.build(input_shape)
        if not self.preactivation:
            self.norm.build((None, None, None, self.width))

    def call(self, images: Any) -> Any:
        x = self.conv(images)
        if self.preactivation:
            x = _pad(x, 1, 1, 0.0 if self.pool_pads_with_zeros else -math.inf)
        else:
            x = _pad(ops.relu(self.norm(x)), 0, 1)
        return _max_pool(x)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return strided_shape(input_shape, 4, self.width)


def unit_shapes(given: int, width: int, project: bool, preactivation: bool) -> Shapes:
    found: Shapes = {}
    for index, kernel in enumerate([(1, 1, given, width), (3, 3, width, width), (1, 1, width, 4 * width)], 1):
        found[f"conv{index}/kernel"] = kernel
        found |= norm_shapes(f"norm{index}", kernel[2] if preactivation else kernel[3])
    if project:
        found["projection/kernel"] = (1, 1, given, 4 * width)
        found |= {} if preactivation else norm_shapes("projection_norm", 4 * width)
    return found


class ResNetUnit(_ResNetParts, ResidualBlock):
    """A bottleneck unit: 1x1, 3x3 and 1x1 convolutions, plus a shortcut.

    Args:
        width: The filters of the first two convolutions; the third has `4 * width`.
        stride: That of the 3x3 convolution and of the shortcut.
        project: Make the shortcut a convolution, as a unit must that changes its input's shape.
        preactivation: Norm and ReLU come before each convolution, as in BiT, or after it, as in a hybrid.
        groups: The number of groups in each group norm.
        norm_epsilon: Added to the variance in each norm.
        kernel_epsilon: The `epsilon` of each `StandardizedConv`.
        kernel_epsilon_on_variance: Its `epsilon_on_variance`.
        drop_path_rate: The chance that a sample takes only the shortcut (stochastic depth).
        lora_rank: The rank of `LowRank` adapters on the three convolutions; 0 for none.
        lora_scale: The factor on the adapters' output.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(batch, height, width, channels)`.
        training: Whether to apply stochastic depth.

    Returns:
        A feature map of `4 * width` channels, with the input's sides divided by `stride` and rounded up.

    Example:
        ```python
        maps = keras.Input((56, 56, 64))
        kv.layers.ResNetUnit(width=64, project=True)(maps)  # (None, 56, 56, 256)
        ```
    """

    calls_its_parts = True

    def __init__(
        self,
        width: int,
        *,
        stride: int = 1,
        project: bool = False,
        preactivation: bool = True,
        groups: int = 32,
        norm_epsilon: float = 1e-5,
        kernel_epsilon: float = 1e-10,
        kernel_epsilon_on_variance: bool = True,
        drop_path_rate: Rate = 0.0,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        lora: dict[str, Any] = {"lora_rank": lora_rank, "lora_scale": lora_scale}
        self.conv1, self.norm1 = self._conv("conv1", width, 1, **lora), self._norm("norm1")
        self.conv2, self.norm2 = self._conv("conv2", width, 3, stride, **lora), self._norm("norm2")
        self.conv3 = self._conv("conv3", 4 * width, 1, **lora)
        # A post-activation unit starts as its shortcut.
        self.norm3 = self._norm("norm3", "ones" if preactivation else "zeros")
        if project:
            self.projection = self._conv("projection", 4 * width, 1, stride)
            if not preactivation:
                self.projection_norm = self._norm("projection_norm")
        self.use_rates(drop_path_rate)

    def build(self, input_shape: Any) -> None:
        for path, shape in unit_shapes(input_shape[-1], self.width, self.project, self.preactivation).items():
            if not path.endswith("beta"):
                channels = shape[2] if path.endswith("kernel") else shape[0]
                getattr(self, path.partition("/")[0]).build((None, None, None, channels))

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        return {"path": (self.drop_path_rate, (input_shape[0], 1, 1, 1))}

    def transform(self, x: Any, masks: Masks) -> Any:
        def drop(branch: Any) -> Any:
            return dropout(branch, self.drop_path_rate, masks.get("path"))

        if self.preactivation:
            y = ops.relu(self.norm1(x))
            shortcut = self.projection(y) if self.project else x
            y = ops.relu(self.norm2(self.conv1(y)))
            y = ops.relu(self.norm3(self.conv2(y)))
            return shortcut + drop(self.conv3(y))
        shortcut = self.projection_norm(self.projection(x)) if self.project else x
        y = ops.relu(self.norm1(self.conv1(x)))
        y = ops.relu(self.norm2(self.conv2(y)))
        return ops.relu(shortcut + drop(self.norm3(self.conv3(y))))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return strided_shape(input_shape, self.stride, 4 * self.width)
