"""The configs of ResNets, alone or as a hybrid's stem, and of EfficientNets."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from keras_vit._utils.checks import (
    Count,
    Positive,
    Rate,
    check_choice,
)
from keras_vit.config.classifier import ClassifierConfig, TokenLayout
from keras_vit.config.fields import tagged


class ConvNetConfig(ClassifierConfig):
    """What the convolutional families share, and their answers to what `ViTConfig` is asked."""

    has_tokens = has_pre_logits = is_distilled = patches_are_pixels = False
    tokens = TokenLayout((0, 0), 0, 0, 0)
    poolings = "avg", "max"
    joined: ClassVar[None] = None

    @property
    def feature_width(self: Any) -> int:
        """The width of the features that the head reads and `embed` gives."""
        return self.width

    @property
    def head_pooling(self) -> str:
        """How the head pools the last feature map."""
        return "max" if vars(self)["max_pooling"] else "avg"

    def with_pooling(self, pooling: str, pretrained: bool) -> Self:
        """A copy whose head pools in that way."""
        return self.changed(max_pooling=pooling == "max")


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(ConvNetConfig):
    """The architecture of a BiT ResNet, or of the ResNet in front of a hybrid. The default is BiT R50x1.

    In a hybrid only the fields from `units` on count, since the `ViTConfig` sets the input and the head.

    Args:
        image_size: The input's `(height, width)`, or one number for both.
        channels: The input's channels.
        classes: The number of outputs of the head, or 0 for no head.
        multi_label: Score each class on its own with a sigmoid, in place of a softmax.
        head_bias: The initial value of the head's bias.
        dropout_rate: The dropout rate in training.
        drop_path_rate: The rate of stochastic depth at the last block. It rises from 0 at the first.
        regression: The head predicts `classes` numbers, and no activation follows it.
        taps: Pooled outputs of blocks for the head to read, as in `ViTConfig`.
        units: The number of bottleneck units in each stage. Empty leaves only the root, the first convolution
            and its pooling.
        width_factor: Stage `s`, from 0, has inner width `64 * width_factor * 2**s` and outputs four times it.
        root_width: The channels of the root convolution; by default `64 * width_factor`.
        preactivation: `True` gives BiT's units and symmetric padding. `False` gives the hybrids' units and
            SAME padding.
        groups: The number of groups in each group normalisation.
        norm_epsilon: The epsilon of group normalisation.
        kernel_epsilon: The epsilon of weight standardisation.
        kernel_epsilon_on_variance: Add that epsilon to the variance, in place of the standard deviation.
        pool_pads_with_zeros: BiT only. The root's pooling sees a border of zeros, as in Google's code.
            big_vision's ignores the border.
        max_pooling: The head reads each channel's maximum in place of its mean.

    Example:

    ```python
    model = kv.BiT(kv.ResNetConfig(units=(2, 2, 2, 2), classes=10))
    ```
    """

    family: ClassVar[str] = "resnet"
    noun: ClassVar[str] = "a BiT ResNet"

    units: tuple[Count, ...] = tagged((3, 4, 6, 3), "structure")
    width_factor: Positive = tagged(1, "structure")
    root_width: Count | None = tagged(None, "structure")
    preactivation: bool = tagged(True, "structure")
    groups: Count = tagged(32, "option")
    norm_epsilon: Positive = tagged(1e-5, "numerics")
    kernel_epsilon: Positive = tagged(1e-10, "numerics")
    kernel_epsilon_on_variance: bool = tagged(True, "numerics")
    pool_pads_with_zeros: bool = tagged(True, "numerics")
    max_pooling: bool = tagged(False, "option")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root_width == self.inner_width(0):
            object.__setattr__(self, "root_width", None)
        for width in (self.root_channels, self.inner_width(0)):
            if not width or width % self.groups:
                raise ValueError(
                    f"groups={self.groups} does not divide a layer of {width} channels; "
                    "change groups, width_factor or root_width."
                )

    @property
    def resnet(self) -> ResNetConfig:
        """The ResNet in the model, which is all of it."""
        return self

    @property
    def depth(self) -> int:
        """The number of units in all stages."""
        return sum(self.units)

    def ending_at(self, block: str) -> Self:
        """A copy without the units behind that one."""
        stage, unit = map(int, block.split("_")[1::2])
        return self.changed(units=(*self.units[:stage], unit + 1))

    def inner_width(self, stage: int) -> int:
        """The channels inside the units of `stage`, which counts from 0."""
        return int(64 * self.width_factor) * 2**stage

    @property
    def root_channels(self) -> int:
        """The channels of the root convolution."""
        return self.root_width or self.inner_width(0)

    @property
    def width(self) -> int:
        """Channels of the last feature map."""
        return 4 * self.inner_width(len(self.units) - 1) if self.units else self.root_channels

    @property
    def stride(self) -> int:
        """Image pixels per cell of the last feature map."""
        return 4 * 2 ** max(len(self.units) - 1, 0)


def rounded_width(width: float) -> int:
    """How timm and transformers round a scaled width: to a multiple of 8, losing at most a tenth."""
    rounded = max(8, int(min(width, 2**48) + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * width)


# EfficientNet-B0's stages: blocks, width, kernel size, stride and expansion.
_B0 = (
    *((1, 16, 3, 1, 1), (2, 24, 3, 2, 6), (2, 40, 5, 2, 6), (3, 80, 3, 2, 6)),
    *((3, 112, 5, 1, 6), (4, 192, 5, 2, 6), (1, 320, 3, 1, 6)),
)


@dataclass(frozen=True, kw_only=True)
class EfficientNetConfig(ConvNetConfig):
    """The architecture of an EfficientNet. The default is B0 with the numerics of Google's code.

    Args:
        image_size: The input's `(height, width)`, or one number for both.
        channels: The input's channels.
        classes: The number of outputs of the head, or 0 for no head.
        multi_label: Score each class on its own with a sigmoid, in place of a softmax.
        head_bias: The initial value of the head's bias.
        dropout_rate: The dropout rate in training.
        drop_path_rate: The rate of stochastic depth at the last block. It rises from 0 at the first.
        regression: The head predicts `classes` numbers, and no activation follows it.
        taps: Pooled outputs of blocks for the head to read, as in `ViTConfig`.
        width_factor: Multiplies B0's channels.
        depth_factor: Multiplies the number of blocks in each of B0's stages.
        stages: How many of the seven stages to keep, counted from the first.
        max_pooling: The head reads each channel's maximum in place of its mean.
        even_padding: Pad all sides alike, as timm's own weights need, in place of TensorFlow's SAME.
        norm_epsilon: The epsilon of batch normalisation.
        norm_momentum: The share of batch normalisation's stored statistics that each training batch keeps.
        frozen_statistics: Train with the stored statistics, and leave them as they are.

    Example:

    ```python
    model = kv.EfficientNet(kv.EfficientNetConfig(width_factor=0.5, stages=5, image_size=64, classes=10))
    ```
    """

    family: ClassVar[str] = "efficientnet"
    noun: ClassVar[str] = "an EfficientNet"
    resnet: ClassVar[None] = None

    width_factor: Positive = tagged(1.0, "structure")
    depth_factor: Positive = tagged(1.0, "structure")
    stages: Count = tagged(len(_B0), "structure")
    max_pooling: bool = tagged(False, "option")
    even_padding: bool = tagged(False, "numerics")
    norm_epsilon: Positive = tagged(1e-3, "numerics")
    norm_momentum: Rate = tagged(0.9, "training")
    frozen_statistics: bool = tagged(False, "training")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("stages", self.stages, tuple(range(1, len(_B0) + 1)))

    def ending_at(self, block: str) -> Self:
        """A copy without the stages behind that block's."""
        return self.changed(stages=int(block.split("_")[1]) + 1)

    @property
    def layout(self) -> list[tuple[int, ...]]:
        """Each stage's blocks, width, kernel size, stride and expansion."""
        return [
            (math.ceil(count * self.depth_factor), rounded_width(width * self.width_factor), *rest)
            for count, width, *rest in _B0[: self.stages]
        ]

    @property
    def depth(self) -> int:
        """The number of blocks in all stages."""
        return sum(stage[0] for stage in self.layout)

    @property
    def stem_width(self) -> int:
        """The channels of the first convolution."""
        return rounded_width(32 * self.width_factor)

    @property
    def width(self) -> int:
        """Channels of the last feature map."""
        return rounded_width(1280 * self.width_factor)

    @property
    def stride(self) -> int:
        """Image pixels per cell of the last feature map."""
        return 2 * math.prod(stage[3] for stage in self.layout)


def hybrid_stem(units: tuple[int, ...], **overrides: Any) -> ResNetConfig:
    """Make the config of the ResNet in front of a hybrid ViT, with the numerics of Google's code.

    Args:
        units: The number of bottleneck units in each stage. `(3, 4, 9)` is R50 at stride 16.
        **overrides: Other fields of `ResNetConfig`, such as `width_factor`.

    Returns:
        A `ResNetConfig` for the `stem` of a `ViTConfig`.

    Example:

    ```python
    model = kv.VisionTransformer(kv.ViTConfig(patch_size=1, stem=kv.hybrid_stem((3, 4, 9))))
    ```
    """
    google: dict[str, Any] = dict(norm_epsilon=1e-6, kernel_epsilon=1e-5, kernel_epsilon_on_variance=False)
    return ResNetConfig(units=units, preactivation=False, **(google | overrides))
