"""The few-shot accuracy of a model's features, measured once or during training."""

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
    """Run `few_shot` on a model's features. Of the training images, only those that are sampled are read.

    Args:
        model: A Keras classifier or backbone.
        train: A data set with one label for each image, from which the few images are sampled.
        test: The data set to score on.
        shots: The numbers of training images per class to try.
        seeds: How many random samples of those images to try.
        layer: The layer whose features are used, as for `embed`.
        batch_size: How many images the model gets at once.
        cache_dir: A folder that keeps the features, for later calls with the same model, layer and images.
        progress: Show a progress bar.

    Returns:
        A dict from each number of shots to the test accuracies, from 0 to 1, one for each seed.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    kv.evaluation.few_shot_transfer(kv.ViTB16(), train, test, shots=[5])[5]  # three accuracies
    ```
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
    """A Keras callback that logs the few-shot accuracy of the model being trained.

    It adds `few_shot_5` and the like, the mean over the seeds, to the epoch's logs. It reads the backbone of
    a self-supervised model and the student of a `Distiller`. It runs in one process only.

    Args:
        train: A data set with one label for each image, from which the few images are sampled.
        test: The data set to score on.
        shots: The numbers of training images per class to try.
        seeds: How many random samples of those images to try.
        every: Measure once in this many epochs.
        layer: The layer whose features are used, as for `embed`.
        batch_size: How many images the model gets at once.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    callback = kv.evaluation.FewShotCallback(train, test)
    kv.training.fine_tune(model, train, callbacks=[callback]).history["few_shot_5"]
    ```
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
            f"test has the class {train.class_names[unseen[0]]!r}, but train has no image of it; add some."
        )
    return test
