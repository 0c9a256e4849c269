"""The initial values of Google's code, and a switch to skip drawing them.

They are drawn with NumPy, under `keras.utils.set_random_seed`: a seed then gives the same model on every
backend, and JAX does not compile a generator for each shape, which costs a ResNet many seconds.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy

_BLANK = contextvars.ContextVar("blank_weights", default=False)
# The beginning of each array that this process drew. Surgery copies weights, and so keeps them recognisable.
_DRAWN: set[bytes] = set()
# The deviation of a standard normal that is cut off at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978


@contextlib.contextmanager
def blank_weights() -> Iterator[None]:
    """Layers built inside start at zero, because a checkpoint is about to overwrite them."""
    token = _BLANK.set(True)
    try:
        yield
    finally:
        _BLANK.reset(token)


def is_as_drawn(array: np.ndarray) -> bool:
    """Whether these are random initial values, which the next start of the same script may draw otherwise."""
    return _beginning(array) in _DRAWN


def forget_draws(model: keras.Model) -> None:
    """Weights from a file are no draw, even if this process drew and saved them."""
    if _DRAWN:
        _DRAWN.difference_update(_beginning(to_numpy(variable)) for variable in model.weights)


def _beginning(array: np.ndarray) -> bytes:
    return array.flat[:8].astype("float32").tobytes()


@keras.saving.register_keras_serializable(package="keras_vit")
@dataclasses.dataclass(eq=False)
class Draw(keras.initializers.Initializer):
    """`"lecun"` (truncated normal), `"xavier"` (uniform) or `"normal"` values; outputs are last."""

    kind: str
    stddev: float = 1.0
    even_if_blank: bool = False

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Any:
        if _BLANK.get() and not self.even_if_blank:
            return keras.ops.zeros(shape, dtype)
        _DRAWN.add(_beginning(values := self.array(shape)))
        return keras.ops.convert_to_tensor(values, dtype)

    def array(self, shape: tuple[int, ...]) -> np.ndarray:
        rng = np.random.default_rng(random.getrandbits(64))
        fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
        if self.kind == "xavier":
            return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / (fan_in + fan_out))
        values = rng.standard_normal(shape, np.float32)
        if self.kind == "normal":
            return values * self.stddev
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(outside.sum(), np.float32)
        return values / (_TRUNCATED_DEVIATION * math.sqrt(fan_in))

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def lecun() -> Draw:
    return Draw("lecun")


def xavier() -> Draw:
    return Draw("xavier")


def normal(stddev: float) -> Draw:
    return Draw("normal", stddev)
