"""The config fields that every family of models has."""

from __future__ import annotations

from dataclasses import dataclass

from keras_vit._utils.checks import (
    check_choice,
    check_rate,
    height_and_width,
    whole_number,
)
from keras_vit.config.fields import tagged

# Among a config's `taps`: what the head reads in a model that has none.
OWN_FEATURES = "pre_logits"


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig:
    """The input, head and regularisation that every family has. `ViTConfig` describes these fields."""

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
            raise ValueError("regression=True and multi_label=True are different kinds of head; choose one.")

    def _make_whole(self, *names: str, minimum: int = 1) -> None:
        # NumPy integers would not survive JSON.
        for name in names:
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
