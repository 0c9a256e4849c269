"""Running a model on images, for their classes, values or features."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit.data import InputSpec
from keras_vit.inference.forward import forward
from keras_vit.inference.loop import Output, iter_outputs, iter_prepared
from keras_vit.models import describe, novelty
from keras_vit.models.views import embedding_model
from keras_vit.runtimes import Exported

# Each view compiles once, so it is kept for as long as its model lives.
_VIEWS: MutableMapping[keras.Model, dict[tuple[Any, ...], keras.Model]] = weakref.WeakKeyDictionary()
_VIEWING = threading.Lock()


@dataclass(frozen=True)
class Classification:
    """The best classes of one image, from `classify` or `iter_classify`.

    Attributes:
        source: The image's path, or its position if it has none.
        top: A list of `(class index, class name, probability)`, best first. It is empty for a skipped image.
        error: Why the image was skipped, or `None`.
        labels: The names that scoring counts as predicted: the best, or of a multi-label model each that
            reaches the threshold, by default one half.
        unknown: The image is unlike those that the classifier was fitted to, so do not trust its classes.
        distance: How unlike, where 1 is the limit. It is `None` for a model that has not learned what its
            images look like, such as a released one. An export gives 0 for every image within the limit.
        confidence: The probability that the whole answer is right: that of the best class, or of a
            multi-label model's yes or no for every class. With `top=1` and no threshold, that of the best.
        unsure: `confidence` is below `min_confidence`, so the answer is declined and `labels` is empty.

    Example:

    ```python
    result = kv.classify(kv.ViTB16(), "cat.jpg")[0]
    index, name, probability = result.top[0]
    ```
    """

    source: str | int
    top: list[tuple[int, str, float]] = field(default_factory=list)
    error: str | None = None
    labels: list[str] = field(default_factory=list)
    unknown: bool = False
    distance: float | None = None
    confidence: float | None = None
    unsure: bool = False


def prepare(model: keras.Model, images: Any) -> np.ndarray:
    """Read images and make the batch that a model expects, with its checkpoint's resize and crop.

    Args:
        model: Any Keras model of images.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.

    Returns:
        A float32 array of 0..255 pixels, `(images, height, width, channels)`. For a model with
        `include_preprocessing=False` the pixels are rescaled too.

    Example:

    ```python
    model = kv.ViTB16()
    scores = model.predict(kv.prepare(model, ["cat.jpg", "dog.png"]))
    ```
    """
    spec = InputSpec.of(model)
    none = np.zeros((0, *spec.size, spec.channels), "float32")
    return np.concatenate([none, *iter_prepared(model, images, 32)])


def classify(
    model: keras.Model,
    images: Any,
    top: int | None = 5,
    threshold: float | None = None,
    batch_size: int = 32,
    *,
    min_confidence: float | None = None,
    on_error: str = "raise",
    progress: bool = False,
) -> list[Classification]:
    """Find the most probable classes of each image.

    Args:
        model: Any Keras classifier of images, or the result of `load_exported`. Logits are turned into
            probabilities.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        top: The most classes to give for an image; `None` for no limit.
        threshold: Give only classes with at least this probability, as suits a multi-label model.
        batch_size: The most images that are read and run at once.
        min_confidence: Mark a less confident answer as `unsure`. A report gives the value for an accuracy.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a result with an `error`, and
            counts such images in a warning.
        progress: Show a progress bar.

    Returns:
        A list with one `kv.inference.Classification` for each image, in order.

    Example:

    ```python
    for result in kv.classify(kv.ViTB16(), "photos/"):
        index, name, probability = result.top[0]
        print(result.source, name, probability)
    ```
    """
    options: dict[str, Any] = {"min_confidence": min_confidence, "on_error": on_error, "progress": progress}
    return list(iter_classify(model, images, top, threshold, batch_size, **options))


def iter_classify(
    model: keras.Model,
    images: Any,
    top: int | None = 5,
    threshold: float | None = None,
    batch_size: int = 32,
    *,
    min_confidence: float | None = None,
    on_error: str = "raise",
    progress: bool = False,
) -> Iterator[Classification]:
    """Do what `classify` does, but yield each result as it comes, so that memory does not grow.

    Args:
        model: Any Keras classifier of images, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        top: The most classes to give for an image; `None` for no limit.
        threshold: Give only classes with at least this probability.
        batch_size: The most images that are read and run at once.
        min_confidence: Mark a less confident answer as `unsure`. A report gives the value for an accuracy.
        on_error: As for `classify`: `"skip"` gives an unreadable image a result with an `error`.
        progress: Show a progress bar.

    Yields:
        One `Classification` for each image, in order.

    Example:

    ```python
    for result in kv.inference.iter_classify(kv.ViTB16(), "photos/", top=1):
        print(result.source, result.top)
    ```
    """
    top = None if top is None else whole_number("top", top)
    check_probability("threshold", threshold)
    check_probability("min_confidence", min_confidence)
    described = describe(model)
    described.check_classifier()
    described.check_trained()
    names = described.class_names or tuple(map(str, range(described.classes)))
    apart = bool(described.multi_label) or described.classes == 1
    view, measures = measuring_view(model)
    outputs = iter_outputs(view, described.input, images, batch_size, on_error=on_error, progress=progress)
    for output in outputs:
        if output.values is None:
            yield Classification(output.source, error=output.error)
            continue
        scores, distance = output.values[: described.classes], float(output.values[-1]) if measures else None
        if described.output == "logits":
            scores = probabilities(scores, apart)
        elif described.output == "scores" and abs(scores - 0.5).max() > 0.501:
            raise ValueError(
                f"The last step of {described.name!r} cannot be seen. Its outputs looked like probabilities, "
                f"but for image {output.source} they lie outside 0 to 1; end it in a keras.layers.Softmax."
            )
        order = np.argsort(-scores, kind="stable")
        best = [i for i in order[:top].tolist() if threshold is None or scores[i] >= threshold]
        chosen = order[scores[order] >= (0.5 if threshold is None else threshold)] if apart else order[:1]
        found = [(i, names[i], float(scores[i])) for i in best]
        only_best = not apart or (top == 1 and threshold is None and described.classes > 1)
        confidence = float(scores[order[0]]) if only_best else confidence_in(chosen, scores)
        unsure = bool(min_confidence and confidence < min_confidence)
        labels, unknown = [] if unsure else [names[i] for i in chosen], (distance or 0) > 1
        yield Classification(output.source, found, None, labels, unknown, distance, confidence, unsure)


def check_probability(name: str, value: float | None) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= value <= 1):
        raise ValueError(f"{option(name, value)} must be a probability, from 0 to 1.")


def confidence_in(chosen: np.ndarray, scores: np.ndarray) -> float:
    """The probability that an image has these classes and no other, if each is scored on its own."""
    chances = 1 - scores.astype("float64")
    chances[chosen] = scores[chosen]
    return float(chances.clip(0, 1).prod())


def predict(
    model: keras.Model, images: Any, batch_size: int = 32, *, on_error: str = "raise", progress: bool = False
) -> np.ndarray:
    """Run a model on images and return its raw output, such as regression values or a segmentation map.

    Args:
        model: Any Keras model of images with one output, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        batch_size: The most images that are read and run at once.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a row of NaN, so that the rows
            stay in the images' order, and counts such images in a warning.
        progress: Show a progress bar.

    Returns:
        A float32 array, `(images, outputs)`, or with whatever axes the model's output has. A map covers the
        image as `prepare` gives it.

    Example:

    ```python
    probabilities = kv.predict(kv.ViTB16(), "photos/")  # (images, 1000)
    ```
    """
    outputs = iter_predict(model, images, batch_size, on_error=on_error, progress=progress)
    return _stacked(outputs, model, InputSpec.of(model))


def iter_predict(
    model: keras.Model, images: Any, batch_size: int = 32, *, on_error: str = "raise", progress: bool = False
) -> Iterator[Output]:
    """Do what `predict` does, but yield each image's output as it comes, so that memory does not grow.

    Args:
        model: Any Keras model of images with one output, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        batch_size: The most images that are read and run at once.
        on_error: As for `classify`: `"skip"` gives an unreadable image a result with an `error`.
        progress: Show a progress bar.

    Yields:
        One `Output` for each image, in order.

    Example:

    ```python
    for output in kv.inference.iter_predict(kv.ViTB16(), "photos/"):
        print(output.source, output.values.argmax())
    ```
    """
    return iter_outputs(model, InputSpec.of(model), images, batch_size, on_error=on_error, progress=progress)


def embed(
    model: keras.Model,
    images: Any,
    layer: str = "pre_logits",
    batch_size: int = 32,
    *,
    on_error: str = "raise",
    progress: bool = False,
    grid: bool = False,
) -> np.ndarray:
    """Compute a feature vector for each image, or for each of its patches.

    Args:
        model: A Keras classifier or backbone, or an exported backbone from `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        layer: `"pre_logits"` is the head's input, whether or not the model has that layer. Any other layer's
            name, such as `"block_5"` or `"encoder_norm"`, gives its class token, or else its mean patch.
        batch_size: The most images that are read and run at once.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a row of NaN, so that the rows
            stay in the images' order, and counts such images in a warning.
        progress: Show a progress bar.
        grid: Give each patch's vector, after the final norm or at `layer`, without class token or registers.

    Returns:
        A float32 array, `(images, width)`, or `(images, rows, columns, width)` with `grid`.

    Example:

    ```python
    features = kv.embed(kv.ViTB16(), "photos/")  # (images, 768)
    ```
    """
    outputs = iter_embed(model, images, layer, batch_size, on_error=on_error, progress=progress, grid=grid)
    return _stacked(outputs, embedding_view(model, layer, grid), InputSpec.of(model))


def iter_embed(
    model: keras.Model,
    images: Any,
    layer: str = "pre_logits",
    batch_size: int = 32,
    *,
    on_error: str = "raise",
    progress: bool = False,
    grid: bool = False,
) -> Iterator[Output]:
    """Do what `embed` does, but yield each image's features as they come, so that memory does not grow.

    Args:
        model: A Keras classifier or backbone, or an exported backbone from `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        layer: The layer to read, as for `embed`.
        batch_size: The most images that are read and run at once.
        on_error: As for `classify`: `"skip"` gives an unreadable image a result with an `error`.
        progress: Show a progress bar.
        grid: Give each patch's vector.

    Yields:
        One `Output` for each image, in order, whose `values` are `(width,)` or `(rows, columns, width)`.

    Example:

    ```python
    for output in kv.inference.iter_embed(kv.ViTB16(), "photos/"):
        print(output.source, output.values.shape)
    ```
    """
    view, spec = embedding_view(model, layer, grid), InputSpec.of(model)

    def checked(output: Output) -> Output:
        if output.values is not None and output.values.ndim != (3 if grid else 1):
            raise ValueError(
                f"The model {model.name!r} gives each image an array of shape {output.values.shape}, not one "
                f"vector; end it in a pooling layer, or build it with {option('pooling', 'avg')}."
            )
        return output

    return map(checked, iter_outputs(view, spec, images, batch_size, on_error=on_error, progress=progress))


def _stacked(outputs: Iterator[Output], model: keras.Model, spec: InputSpec) -> np.ndarray:
    """One row for each image, NaN if it was skipped."""
    rows = [output.values for output in outputs]
    if (found := next((row.shape for row in rows if row is not None), None)) is None:
        found = forward(model, np.zeros((1, *spec.size, spec.channels), "float32")).shape[1:]
    skipped = np.full(found, np.nan, "float32")
    return np.array([skipped if row is None else row for row in rows], "float32").reshape(-1, *found)


def probabilities(logits: Any, multi_label: bool) -> np.ndarray:
    """The sigmoid of each logit, or else their softmax along the last axis."""
    if multi_label:
        return 1 / (1 + np.exp(np.minimum(-logits, 80)))
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def measuring_view(model: Any) -> tuple[Any, bool]:
    """The classifier with each image's distance as a last column, if it can tell; and whether it can."""
    if isinstance(model, Exported):
        return model.with_distance(), model.description.unknown
    if not (familiar := novelty.familiar_of(model)):
        return model, False
    with _VIEWING:
        key, views = (familiar.task, familiar.body, familiar.limit), _VIEWS.setdefault(model, {})
        if key not in views:
            views[key] = novelty.with_distance(model, familiar)
        return views[key], True


def embedding_view(model: keras.Model, layer: str, grid: bool = False) -> keras.Model:
    """The model that gives what `embed` returns."""
    if isinstance(model, Exported):
        if grid or layer != "pre_logits" or model.description.output != "features":
            raise ValueError(
                f"{model.name} is an exported file, which has only its output; to embed with a file, export "
                "a backbone that has pooling."
            )
        return model
    with _VIEWING:
        view = _VIEWS.get(model, {}).get((layer, grid)) or embedding_model(model, layer, grid)
        if view is not model:
            _VIEWS.setdefault(model, {})[layer, grid] = view
    return view
