"""The few-shot probe of a model on two data sets, once or while it trains."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.checks import whole_number
from keras_vit.data import Dataset
from keras_vit.evaluation.features import feature_blocks
from keras_vit.evaluation.ridge import score_probes, support_sets


def few_shot_transfer(
    model: keras.Model,
    train: Dataset,
    test: Dataset,
    shots: Sequence[int] = (1, 5, 10),
    seeds: int = 3,
    *,
    layer: str = "pre_logits",
    batch_size: int = 32,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> dict[int, list[float]]:
    """`few_shot` on a model's features. Only the drawn training images are embedded; test images stream by.

    With a `cache_dir`, features are kept there, and read back for the same model, layer and images.

    Example:
        few_shot_transfer(kv.ViTB16(weights="i21k"), train, test, shots=[5])[5]  # three accuracies
    """
    test = _matched(train, test)
    supports = support_sets(train.labels, shots, seeds)
    drawn = np.unique(np.concatenate([rows for sets in supports.values() for rows in sets]))
    supports = {k: [np.searchsorted(drawn, rows) for rows in sets] for k, sets in supports.items()}
    how = layer, batch_size, cache_dir, progress
    features = np.concatenate(list(feature_blocks(model, train.subset(drawn), *how)))
    return score_probes(
        supports, features, train.labels[drawn], feature_blocks(model, test, *how), test.labels
    )


class FewShotCallback(keras.callbacks.Callback):
    """Adds `few_shot_5` and its like, the mean over seeds, to the logs of every `every`-th epoch.

    It reads the model being trained: a masked-patch predictor's backbone, or a distiller's student.

    Example:
        kv.training.train(model, images, None, "jft", callbacks=[FewShotCallback(cifar, cifar_test)])
    """

    def __init__(
        self,
        train: Dataset,
        test: Dataset,
        shots: Sequence[int] = (5,),
        seeds: int = 3,
        *,
        every: int = 1,
        layer: str = "pre_logits",
        batch_size: int = 32,
    ) -> None:
        super().__init__()
        self._data, self._every = (train, _matched(train, test)), whole_number("every", every)
        support_sets(train.labels, shots, seeds)  # Fails now, and not after an epoch.
        self._options: dict[str, Any] = dict(shots=shots, seeds=seeds, layer=layer, batch_size=batch_size)

    def on_train_begin(self, logs: Any = None) -> None:
        distribution = keras.distribution.distribution()
        if distribution and distribution.num_processes > 1:
            raise ValueError(
                "FewShotCallback runs in one process. Leave it out, and run keras-vit fewshot on the result."
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is None or (epoch + 1) % self._every:
            return
        model = getattr(self.model, "trainee", self.model)
        if not isinstance(model, keras.Function | keras.Sequential):
            model = getattr(model, "student", None) or getattr(model, "backbone", model)
        for k, accuracies in few_shot_transfer(model, *self._data, **self._options).items():
            logs[f"few_shot_{k}"] = statistics.fmean(accuracies)


def _matched(train: Dataset, test: Dataset) -> Dataset:
    """`test` with the classes of `train`."""
    for name, part in (("train", train), ("test", test)):
        if not isinstance(part, Dataset) or not part.labelled or part.multi_label or not len(part):
            raise ValueError(f"{name} must be a data set with one label for each image, not {part!r:.80}.")
    test = test.with_classes(train.class_names)
    if (unseen := np.flatnonzero((test.class_counts() > 0) & (train.class_counts() == 0))).size:
        raise ValueError(
            f"test has the class {train.class_names[unseen[0]]!r}, and train no image of it; add some."
        )
    return test
