"""The configs that describe a model's architecture, and the table of named variants.

Field names are stored in `.keras` files: never rename one, and declare a new one with `added`.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from keras_vit.checks import (
    check_choice,
    check_divisible,
    check_positive,
    check_rate,
    height_and_width,
    whole_number,
)
from keras_vit.fields import added, names_with_role, tagged

Pooling = Literal["token", "avg", "map", "max", "first", "token_avg"]
Positions = Literal["learned", "learned_2d", "sincos2d", "none", "rope", "sincos1d"]
PositionResize = Literal["aligned_bilinear", "bilinear", "bicubic", "bicubic_antialias", "aligned_bicubic"]
Gelu = Literal["tanh", "exact", "quick"]
TokenKind = Literal["performer", "transformer"]
T2T_PATCH_SIZES = (4, 8, 16)
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "area"]
# Among a config's `taps`: what the head reads in a model that has none.
OWN_FEATURES = "pre_logits"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a photo is resized, cropped and rescaled for a model. The size comes from the model's config.

    The photo is resized to `floor(size / crop_fraction)` and then cropped at its centre. The model itself
    computes `(pixels / 255 - mean) / std`.

    Args:
        mean: One value for each channel, on a scale of 0 to 1.
        std: One standard deviation for each channel, on the same scale.
        keep_aspect: Resize the short side and keep the photo's proportions, in place of squashing it.
        crop_fraction: The share of the resized side that the crop keeps.
        interpolation: `"nearest"`, `"bilinear"`, `"bicubic"`, `"lanczos"` or `"area"`.
        antialias: Smooth a photo as it is made smaller.
        round_crop_offset: Round the crop's offset to the nearest pixel, as timm does, in place of down.
        round_long_side: Round the resized long side to the nearest pixel, as big_vision does, in place of
            down.
        pixel_max: The value that is white in files of more than 8 bits, such as 4095 for 12-bit pictures.

    Example:

    ```python
    preprocessing = kv.Preprocessing(keep_aspect=True, crop_fraction=0.875, interpolation="bicubic")
    model = kv.VisionTransformer(kv.ViTConfig(depth=4), preprocessing=preprocessing)
    ```
    """

    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    keep_aspect: bool = False
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    round_crop_offset: bool = False
    round_long_side: bool = added(False)
    pixel_max: int | None = added(None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        if not self.mean or len(self.mean) != len(self.std):
            raise ValueError(f"mean={self.mean} and std={self.std} need one value per channel each.")
        for deviation in self.std:
            check_positive("std", deviation)
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction={self.crop_fraction!r} must be above 0 and at most 1.")
        check_choice("interpolation", self.interpolation, get_args(Interpolation))
        if self.pixel_max is not None:
            object.__setattr__(self, "pixel_max", whole_number("pixel_max", self.pixel_max))

    def for_channels(self, channels: int) -> Preprocessing:
        """The same rule for another channel count; new channels take the average statistics."""
        if channels == len(self.mean):
            return self

        def fit(values: tuple[float, ...]) -> tuple[float, ...]:
            kept = values if channels > len(values) else ()
            return kept + (sum(values) / len(values),) * (channels - len(kept))

        return dataclasses.replace(self, mean=fit(self.mean), std=fit(self.std))


@dataclass(frozen=True, kw_only=True)
class _ClassifierConfig:
    """The input, head and regularisation that every family has. `ViTConfig` describes these fields."""

    image_size: tuple[int, int] = tagged((224, 224), "task")
    channels: int = tagged(3, "task")
    classes: int = tagged(1000, "task")
    multi_label: bool = tagged(False, "task")
    head_bias: float = tagged(0.0, "task")
    dropout_rate: float = tagged(0.0, "training")
    drop_path_rate: float = tagged(0.0, "training")
    regression: bool = added(False, "task")
    taps: tuple[str, ...] = added((), "option")

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", height_and_width("image_size", self.image_size))
        self._make_whole("channels")
        self._make_whole("classes", minimum=0)
        check_rate("dropout_rate", self.dropout_rate)
        check_rate("drop_path_rate", self.drop_path_rate)
        object.__setattr__(self, "taps", tuple(self.taps))
        for tap in self.taps[: -1 if OWN_FEATURES in self.taps[-1:] else None]:
            check_choice(f"The pooling of the tap {tap!r}", tap.partition("/")[2], ("token", "avg", "max"))
        if not self.classes:
            object.__setattr__(self, "regression", False)
        if self.regression and self.multi_label:
            raise ValueError("regression=True and multi_label=True are different kinds of head; choose one.")

    def _make_whole(self, *names: str, minimum: int = 1) -> None:
        # NumPy integers would not survive JSON.
        for name in names:
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(_ClassifierConfig):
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

    units: tuple[int, ...] = tagged((3, 4, 6, 3), "structure")
    width_factor: float = tagged(1, "structure")
    root_width: int | None = tagged(None, "structure")
    preactivation: bool = tagged(True, "structure")
    groups: int = tagged(32, "option")
    norm_epsilon: float = tagged(1e-5, "numerics")
    kernel_epsilon: float = tagged(1e-10, "numerics")
    kernel_epsilon_on_variance: bool = tagged(True, "numerics")
    pool_pads_with_zeros: bool = tagged(True, "numerics")
    max_pooling: bool = added(False, "option")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "units", tuple(whole_number("units", count) for count in self.units))
        self._make_whole("groups")
        for name in ("width_factor", "norm_epsilon", "kernel_epsilon"):
            check_positive(name, getattr(self, name))
        if self.root_width == self.inner_width(0):
            object.__setattr__(self, "root_width", None)
        if self.root_width is not None:
            self._make_whole("root_width")
        for width in (self.root_channels, self.inner_width(0)):
            if not width or width % self.groups:
                raise ValueError(
                    f"groups={self.groups} does not divide a layer of {width} channels; "
                    "change groups, width_factor or root_width."
                )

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
    def feature_width(self) -> int:
        """The width of the features that the head reads and `embed` gives."""
        return self.width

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
class EfficientNetConfig(_ClassifierConfig):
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

    width_factor: float = tagged(1.0, "structure")
    depth_factor: float = tagged(1.0, "structure")
    stages: int = tagged(len(_B0), "structure")
    max_pooling: bool = tagged(False, "option")
    even_padding: bool = tagged(False, "numerics")
    norm_epsilon: float = tagged(1e-3, "numerics")
    norm_momentum: float = tagged(0.9, "training")
    frozen_statistics: bool = tagged(False, "training")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._make_whole("stages")
        check_choice("stages", self.stages, tuple(range(1, len(_B0) + 1)))
        check_rate("norm_momentum", self.norm_momentum)
        for name in ("width_factor", "depth_factor", "norm_epsilon"):
            check_positive(name, getattr(self, name))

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
    def feature_width(self) -> int:
        """The width of the features that the head reads and `embed` gives."""
        return self.width

    @property
    def stride(self) -> int:
        """Image pixels per cell of the last feature map."""
        return 2 * math.prod(stage[3] for stage in self.layout)


