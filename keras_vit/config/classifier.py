"""The config fields that every family of models has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from keras_vit._utils.checks import (
    check_choice,
    check_rate,
    height_and_width,
    whole_number,
)
from keras_vit._utils.options import option
from keras_vit.config.fields import tagged

# Among a config's `taps`: what the head reads in a model that has none.
OWN_FEATURES = "pre_logits"


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig:
    """The input, head and regularisation that every family has. `ViTConfig` describes these fields."""

    has_tokens: ClassVar[bool] = False

    image_size: tuple[int, int] = tagged((224, 224), "task")
    channels: int = tagged(3, "task")
    classes: int = tagged(1000, "task")
    multi_label: bool = tagged(False, "task")
    head_bias: float = tagged(0.0, "task")
    dropout_rate: float = tagged(0.0, "training")
    drop_path_rate: float = tagged(0.0, "training")
    regression: bool = tagged(False, "task")
    taps: tuple[str, ...] = tagged((), "option")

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
            raise ValueError(
                f"regression=True and {option('multi_label', True)} are different kinds of head; choose one."
            )

    @property
    def has_pre_logits(self) -> bool:
        """Whether a hidden layer comes before the head."""
        return False

    @property
    def is_distilled(self) -> bool:
        """Whether the model has DeiT's second token."""
        return False

    @property
    def patches_are_pixels(self) -> bool:
        """Whether each token is made from one square of the image alone, with no stem in front."""
        return False

    @property
    def patches(self) -> int:
        """How many tokens stand for parts of the image."""
        return 0

    @property
    def poolings(self) -> tuple[str, ...]:
        """The ways in which a block's output can become one vector."""
        return "avg", "max"

    def check_size(self, size: tuple[int, int]) -> None:
        """Refuse a `(height, width)` that the model cannot be built for."""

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
        return self.without_head().changed(taps=(), projection_width=None, normalize_features=False)

    def _make_whole(self, *names: str, minimum: int = 1) -> None:
        # NumPy integers would not survive JSON.
        for name in names:
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
