"""The config fields that every family of models has, and the order of a model's tokens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from keras_vit._utils.checks import (
    Count,
    Rate,
    Size,
    Whole,
    check_choice,
    check_fields,
)
from keras_vit._utils.options import option
from keras_vit.config.fields import tagged

# Among a config's `taps`: what the head reads in a model that has none.
OWN_FEATURES = "pre_logits"
# What the names of a `joined` backbone's layers begin with.
JOINED = "joined_"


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
class ClassifierConfig:
    """The input, head and regularisation that every family has. `ViTConfig` describes these fields."""

    image_size: Size = tagged((224, 224), "task")
    channels: Count = tagged(3, "task")
    classes: Whole = tagged(1000, "task")
    multi_label: bool = tagged(False, "task")
    head_bias: float = tagged(0.0, "task")
    dropout_rate: Rate = tagged(0.0, "training")
    drop_path_rate: Rate = tagged(0.0, "training")
    regression: bool = tagged(False, "task")
    taps: tuple[str, ...] = tagged((), "option")

    def __post_init__(self) -> None:
        check_fields(self)
        for tap in self.taps[: -1 if OWN_FEATURES in self.taps[-1:] else None]:
            check_choice(f"The pooling of the tap {tap!r}", tap.partition("/")[2], ("token", "avg", "max"))
        if not self.classes:
            object.__setattr__(self, "regression", False)
        if self.regression and self.multi_label:
            raise ValueError(
                f"{option('regression', True)} and {option('multi_label', True)} are different kinds of "
                "head; choose one."
            )

    def check_size(self, size: tuple[int, int]) -> None:
        """Refuse a `(height, width)` that the model cannot be built for."""

    def drop_path_rate_at(self: Any, block: int) -> float:
        """The rate of stochastic depth in the block with that index."""
        return self.drop_path_rate * block / max(self.depth - 1, 1)

    def differing(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the `wanted` values that are fields of this config and have another value in it."""
        return {name: value for name, value in wanted.items() if vars(self).get(name, value) != value}

    def changed(self, **wanted: Any) -> Self:
        """A copy with those of the `wanted` values that this config has a field for."""
        return dataclasses.replace(self, **self.differing(wanted))

    def without_head(self) -> Self:
        """A copy without the head and any hidden layer before it."""
        return self.changed(classes=0, multi_label=False, pre_logits=False)

    def backbone(self) -> Self:
        """A copy without the layers that only a classifier has."""
        return self.without_head().changed(
            taps=(), joined=None, projection_width=None, normalize_features=False
        )
