"""Works out a model's structure from the shapes of its tensors, for files that come without a config."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_vit.checkpoints.containers.tensor import Shape, Tensor, Tensors, computed
from keras_vit.checkpoints.errors import brief, read_with
from keras_vit.checkpoints.formats import timm_names
from keras_vit.checkpoints.formats.name_table import Table
from keras_vit.config import VARIANTS, ResNetConfig, ViTConfig, as_vit, hybrid_stem
from keras_vit.models import Checkpoint
from keras_vit.models.adapt import adapt

# ImageNet-21k, as Google counts it. Its heads are trained with a sigmoid for each class.
I21K_CLASSES = 21_843

_HEADS_OF_WIDTH = {
    config.width: as_vit(config).heads
    for config in reversed(VARIANTS.values())
    if config.has_tokens and not as_vit(config).tokens_to_token
}
# What neither tensors nor a convention of the library show, of the fields that a config has.
_UNSEEN = ("gelu", "even_padding", "norm_epsilon", "pooling")


def _count(exists: Callable[[int], bool]) -> int:
    return next(index for index in itertools.count() if not exists(index))


@dataclass(frozen=True)
class Shapes:
    """A file's tensors, looked up by our names."""

    table: Table
    tensors: Tensors

    def has(self, *weights: str) -> bool:
        """Whether any is present. Asking for two lets a layer that lacks one be reported as incomplete."""
        return any(self.table.stored_name(weight) in self.tensors for weight in weights)

    def tensor(self, weight: str) -> Tensor:
        name = self.table.stored_name(weight)
        if name not in self.tensors:
            raise ValueError(f"the tensor {name} is missing. It is another architecture, or was edited.")
        return self.tensors[name]

    def shape(self, weight: str, rank: int) -> Shape:
        """The weight's shape in our order of axes."""
        shape = self.tensor(weight).shape
        if len(shape) != rank or not all(shape):
            raise ValueError(
                f"the tensor {self.table.stored_name(weight)} has the shape {shape} instead of {rank} axes. "
                "It is another architecture, or was edited."
            )
        axes = self.table.axes(weight, rank)
        return tuple(shape[axes.index(axis)] for axis in range(rank))

    def rows(self, weight: str) -> int:
        """How many vectors a table of positions or of tokens holds; 0 if it is absent."""
        return math.prod(self.tensor(weight).shape[:-1]) if self.has(weight) else 0

    def square_side(self, spare: Sequence[int]) -> int:
        """The side of a square grid that leaves one of these numbers of positions for other tokens."""
        rows = self.rows("position_embedding/table")
        for patches in (rows - each for each in spare):
            if patches > 0 and math.isqrt(patches) ** 2 == patches:
                return math.isqrt(patches)
        raise ValueError(
            f"{self.table.stored_name('position_embedding/table')} has {rows} rows, which is not a square "
            f"grid of patches plus {spare[0]} for the other tokens. A token such as "
            f"{self.table.stored_name('class_token/token')} is missing, or the model is not square and needs "
            "its config.json."
        )

    def is_gated(self, mlp_width: int) -> bool:
        """A format may keep SwiGLU's two halves under the name of a plain MLP's first layer."""
        gate, hidden = "block_0/mlp/gate/kernel", "block_0/mlp/hidden/kernel"
        apart = self.table.stored_name(gate) != self.table.stored_name(hidden)
        return self.has(gate) and (apart or self.shape(hidden, 2)[1] == 2 * mlp_width)

    def head(self) -> dict[str, Any]:
        classes = (
            self.tensor("head/dense/bias").size if self.has("head/dense/kernel", "head/dense/bias") else 0
        )
        return dict(classes=classes, multi_label=classes == I21K_CLASSES)

    def depth(self) -> int:
        return _count(lambda i: self.has(f"block_{i}/mlp/hidden/kernel", f"block_{i}/attention/out/kernel"))

    def resnet(self) -> dict[str, Any]:
        def has_unit(stage: int, unit: int) -> bool:
            return self.has(*(f"stage_{stage}_unit_{unit}/conv{number}/kernel" for number in (1, 2)))

        def units_in(stage: int) -> int:
            return _count(lambda unit: has_unit(stage, unit))

        units = tuple(map(units_in, range(_count(lambda stage: has_unit(stage, 0)))))
        root = self.shape("root/conv/kernel", 4)[-1]
        inner = self.shape("stage_0_unit_0/conv1/kernel", 4)[-1] if units else root
        return dict(units=units, width_factor=_width_factor(inner), root_width=root)


def bit_widths(stage_widths: Sequence[int], root_width: int) -> dict[str, Any]:
    """`ResNetConfig` fields from the output width of each stage."""
    inner = stage_widths[0] // 4 if stage_widths else 0
    if not inner or list(stage_widths) != [4 * inner * 2**stage for stage in range(len(stage_widths))]:
        raise ValueError(f"its stages have the widths {brief(stage_widths)}, and BiT's double at each stage.")
    return dict(width_factor=_width_factor(inner), root_width=root_width)


def _width_factor(inner_width: int) -> float:
    return inner_width // 64 if inner_width % 64 == 0 else inner_width / 64


