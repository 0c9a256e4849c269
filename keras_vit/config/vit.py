"""The config of a Vision Transformer."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from keras_vit._utils.checks import (
    Count,
    Positive,
    Rate,
    Size,
    Whole,
    check_divisible,
    whole_number,
)
from keras_vit._utils.options import option
from keras_vit.config.classifier import ClassifierConfig, TokenLayout
from keras_vit.config.convnets import ResNetConfig
from keras_vit.config.fields import tagged

Pooling = Literal["token", "avg", "map", "max", "first", "token_avg"]
Positions = Literal["learned", "learned_2d", "sincos2d", "none", "rope", "sincos1d"]
PositionResize = Literal["aligned_bilinear", "bilinear", "bicubic", "bicubic_antialias", "aligned_bicubic"]
Gelu = Literal["tanh", "exact", "quick"]
TokenKind = Literal["performer", "transformer"]
TokenWidth = Annotated[int, functools.partial(whole_number, minimum=2)]
T2T_PATCH_SIZES = (4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class ViTConfig(ClassifierConfig):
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
        joined: A second ViT, whose `taps` the head reads in front of this one's. It sees the same image, and
            the names of its layers begin with `joined_`.

    Example:

    ```python
    config = kv.ViTConfig(image_size=32, patch_size=4, width=64, depth=4, heads=4, mlp_width=256, classes=10)
    model = kv.VisionTransformer(config)
    ```
    """

    family: ClassVar[str] = "vit"
    has_tokens: ClassVar[bool] = True

    patch_size: Count = tagged(16, "structure")
    width: Count = tagged(768, "structure")
    depth: Count = tagged(12, "structure")
    heads: Count = tagged(12, "structure")
    mlp_width: Count = tagged(3072, "structure")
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
    norm_epsilon: Positive = tagged(1e-6, "numerics")
    attention_dropout_rate: Rate = tagged(0.0, "training")
    patch_dropout_rate: Rate = tagged(0.0, "training")
    layer_scale: float | None = tagged(None, "structure")
    drop_edge: bool = tagged(False, "numerics")
    registers: Whole = tagged(0, "option")
    embedding_norm: bool = tagged(False, "structure")
    swiglu: bool = tagged(False, "structure")
    projection_width: Count | None = tagged(None, "option")
    normalize_features: bool = tagged(False, "task")
    position_grid: Size | None = tagged(None, "option")
    rope_base: Positive = tagged(100.0, "numerics")
    final_norm: bool = tagged(True, "option")
    tokens_to_token: TokenKind | None = tagged(None, "structure")
    token_width: TokenWidth = tagged(64, "option")
    performer_dropout_rate: Rate = tagged(0.1, "training")
    qk_scale: Positive | None = tagged(None, "numerics")
    joined: ViTConfig | None = tagged(None, "option")

    def __post_init__(self) -> None:
        super().__post_init__()
        # One spelling per architecture, so that equal models have equal configs.
        vars(self).update(
            class_token=None if self.class_token == self._pools_class_token else self.class_token,
            position_grid=self.position_grid if self.positions == "learned" else None,
            qk_scale=self.qk_scale and float(self.qk_scale),
        )
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of {option('heads', self.heads)}.")
        self._check_head()
        self._check_stem()
        self._check_positions()
        if self.joined:
            if self.joined.joined or not (self.taps and self.joined.taps):
                raise ValueError("joined needs taps in both configs, and can have no joined of its own.")
            shared = ("image_size", "channels", "dropout_rate", "drop_path_rate", "attention_dropout_rate")
            vars(self)["joined"] = self.joined.without_head().changed(**{x: vars(self)[x] for x in shared})
        self.check_size(self.image_size)

    def _check_head(self) -> None:
        pooling = option("pooling", self.pooling)
        if self._pools_class_token and not self.has_class_token:
            raise ValueError(f'{pooling} needs a class token; drop class_token=False or use "avg".')
        if self.pooling == "first" and (self.has_class_token or self.registers):
            raise ValueError(f'{pooling} reads the first patch; with a class token use "token".')
        if self.norm_after_pooling and self.pooling not in ("avg", "max"):
            raise ValueError(f'norm_after_pooling=True needs {option("pooling", "avg")} or "max".')
        between = self.pre_logits or self.projection_width or self.normalize_features
        if self.distillation_token and (self.pooling != "token" or between):
            raise ValueError(
                f"distillation_token=True needs {option('pooling', 'token')} and pre_logits=False, and "
                "cannot be combined with projection_width or normalize_features."
            )

    def _check_stem(self) -> None:
        if self.stem and self.stem.preactivation:
            raise ValueError("stem must have preactivation=False; build it with hybrid_stem(units).")
        if self.stem_output:
            check_divisible(self.stem_output[:2], self.patch_size, "stem's output")
        if (self.stem or self.stem_output) and self.drop_edge:
            raise ValueError(
                "drop_edge=True is for plain ViTs; give a hybrid a size that its stride divides."
            )
        if self.tokens_to_token and self.patch_size not in T2T_PATCH_SIZES:
            raise ValueError(f"tokens_to_token needs a patch_size of 4, 8 or 16, not {self.patch_size}.")
        if self.tokens_to_token and (self.stem or self.stem_output):
            raise ValueError("tokens_to_token is a stem itself; leave out either it or stem.")

    def _check_positions(self) -> None:
        if self.positions == "sincos2d" and (self.width % 4 or self.width < 8):
            raise ValueError(f'positions="sincos2d" needs a width that is 8, 12, 16, ..., not {self.width}.')
        if self.positions == "learned_2d" and self.width % 2:
            raise ValueError(f'positions="learned_2d" needs an even width, not {self.width}.')
        if self.positions == "rope" and self.width // self.heads % 4:
            raise ValueError('positions="rope" needs heads whose width is a multiple of 4; change heads.')
        if self.positions == "rope" and self.patch_dropout_rate:
            raise ValueError('positions="rope" needs every patch in its place; leave out patch_dropout_rate.')

    def check_size(self, size: tuple[int, int]) -> None:
        """Refuse images that the patches do not cover, unless their edge is to be dropped."""
        if not self.drop_edge or min(size) < self.stride:
            check_divisible(size, self.stride)
        if self.joined:
            self.joined.check_size(size)

    def backbone(self) -> Self:
        """A copy without the layers that only a classifier has."""
        config = super().backbone()
        if self.pooling in ("map", "first"):
            return config.changed(pooling="avg", class_token=self.has_class_token)
        return config.changed(pooling=self.pooling.replace("token_avg", "token"))

    def with_pooling(self, pooling: str, pretrained: bool) -> Self:
        """A copy whose head pools in that way. Trained blocks keep their class token."""
        return self.changed(
            pooling=pooling,
            class_token=self.has_class_token if pretrained else None,
            norm_after_pooling=self.norm_after_pooling and pooling != "token",
        )

    def ending_at(self, block: str) -> Self:
        """A copy without the layers behind that block."""
        return self.changed(
            depth=int(block.rpartition("_")[2]) + 1,
            final_norm=False,
            projection_width=None,
            pooling="token" if self.distillation_token else "avg",
            class_token=self.has_class_token,
        )

    @property
    def noun(self) -> str:
        """What a message calls the model."""
        return "a T2T-ViT" if self.tokens_to_token else "a ViT" if self.patches_are_pixels else "a hybrid"

    @property
    def resnet(self) -> ResNetConfig | None:
        """The ResNet in the model, which is a hybrid's stem."""
        return self.stem

    @property
    def head_pooling(self) -> str:
        """How the head pools the tokens."""
        return self.pooling

    @property
    def poolings(self) -> tuple[str, ...]:
        """The ways in which a block's tokens can become one vector."""
        return ("token", "avg", "max") if self.has_class_token else ("avg", "max")

    @property
    def has_pre_logits(self) -> bool:
        """Whether a hidden layer comes before the head."""
        return self.pre_logits

    @property
    def is_distilled(self) -> bool:
        """Whether the model has DeiT's second token."""
        return self.distillation_token

    @property
    def patches_are_pixels(self) -> bool:
        """Whether each token is made from one square of the image, with no stem in front."""
        return not (self.stem or self.stem_output or self.tokens_to_token)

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
