"""The learning-rate schedule of every recipe: a linear warm-up, then a decay."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal

import keras
from keras import ops

from keras_vit._utils.checks import Count, NonNegative, Whole, check_fields
from keras_vit._utils.options import option

Decay = Literal["cosine", "linear", "constant"]


@keras.saving.register_keras_serializable(package="keras_vit")
@dataclasses.dataclass(eq=False)
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A learning-rate schedule that rises linearly and then decays.

    Args:
        peak_rate: The learning rate at the end of the warm-up.
        steps: The length of the whole run. It includes the warm-up, as in optax and unlike Keras's
            `CosineDecay`.
        warmup_steps: The length of the warm-up.
        decay: `"cosine"`, `"linear"`, or `"constant"` to stay at the peak.
        start_rate: The learning rate at step 0 of the warm-up.
        end_rate: The learning rate that the decay reaches at `steps`, and then keeps.

    Example:

    ```python
    schedule = kv.training.WarmupDecay(0.03, steps=10_000, warmup_steps=500)
    float(schedule(250))  # 0.015
    ```
    """

    peak_rate: NonNegative
    steps: Count
    warmup_steps: Whole = 0
    decay: Decay = "cosine"
    start_rate: NonNegative = 0.0
    end_rate: NonNegative = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.warmup_steps > self.steps:
            raise ValueError(
                f"{option('warmup_steps', self.warmup_steps)} exceeds {option('steps', self.steps)}, which "
                "includes the warm-up."
            )

    def __call__(self, step: Any) -> Any:
        step = ops.cast(ops.convert_to_tensor(step), "float32")
        progress = ops.clip((step - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 0.0, 1.0)
        if self.decay == "cosine":
            remaining = (1 + ops.cos(math.pi * progress)) / 2
        else:
            remaining = 1 - progress if self.decay == "linear" else ops.ones_like(progress)
        rising = self.start_rate + (self.peak_rate - self.start_rate) * step / max(self.warmup_steps, 1)
        falling = self.end_rate + (self.peak_rate - self.end_rate) * remaining
        return ops.where(step < self.warmup_steps, rising, falling)

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