def infer_bit(shapes: Shapes, image_size: tuple[int, int] | None = None, **numerics: Any) -> ResNetConfig:
    channels = shapes.shape("root/conv/kernel", 4)[2]
    size = image_size or (224, 224)
    return ResNetConfig(image_size=size, channels=channels, **shapes.head(), **shapes.resnet(), **numerics)


def unknown_heads(width: int) -> ValueError:
    return ValueError(
        f"its tensors do not show the number of attention heads, and {width} is not a standard width. Put "
        f"the model's config beside the file if it has one, or use {read_with('heads')}."
    )


def usual_heads(config: ViTConfig) -> int:
    """Those of all of timm's ViTs that have this width and depth, or else of our variant of this width."""
    found = {
        own["num_heads"]
        for own in timm_names.ARGUMENTS.values()
        if (own["embed_dim"], own["depth"], own.get("class_token", True))
        == (config.width, config.depth, config.has_class_token)
    }
    if len(found) != 1 and config.width not in _HEADS_OF_WIDTH:
        raise unknown_heads(config.width)
    return found.pop() if len(found) == 1 else _HEADS_OF_WIDTH[config.width]


def infer_vit(
    shapes: Shapes,
    image_size: tuple[int, int] | None = None,
    stem_numerics: dict[str, Any] | None = None,
    heads: int | None = None,
    **known: Any,
) -> ViTConfig:
    """Without `image_size`, the grid is taken to be square, and a model without a table to be 224 px."""
    patch_size, _, channels, width = shapes.shape("patch_embedding/kernel", 4)
    stem = None
    if shapes.has("root/conv/kernel", "root/norm/gamma"):
        stem = hybrid_stem(**shapes.resnet(), **(stem_numerics or {}))
        channels = shapes.shape("root/conv/kernel", 4)[2]

    query = shapes.tensor("block_0/attention/query/kernel").shape
    heads = query[1] if len(query) == 3 else heads
    class_token, distilled = shapes.has("class_token/token"), shapes.has("distillation_token/token")
    learned, mlp_width = shapes.has("position_embedding/table"), shapes.shape("block_0/mlp/out/kernel", 2)[0]
    if learned and image_size is None:
        side = shapes.square_side([class_token + distilled]) * patch_size * (stem.stride if stem else 1)
        image_size = side, side

    pooling = (
        "map" if shapes.has("pooling/probe", "pooling/mlp/out/bias") else "token" if class_token else "avg"
    )
    shown: dict[str, Any] = dict(
        image_size=image_size or (224, 224),
        drop_edge=not stem and has_edge(image_size or (), patch_size),
        channels=channels,
        patch_size=patch_size,
        width=width,
        depth=shapes.depth(),
        heads=heads or 1,
        mlp_width=mlp_width,
        swiglu=shapes.is_gated(mlp_width),
        stem=stem,
        pooling=pooling,
        class_token=class_token,
        distillation_token=distilled,
        registers=shapes.rows("register_tokens/tokens"),
        embedding_norm=shapes.has("embedding_norm/gamma", "embedding_norm/beta"),
        layer_scale=1e-6 if shapes.has("block_0/attention_scale/gamma", "block_0/mlp_scale/gamma") else None,
        pre_logits=shapes.has("pre_logits/dense/kernel", "pre_logits/dense/bias"),
        qkv_bias=shapes.has(
            *(f"block_{i}/attention/{part}/bias" for i in (0, 1) for part in ("query", "value"))
        ),
        positions="learned" if learned else "sincos2d",
    )
    config = ViTConfig(**shown | shapes.head() | known)
    return config if heads else dataclasses.replace(config, heads=usual_heads(config))


def has_edge(image_size: Sequence[int], patch_size: int) -> bool:
    """Whether pixels lie beyond the last whole patch. Every library's strided convolution drops them."""
    return any(side % patch_size for side in image_size)


def warn_of_assumptions(cause: str, checkpoint: Checkpoint) -> None:
    config, rule = checkpoint.config, checkpoint.preprocessing
    height, width = config.image_size
    heads = "".join(f"{name}={vars(config)[name]!r}, " for name in _UNSEEN if name in vars(config))
    heads += f"{as_vit(config).heads} attention heads, " if config.has_tokens else ""
    warnings.warn(
        f"{cause}. It is read with {heads}images {'cropped' if rule.keep_aspect else 'squashed'} to "
        f"{height}x{width} px, mean {rule.mean} and standard deviation {rule.std}. If it was trained "
        "otherwise, change the config or the preprocessing of what checkpoints.read returns, and give that "
        "to load_pretrained.",
        stacklevel=2,
    )


def with_zero_rows(positions: Tensor, rows: int) -> Tensor:
    """A (1, patches, width) table with rows of zeros for tokens that were joined after it was added."""
    if len(positions.shape) != 3:
        return positions
    one, patches, width = positions.shape
    return computed(
        (one, patches + rows, width), lambda: np.pad(positions.read(), ((0, 0), (rows, 0), (0, 0)))
    )


def without_erased_head(checkpoint: Checkpoint) -> Checkpoint:
    """Google set the head of its original ImageNet-21k files to zero: they give features only."""
    head = ("head/dense/bias", "head/dense/kernel")
    if checkpoint.config.classes != I21K_CLASSES or any(checkpoint.arrays[name].any() for name in head):
        return checkpoint
    return adapt(checkpoint, dataclasses.replace(checkpoint.config, classes=0, multi_label=False))
