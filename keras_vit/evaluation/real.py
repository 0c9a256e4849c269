"""ImageNet ReaL: a prediction is right if it is any of the image's labels."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.inference.loop import iter_outputs
from keras_vit.models import describe
from keras_vit.models.graph.classes import match_classes


def real_accuracy(
    model: keras.Model, dataset: Dataset, *, batch_size: int = 32, progress: bool = False
) -> float:
    """Compute the ImageNet ReaL accuracy, by which a prediction is right if it is any of the image's labels.

    Args:
        model: A classifier for the data set's classes.
        dataset: Images with any number of labels, such as `kv.data.imagenet_real` gives. Those with none are
            left out.
        batch_size: How many images the model gets at once.
        progress: Show a progress bar.

    Returns:
        The accuracy, from 0 to 1.

    Example:

    ```python
    kv.evaluation.real_accuracy(kv.ViTB16(), kv.data.imagenet_real("imagenet/val", "real.json"))
    ```
    """
    return share_among_labels(model, labelled_images(dataset), batch_size, progress=progress)


def labelled_images(dataset: Dataset) -> Dataset:
    """The images that ReaL scores."""
    if not isinstance(dataset, Dataset) or not dataset.label_counts().any():
        raise ValueError(f"ReaL needs a data set with labels, such as imagenet_real(), not {dataset!r:.80}.")
    return dataset.subset(dataset.label_counts() > 0)


def share_among_labels(model: keras.Model, dataset: Dataset, batch_size: int, **how: Any) -> float:
    """ReaL's rule on every image of `dataset`. `how` is for `iter_outputs`."""
    (described := describe(model)).check_classifier()
    described.check_trained()
    right, columns = 0, match_classes(dataset.class_names, described.class_names, described.classes)
    for index, output in enumerate(iter_outputs(model, described.input, dataset, batch_size, **how)):
        assert output.values is not None
        right += output.values.argmax() in columns[np.flatnonzero(dataset.targets([index])[0])]
    return right / len(dataset)