@dataclass(frozen=True)
class TokenLayout:
    """The order of a ViT's tokens: the class token, the distillation token, registers, patches row by row.

    Attributes:
        prefix: Tokens in front of the patches.
        positioned: Those of them that have a row in a learned position table: all but the registers.
        read: Leading tokens that the head reads; 0 if it pools the patches.
    """

    grid: tuple[int, int]
    prefix: int
    positioned: int
    read: int

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def count(self) -> int:
        return self.prefix + self.patches


@dataclass(frozen=True, kw_only=True)
class ViTConfig(_ClassifierConfig):
    """The architecture of a Vision Transformer. The default is B/16 with the numerics of Google's code.

    Args:
        image_size: The input's `(height, width)`, or one number for both.
        channels: The input's channels.
        classes: The number of outputs of the head, or 0 for no head.
        multi_label: Score each class on its own with a sigmoid, in place of a softmax.
        head_bias: The initial value of the head's bias.
        dropout_rate: The dropout rate in training.
        drop_path_rate: The rate of stochastic depth at the last block. It rises from 0 at the first.
        regression: The head predicts `classes` numbers, and no activation follows it.
        taps: Outputs of blocks for the head to read, standardised and side by side. Each is a block's name
            with `"token"`, `"avg"` or `"max"`, such as `"block_5/avg"`, in the blocks' order. The last may be
            `"pre_logits"`, the usual features.
        patch_size: The side of a patch, in pixels or, in a hybrid, in cells of the stem's output.
        width: The size of each token's vector.
        depth: The number of transformer blocks.
        heads: The number of attention heads. It must divide `width`.
        mlp_width: The hidden size of each block's MLP.
        stem: The ResNet in front of a hybrid, from `hybrid_stem`.
        stem_output: The rows, columns and channels that your own stem gives. `VisionTransformer` sets it.
        pooling: What the head reads: the class `"token"`, the `"avg"` or `"max"` of the patches, attention
            pooling (`"map"`), the `"first"` patch, or the class token beside the mean (`"token_avg"`).
        class_token: Whether there is a class token. By default there is one only if the pooling reads it.
        norm_after_pooling: Put the final layer norm after average or max pooling, as timm does.
        distillation_token: Add DeiT's second token and second head.
        pre_logits: Put a dense layer and a tanh before the head, as the paper does in pre-training.
        qkv_bias: Give the query, key and value projections a bias.
        positions: The position embedding: `"learned"`, `"learned_2d"` (a table for rows and one for columns),
            the fixed `"sincos2d"` or `"sincos1d"`, rotary (`"rope"`), or `"none"`.
        position_resize: How learned positions are resized for another image size: `"aligned_bilinear"`
            (Google), `"bicubic"` (transformers), `"bicubic_antialias"` (timm), `"aligned_bicubic"`
            (torchvision) or `"bilinear"`.
        gelu: The form of the activation: the `"tanh"` approximation, `"exact"`, or CLIP's `"quick"`.
        norm_epsilon: The epsilon of the layer norms.
        attention_dropout_rate: The dropout rate of the attention weights.
        patch_dropout_rate: The share of patches left out in training, unless the output is every patch.
        layer_scale: The initial value of a learned factor on each branch of a block; `None` for no factor.
        drop_edge: Accept any size, and ignore the pixels to the right of and below the last whole patches.
        registers: The number of learned tokens after the class token that have no position and that no head
            reads.
        embedding_norm: Put a layer norm before the first block, as CLIP does.
        swiglu: Make the MLP `out(SiLU(gate(x)) * hidden(x))`.
        projection_width: The outputs of a dense layer without bias that follows the pooling, as in CLIP.
        normalize_features: Scale the head's input to length 1, as a zero-shot head needs.
        position_grid: The rows and columns of the learned position table, if they are not the image's. Each
            call then resizes the table.
        rope_base: The longest period of `positions="rope"`, in half sides of the image.
        final_norm: Keep the layer norm after the last block. transformers' CLIP classifier has none.
        tokens_to_token: Use T2T-ViT's stem, of the `"performer"` or `"transformer"` kind, in place of plain
            patches. `patch_size` is then 16, or 8 or 4 for small images.
        token_width: The size of the tokens inside that stem.
        performer_dropout_rate: The dropout rate inside a `"performer"` stem.
        qk_scale: The factor on the blocks' attention logits; by default `(width / heads) ** -0.5`.

    Example:

    ```python
    config = kv.ViTConfig(image_size=32, patch_size=4, width=64, depth=4, heads=4, mlp_width=256, classes=10)
    model = kv.VisionTransformer(config)
    ```
    """

    family: ClassVar[str] = "vit"

    patch_size: int = tagged(16, "structure")
    width: int = tagged(768, "structure")
    depth: int = tagged(12, "structure")
    heads: int = tagged(12, "structure")
    mlp_width: int = tagged(3072, "structure")
    stem: ResNetConfig | None = tagged(None, "structure")
    stem_output: tuple[int, int, int] | None = tagged(None, "option")
    pooling: Pooling = tagged("token", "option")
    class_token: bool | None = tagged(None, "option")
    norm_after_pooling: bool = tagged(False, "option")
    distillation_token: bool = tagged(False, "option")
    pre_logits: bool = tagged(False, "task")
    qkv_bias: bool = tagged(True, "option")
    positions: Positions = tagged("learned", "option")
    position_resize: PositionResize = tagged("aligned_bilinear", "numerics")
    gelu: Gelu = tagged("tanh", "numerics")
    norm_epsilon: float = tagged(1e-6, "numerics")
    attention_dropout_rate: float = tagged(0.0, "training")
    patch_dropout_rate: float = tagged(0.0, "training")
    layer_scale: float | None = added(None, "structure")
    drop_edge: bool = added(False, "numerics")
    registers: int = added(0, "option")
    embedding_norm: bool = added(False, "structure")
    swiglu: bool = added(False, "structure")
    projection_width: int | None = added(None, "option")
    normalize_features: bool = added(False, "task")
    position_grid: tuple[int, int] | None = added(None, "option")
    rope_base: float = added(100.0, "numerics")
    final_norm: bool = added(True, "option")
    tokens_to_token: TokenKind | None = added(None, "structure")
    token_width: int = added(64, "option")
    performer_dropout_rate: float = added(0.1, "training")
    qk_scale: float | None = added(None, "numerics")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._make_whole("patch_size", "width", "depth", "heads", "mlp_width")
        check_choice("pooling", self.pooling, get_args(Pooling))
        check_choice("positions", self.positions, get_args(Positions))
        check_choice("position_resize", self.position_resize, get_args(PositionResize))
        check_choice("gelu", self.gelu, get_args(Gelu))
        check_rate("attention_dropout_rate", self.attention_dropout_rate)
        check_rate("patch_dropout_rate", self.patch_dropout_rate)
        check_positive("norm_epsilon", self.norm_epsilon)
        # One spelling per architecture, so that equal models have equal configs.
        if self.class_token == self._pools_class_token:
            object.__setattr__(self, "class_token", None)
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}.")
        if self._pools_class_token and not self.has_class_token:
            raise ValueError(
                f'pooling="{self.pooling}" needs a class token; drop class_token=False or use "avg".'
            )
        if self.distillation_token and (self.pooling != "token" or self.pre_logits):
            raise ValueError('distillation_token=True needs pooling="token" and pre_logits=False.')
        if self.norm_after_pooling and self.pooling not in ("avg", "max"):
            raise ValueError('norm_after_pooling=True needs pooling="avg" or "max".')
        if self.pooling == "first" and (self.has_class_token or self.registers):
            raise ValueError('pooling="first" reads the first patch; with a class token use "token".')
        if self.drop_edge and (self.stem or self.stem_output):
            raise ValueError(
                "drop_edge=True is for plain ViTs; give a hybrid a size that its stride divides."
            )
        if self.stem is not None and self.stem.preactivation:
            raise ValueError("stem must have preactivation=False; build it with hybrid_stem(units).")
        if self.positions == "sincos2d" and (self.width % 4 or self.width < 8):
            raise ValueError(f'positions="sincos2d" needs a width that is 8, 12, 16, ..., not {self.width}.')
        if self.positions == "learned_2d" and self.width % 2:
            raise ValueError(f'positions="learned_2d" needs an even width, not {self.width}.')
        if self.stem_output is not None:
            object.__setattr__(self, "stem_output", tuple(self.stem_output))
            check_divisible(self.stem_output[:2], self.patch_size, "stem's output")
        self.check_size(self.image_size)
        self._check_later_options()

    def _check_later_options(self) -> None:
        self._make_whole("registers", minimum=0)
        self._make_whole("token_width", minimum=2)
        check_rate("performer_dropout_rate", self.performer_dropout_rate)
        if self.qk_scale is not None:
            check_positive("qk_scale", self.qk_scale)
            object.__setattr__(self, "qk_scale", float(self.qk_scale))
        if self.tokens_to_token is not None:
            check_choice("tokens_to_token", self.tokens_to_token, get_args(TokenKind))
            if self.patch_size not in T2T_PATCH_SIZES:
                raise ValueError(f"tokens_to_token needs a patch_size of 4, 8 or 16, not {self.patch_size}.")
            if self.stem or self.stem_output:
                raise ValueError("tokens_to_token is a stem itself; leave out either it or stem.")
        if self.projection_width is not None:
            self._make_whole("projection_width")
        if self.distillation_token and (self.projection_width or self.normalize_features):
            raise ValueError(
                "distillation_token=True cannot be combined with projection_width or normalize_features; "
                "leave out one of them."
            )
        if self.position_grid is not None:
            grid = height_and_width("position_grid", self.position_grid)
            object.__setattr__(self, "position_grid", grid if self.positions == "learned" else None)
        if self.positions == "rope":
            check_positive("rope_base", self.rope_base)
            if self.width // self.heads % 4:
                raise ValueError('positions="rope" needs heads whose width is a multiple of 4; change heads.')
            if self.patch_dropout_rate:
                raise ValueError(
                    'positions="rope" needs every patch in its place; leave out patch_dropout_rate.'
                )

    def check_size(self, size: tuple[int, int]) -> None:
        """Refuse images that the patches do not cover, unless their edge is to be dropped."""
        if not self.drop_edge or min(size) < self.stride:
            check_divisible(size, self.stride)

    @property
    def _pools_class_token(self) -> bool:
        return self.pooling in ("token", "token_avg")

    @property
    def pooled_width(self) -> int:
        """The width of the pooling's output."""
        return self.width * (2 if self.pooling == "token_avg" else 1)

    @property
    def feature_width(self) -> int:
        """The width of the features that the head reads and `embed` gives."""
        return self.projection_width or self.pooled_width

    @property
    def has_class_token(self) -> bool:
        """Whether the model has a class token."""
        return self._pools_class_token if self.class_token is None else self.class_token

    @property
    def tokens(self) -> TokenLayout:
        """The number and the order of the tokens."""
        learned = self.has_class_token + self.distillation_token
        read = {"token": learned, "first": 1}.get(self.pooling, 0)
        return TokenLayout(self.grid, learned + self.registers, learned, read)

    @property
    def prefix_tokens(self) -> int:
        """Tokens in front of the patches."""
        return self.tokens.prefix

    @property
    def stride(self) -> int:
        """Image pixels per patch; 1 behind a user's own stem, which may take any size."""
        if self.stem_output:
            return 1
        return self.patch_size * (self.stem.stride if self.stem else 1)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        if self.stem_output:
            return self.stem_output[0] // self.patch_size, self.stem_output[1] // self.patch_size
        return self.image_size[0] // self.stride, self.image_size[1] // self.stride


