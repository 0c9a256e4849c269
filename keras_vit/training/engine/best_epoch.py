"""Keeping the weights of the best epoch or of the probe, and stopping when no better epoch comes."""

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
        keeps_best: Otherwise the last epoch is kept, unless the probe beats it.
        values: Copies of the best `weights` so far, laid out on the devices as those are.
    """

    weights: Sequence[keras.Variable]
    metric: str = "auto"
    patience: int | None = None
    keeps_best: bool = False
    values: list[Any] = dataclasses.field(default_factory=list)

    def index(self, rows: Sequence[Row]) -> int:
        """The position of the row to keep. The lower loss breaks a tie, then the earlier."""
        if not self.keeps_best:
            return len(rows) - 1
        validated = (i for i, row in enumerate(rows) if is_validated(row))
        return max(validated, key=lambda i: (self._score(rows[i]), -rows[i]["val_loss"]), default=-1)

    def loses(self, row: Row, probe: Row | None) -> bool:
        # The tolerance is for equal counts that were summed in another order.
        return probe is not None and is_validated(row) and self._score(row) < self._score(probe) - 1e-6

    def offer(self, rows: Sequence[Row], probe: Row | None) -> None:
        """The weights are now those of the last row."""
        if self.keeps_best and self.index(rows) == len(rows) - 1 and not self.loses(rows[-1], probe):
            self.remember()

    def _score(self, row: Row) -> float:
        name = ("accuracy" if "val_accuracy" in row else "loss") if self.metric == "auto" else self.metric
        return -row["val_loss"] if name == "loss" else row.get(f"val_{name}", 0)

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
