"""Keeping the weights of the best epoch, and stopping when no better one comes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.training.engine.logs import Row, is_validated


@dataclasses.dataclass(eq=False)
class BestEpoch:
    """Which epoch is best follows from the log. A checkpoint holds both that and `values`, so they agree.

    Attributes:
        metric: The name of a validation metric, or `"auto"` for the accuracy if there is one, else the loss.
        values: Copies of `weights` from the best epoch so far, laid out on the devices as those are.
    """

    weights: Sequence[keras.Variable]
    metric: str = "auto"
    patience: int | None = None
    values: list[Any] = dataclasses.field(default_factory=list)

    def index(self, rows: Sequence[Row]) -> int:
        """The position of the best validated row, or -1. The lower loss breaks a tie, then the earlier."""

        def score(position: int) -> tuple[float, float]:
            row, name = rows[position], "accuracy" if self.metric == "auto" else self.metric
            return 0 if name == "loss" else row.get(f"val_{name}", 0), -row["val_loss"]

        return max((i for i, row in enumerate(rows) if is_validated(row)), key=score, default=-1)

    def is_out_of_patience(self, rows: Sequence[Row]) -> bool:
        since = rows[self.index(rows) + 1 :]
        return self.patience is not None and sum(map(is_validated, since)) >= self.patience

    def remember(self) -> None:
        self.values = []  # First, so that the device never holds two copies.
        self.values = [ops.copy(ops.stop_gradient(weight.value)) for weight in self.weights]

    def put_back(self) -> None:
        for weight, value in zip(self.weights, self.values, strict=False):
            weight.assign(value)
        self.values = []