Config = ViTConfig | ResNetConfig | EfficientNetConfig
CONFIGS: dict[str, type[Config]] = {kind.family: kind for kind in get_args(Config)}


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


_SIZES = {
    "Ti": (192, 12, 3, 768),
    "S": (384, 12, 6, 1536),
    "B": (768, 12, 12, 3072),
    "L": (1024, 24, 16, 4096),
    "So400m": (1152, 27, 16, 4304),
    "H": (1280, 32, 16, 5120),
    "G": (1536, 40, 24, 4096),
}
_R26, _R50, _R101, _R152, _R200 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3), (3, 24, 36, 3)
# R50 with its last stage folded into the third, which halves the stride.
_R50_STRIDE_16 = (3, 4, 9)


def _vit(size: str, patch_size: int, units: tuple[int, ...] | None = None) -> ViTConfig:
    width, depth, heads, mlp_width = _SIZES[size]
    stem = None if units is None else hybrid_stem(units)
    return ViTConfig(
        patch_size=patch_size, width=width, depth=depth, heads=heads, mlp_width=mlp_width, stem=stem
    )


def _later(size: str, patch_size: int, **options: Any) -> ViTConfig:
    usual = dataclasses.replace(_vit(size, patch_size), gelu="exact", position_resize="bicubic")
    return dataclasses.replace(usual, **options)


