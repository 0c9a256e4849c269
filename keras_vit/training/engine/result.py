"""`Result`: what training returns, and the files of its report."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.config.metadata import without_secrets
from keras_vit.data import Dataset
from keras_vit.data.reading import unreadable
from keras_vit.devices import collectives
from keras_vit.evaluation import RegressionReport, Report
from keras_vit.evaluation.scoring import score
from keras_vit.inference.loop import even_batch_size
from keras_vit.models import describe
from keras_vit.storage.run import REPORT_FILES, Run
from keras_vit.training.engine.logs import Row

_FEWEST_HEAT_MAPS, _MOST_HEAT_MAPS = 3, 12
AnyReport = Report | RegressionReport


class Result(keras.callbacks.History):
    """What `fine_tune` and `train` return: a Keras `History`, with the trained model and its score.

    Args:
        epochs: Each epoch's metrics.
        kept: The index of the epoch whose weights the model has.
        probe: The probe's metrics, if it was kept instead.

    Attributes:
        model: The trained model. The recipe `"auto"` may make another than the one that it was given.
        report: Its `Report` or `RegressionReport` on images that it has not learned from, or `None` if there
            were none to score.
        choice: What `"auto"` chose, as JSON values; empty after another recipe.
        history: By the name of a metric, its value after each epoch.
        kept_epoch: The index of the entry of `history` that describes `model`.
        kept_probe: Training did worse than the probe, so `model` is the probe. It then has a last entry of
            its own, whose training metrics are NaN.

    Example:

    ```python
    result = kv.training.fine_tune(kv.ViTB16(), kv.data.from_folder("parts/"))
    print(result.report.accuracy, result.report.interval)
    kv.classify(result.model, "new_photos/")
    ```
    """

    def __init__(
        self, model: keras.Model, epochs: Sequence[Row], kept: int, probe: Row | None = None
    ) -> None:
        super().__init__()
        self.set_model(model)
        self.on_train_begin()
        if probe:
            epochs, kept = [*epochs, dict.fromkeys(epochs[-1], math.nan) | probe], len(epochs)
        for number, metrics in enumerate(epochs):
            self.on_epoch_end(number, metrics)
        self.kept_epoch, self.kept_probe = kept, bool(probe)
        self.report: Any = None
        self.choice: dict[str, Any] = {}


def report_on(model: keras.Model, val: Dataset, new: Any, on_error: str, batch_size: int = 32) -> AnyReport:
    """On those images of `val` that the mask `new` allows. Every process calls this."""
    left_out, images = int((~new).sum()), val.subset(new)
    if on_error == "skip":
        skipped = unreadable(images, describe(model).input)
        images = images.subset(~np.isin(np.arange(len(images)), list(skipped)))
    found = score(model, images, even_batch_size(len(images), batch_size), together=True)
    return dataclasses.replace(found, left_out=left_out)


def report_files(
    report: AnyReport | None, model: keras.Model, note: str, run: Run, **facts: Any
) -> dict[str, bytes]:
    """By name. Only the chief makes them, and so without heat maps if the model spans several processes."""
    if report is None or not collectives.is_chief():
        return {}
    drawn = model if collectives.rank_and_count()[1] == 1 else None
    count = min(max(report.images // 40, _FEWEST_HEAT_MAPS), _MOST_HEAT_MAPS)
    flags = [f"--model={run if run.is_local else without_secrets(str(run))}"]
    with tempfile.TemporaryDirectory() as staging:
        how: dict[str, Any] = {"heat_maps": count, "flags": flags} if isinstance(report, Report) else {}
        report.save(staging, drawn, **how, note=note, facts=facts)
        return {name: Path(staging, name).read_bytes() for name in REPORT_FILES}
