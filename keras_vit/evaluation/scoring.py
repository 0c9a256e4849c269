"""How well a classifier does on a labelled data set."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit._utils.checks import check_share, whole_number
from keras_vit._utils.options import advice, option
from keras_vit.data import Dataset, class_checks, learned
from keras_vit.data.labels import preview
from keras_vit.data.leaks import Seen
from keras_vit.data.streams import Stream, is_stream, opened
from keras_vit.evaluation.regression import RegressionReport
from keras_vit.evaluation.result import Report, Tally
from keras_vit.inference.api import check_probability, measuring_view, probabilities
from keras_vit.inference.forward import forward
from keras_vit.inference.loop import Output, iter_outputs
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.classes import match_classes


def report(
    model: keras.Model,
    dataset: Any,
    *,
    threshold: float = 0.5,
    min_confidence: float | None = None,
    batch_size: int = 32,
    progress: bool = False,
    score_seen: bool = False,
) -> Any:
    """Score a classifier on a data set, with its own preprocessing. Classes are matched by name.

    Images that the model learned from in a run of ours are left out, with their near-duplicates and groups.

    Args:
        model: Any Keras classifier, or an exported file. A lone sigmoid scores the class that it is named
            for, or else the second of two.
        dataset: A labelled `Dataset`; or a `tf.data` or grain data set or a torch loader of 0..255 images
            and labels in the model's order.
        threshold: The score from which a sigmoid's class counts as predicted.
        min_confidence: Also give the figures of the answers that `classify` keeps with this value.
        batch_size: How many images the model gets at once.
        progress: Show a progress bar.
        score_seen: Score those images too. The score is then higher than new images will get.

    Returns:
        A `Report` or, for data that was read with `regression=True`, a `RegressionReport`.

    Example:

    ```python
    model = kv.load_pretrained("run/")
    result = kv.evaluation.report(model, kv.data.from_folder("test_photos/"))
    print(result)
    result.save("report", model)
    ```
    """
    if not (is_stream(dataset) or (isinstance(dataset, Dataset) and dataset.labelled and len(dataset))):
        raise ValueError(
            "report needs one labelled data set from keras_vit.data, tf.data or grain, or a torch loader, "
            f"not {dataset!r:.80}."
        )
    check_share("threshold", threshold)
    check_probability("min_confidence", min_confidence)
    described, count = describe(model), len(dataset) if isinstance(dataset, Dataset) else 0
    if count and dataset.regression:
        class_checks.check_values(described, dataset, ordered=False)
        if min_confidence is not None:
            raise ValueError(f"A regression has no confidence; leave out {option('min_confidence')}.")
    else:
        described.check_classifier()
    if count:
        class_checks.check_order(described, dataset)
        seen = Seen() if score_seen else learned.seen_by(model, scored=dataset)
        dataset = dataset.subset(learned.new_images(seen, dataset, together=False))
    result = score(model, dataset, whole_number("batch_size", batch_size), threshold, progress=progress)
    if isinstance(result, Report):
        result = dataclasses.replace(result, min_confidence=min_confidence)
    return dataclasses.replace(result, left_out=count and count - len(dataset))


def score(
    model: keras.Model, dataset: Any, batch_size: int, threshold: float = 0.5, **how: Any
) -> Report | RegressionReport:
    """`report` on every image. `how` is for `iter_outputs`."""
    (described := describe(model)).check_trained()
    if isinstance(dataset, Dataset) and dataset.regression:
        found = iter_outputs(model, described.input, dataset, batch_size, **how)
        named = dataset.with_classes(described.class_names or dataset.class_names)
        return RegressionReport(named, np.array([output.values for output in found]))
    border = math.log(threshold / (1 - threshold)) if described.output == "logits" else threshold
    view, measures = measuring_view(model)
    if isinstance(dataset, Dataset):
        outputs = iter_outputs(view, described.input, dataset, batch_size, **how)
        names, kinds, rows = _from_dataset(described, dataset, outputs)
    else:
        names, kinds, rows = _from_stream(view, described, dataset, batch_size, how.get("progress", False))
    distances = []
    tallies = [Tally(names, kind, border) for kind in kinds if not kind or described.multi_label is not False]
    for values, truth in rows if tallies else ():
        row = values[: described.classes]
        distances += list(values[described.classes :])
        if not (tallies := [tally for tally in tallies if tally.multi_label or len(truth) == 1]):
            break
        for tally in tallies:
            scores = row.astype("float64")
            if described.output == "logits":
                apart = bool(tally.multi_label or described.multi_label or len(row) == 1)
                scores = probabilities(scores, apart)
            if len(row) < len(names):
                # One sigmoid decides between two classes; the threshold moves the border between them.
                tally.add(np.array([border, row[0]]), np.array([1 - scores[0], scores[0]]), truth)
            else:
                tally.add(row, scores, truth)
    if not tallies:
        way = advice('classifier_activation="sigmoid"', "keras-vit finetune --multi_label")
        raise ValueError(f"The data is multi-label and the model is not; build it with {way}.")
    decides = tallies[0].multi_label or described.classes == 1
    images = dataset if isinstance(dataset, Dataset) else None
    result = tallies[0].result(images, threshold if decides else None)
    return dataclasses.replace(result, distances=np.array(distances)) if measures else result


# The classes' names, whether the data may be multi-label, and each image's output and true classes.
_Read = tuple[tuple[str, ...], tuple[bool, ...], Iterator[tuple[Any, np.ndarray]]]


def _from_dataset(described: ModelDescription, dataset: Dataset, outputs: Iterator[Output]) -> _Read:
    names, classes = described.class_names or (), described.classes
    if classes == 1 and not dataset.multi_label:
        others = [name for name in dataset.class_names if name not in names]
        if names and len(others) != 1:
            raise ValueError(
                f"The model's one output scores {names[0]!r}, so the data needs that class and one other, "
                f"not {preview(dataset.class_names)}."
            )
        names, classes = (*others, *names) if names else (), 2
    columns = match_classes(dataset.class_names, names, classes)
    names = names or (dataset.class_names if len(columns) == classes else tuple(map(str, range(classes))))
    rows = (
        (output.values, columns[np.flatnonzero(dataset.targets([i])[0])]) for i, output in enumerate(outputs)
    )
    return names, (dataset.multi_label,), rows


def _from_stream(
    model: keras.Model, described: ModelDescription, source: Any, batch_size: int, progress: bool
) -> _Read:
    names = described.class_names or tuple(map(str, range(max(described.classes, 2))))
    names = (f"not {names[0]}", *names) if len(names) == 1 else names
    stream = Stream(source, described.input, len(names), "dataset")
    if stream.is_endless or not stream.labelled:
        raise ValueError("dataset must give (images, labels) and come to an end; leave out any repeat().")

    def rows() -> Iterator[tuple[Any, np.ndarray]]:
        with opened(stream.evaluation_batches(batch_size=batch_size)) as batches:
            for images, targets, weights in tqdm(batches, unit="batch", leave=False) if progress else batches:
                outputs = np.asarray(forward(model, images.astype("float32"), batch_size), "float32")
                for output, target in zip(outputs[weights > 0], targets[weights > 0], strict=True):
                    if not np.isfinite(output).all():
                        raise ValueError(
                            "The model's output is not finite; check its weights and the images."
                        )
                    is_one = abs(target.sum() - 1) < 0.01  # Perhaps smoothed.
                    yield output, target.argmax(0, keepdims=True) if is_one else np.flatnonzero(target > 0.5)

    # Only a whole pass shows whether every image of a pipeline has one label.
    return names, (False, True), rows()