def _t2t(width: int, depth: int, mlp_ratio: int) -> ViTConfig:
    sizes = dict(width=width, depth=depth, heads=width // 64, mlp_width=mlp_ratio * width)
    return _later(
        "S", 16, tokens_to_token="performer", positions="sincos1d", qkv_bias=False, norm_epsilon=1e-5, **sizes
    )


def _efficientnet(width: float, depth: float, size: int) -> EfficientNetConfig:
    return EfficientNetConfig(width_factor=width, depth_factor=depth, image_size=(size, size))


_DEIT3: dict[str, Any] = dict(layer_scale=1e-6, position_resize="bicubic_antialias")
_DINOV3: dict[str, Any] = dict(layer_scale=1e-5, positions="rope", registers=4, norm_epsilon=1e-5)
_CLIP: dict[str, Any] = dict(embedding_norm=True, gelu="quick", norm_epsilon=1e-5)

VARIANTS: dict[str, Config] = {
    "ViTTi16": _vit("Ti", 16),
    "ViTS32": _vit("S", 32),
    "ViTS16": _vit("S", 16),
    "ViTB32": _vit("B", 32),
    "ViTB16": _vit("B", 16),
    "ViTB8": _vit("B", 8),
    "ViTL32": _vit("L", 32),
    "ViTL16": _vit("L", 16),
    "ViTH14": _vit("H", 14),
    "RViTTi16": _vit("Ti", 8, ()),
    "R26ViTS32": _vit("S", 1, _R26),
    "R26ViTB32": _vit("B", 1, _R26),
    "R50ViTB32": _vit("B", 1, _R50),
    "R50ViTB16": _vit("B", 1, _R50_STRIDE_16),
    "R50ViTL32": _vit("L", 1, _R50),
    "R50ViTL16": _vit("L", 1, _R50_STRIDE_16),
    "BiTR50x1": ResNetConfig(units=_R50),
    "BiTR50x2": ResNetConfig(units=_R50, width_factor=2),
    "BiTR50x3": ResNetConfig(units=_R50, width_factor=3),
    "BiTR101x1": ResNetConfig(units=_R101),
    "BiTR101x3": ResNetConfig(units=_R101, width_factor=3),
    "BiTR152x1": ResNetConfig(units=_R152),
    "BiTR152x2": ResNetConfig(units=_R152, width_factor=2),
    "BiTR152x4": ResNetConfig(units=_R152, width_factor=4),
    "BiTR200x3": ResNetConfig(units=_R200, width_factor=3),
    "ViTS8": _vit("S", 8),
    "ViTSo400m14": _vit("So400m", 14),
    "DeiT3S16": _later("S", 16, **_DEIT3),
    "DeiT3B16": _later("B", 16, **_DEIT3),
    "DeiT3L16": _later("L", 16, **_DEIT3),
    "DeiT3H14": _later("H", 14, **_DEIT3),
    "DINOv2S14": _later("S", 14, layer_scale=1e-5),
    "DINOv2B14": _later("B", 14, layer_scale=1e-5),
    "DINOv2L14": _later("L", 14, layer_scale=1e-5),
    "DINOv2G14": _later("G", 14, layer_scale=1e-5, swiglu=True),
    "DINOv3S16": _later("S", 16, **_DINOV3),
    "DINOv3S16Plus": _later("S", 16, **_DINOV3, swiglu=True),
    "DINOv3B16": _later("B", 16, **_DINOV3),
    "DINOv3L16": _later("L", 16, **_DINOV3),
    "DINOv3H16Plus": _later("H", 16, **_DINOV3, swiglu=True, heads=20),
    "CLIPB32": _later("B", 32, **_CLIP),
    "CLIPB16": _later("B", 16, **_CLIP),
    "CLIPL14": _later("L", 14, **_CLIP),
    "T2TViT7": _t2t(256, 7, 2),
    "T2TViT10": _t2t(256, 10, 2),
    "T2TViT12": _t2t(256, 12, 2),
    "T2TViT14": _t2t(384, 14, 3),
    "T2TViT19": _t2t(448, 19, 3),
    "T2TViT24": _t2t(512, 24, 3),
    "EfficientNetB0": _efficientnet(1.0, 1.0, 224),
    "EfficientNetB1": _efficientnet(1.0, 1.1, 240),
    "EfficientNetB2": _efficientnet(1.1, 1.2, 260),
    "EfficientNetB3": _efficientnet(1.2, 1.4, 300),
    "EfficientNetB4": _efficientnet(1.4, 1.8, 380),
    "EfficientNetB5": _efficientnet(1.6, 2.2, 456),
    "EfficientNetB6": _efficientnet(1.8, 2.6, 528),
    "EfficientNetB7": _efficientnet(2.0, 3.1, 600),
    "EfficientNetL2": _efficientnet(4.3, 5.3, 800),
}


def structure_of(config: Config) -> list[object]:
    """What a variant's models share. An optional part, such as layer scale, counts by its presence."""
    # Rotary positions act inside every block. They are all that tells DINOv3 from DeiT III.
    found: list[object] = [config.family, getattr(config, "positions", None) == "rope"]
    for name in names_with_role(config, "structure"):
        value, optional = getattr(config, name), getattr(type(config), name) is None
        found.append(
            structure_of(value) if isinstance(value, Config) else value is not None if optional else value
        )
    return found


def variant_of(config: Config) -> str | None:
    """The name of the variant with this config's structure, whatever its input, head and numerics."""
    wanted = structure_of(config)
    return next((name for name, variant in VARIANTS.items() if structure_of(variant) == wanted), None)
