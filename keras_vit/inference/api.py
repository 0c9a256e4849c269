"""Running a model on images, for their classes, values or features."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import numbers
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit.data import ImageError, InputSpec, count_images, iter_images, prepare_image
from keras_vit.data.batches import usable_cores
from keras_vit.inference.forward import forward
from keras_vit.models import describe
from keras_vit.models.graph.views import embedding_model
from keras_vit.runtimes import Exported

# Each view compiles once, so it is kept for as long as its model lives.
_VIEWS: weakref.WeakKeyDictionary[keras.Model, dict[tuple[str, bool], keras.Model]] = (
    weakref.WeakKeyDictionary()
)
_VIEWING = threading.Lock()


@dataclass(frozen=True)
class Classification:
    """The best classes of one image, from `classify` or `iter_classify`.

    Attributes:
        source: The image's path, or its position if it has none.
        top: A list of `(class index, class name, probability)`, best first. It is empty for a skipped image.
        error: Why the image was skipped, or `None`.

    Example:

    ```python
    result = kv.classify(kv.ViTB16(), "cat.jpg")[0]
    index, name, probability = result.top[0]
    ```
    """

    source: str | int
    top: list[tuple[int, str, float]] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Output:
    """A model's output for one image, from `iter_predict` or `iter_embed`.

    Attributes:
        source: The image's path, or its position if it has none.
        values: A float32 array without a batch axis, or `None` for a skipped image.
        error: Why the image was skipped, or `None`.

    Example:

    ```python
    for output in kv.inference.iter_embed(kv.ViTB16(), "photos/", on_error="skip"):
        print(output.source, output.error or output.values.shape)
    ```
    """

    source: str | int
    values: np.ndarray | None
    error: str | None = None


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
    prepared = [image.result() for _, image in _decode_ahead(images, spec, ahead=32)]
    return np.stack(prepared) if prepared else np.zeros((0, *spec.size, spec.channels), "float32")


def iter_prepared(model: keras.Model, images: Any, batch_size: int) -> Iterator[np.ndarray]:
    """`prepare`, a batch at a time; the last may be short."""
    decoded = _decode_ahead(images, InputSpec.of(model), ahead=whole_number("batch_size", batch_size))
    while chunk := list(itertools.islice(decoded, batch_size)):
        yield np.stack([image.result() for _, image in chunk])


def classify(
    model: keras.Model,
    images: Any,
    top: int | None = 5,
    threshold: float | None = None,
    batch_size: int = 32,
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
        batch_size: How many images are read and run at once.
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
    return list(iter_classify(model, images, top, threshold, batch_size, on_error, progress))


def iter_classify(
    model: keras.Model,
    images: Any,
    top: int | None = 5,
    threshold: float | None = None,
    batch_size: int = 32,
    on_error: str = "raise",
    progress: bool = False,
) -> Iterator[Classification]:
    """Do what `classify` does, but yield each result as it comes, so that memory does not grow.

    Args:
        model: Any Keras classifier of images, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        top: The most classes to give for an image; `None` for no limit.
        threshold: Give only classes with at least this probability.
        batch_size: How many images are read and run at once.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a result with an `error`, and
            counts such images in a warning.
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
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
        raise ValueError(f"threshold={threshold!r} must be a probability, from 0 to 1.")
    described = describe(model)
    described.check_classifier()
    names, apart = described.class_names, bool(described.multi_label) or described.classes == 1
    for output in iter_outputs(model, described.input, images, batch_size, on_error, progress):
        if (scores := output.values) is None:
            yield Classification(output.source, error=output.error)
            continue
        if described.output == "logits":
            scores = probabilities(scores, apart)
        elif described.output == "scores" and abs(scores - 0.5).max() > 0.501:
            raise ValueError(
                f"The last step of {described.name!r} cannot be seen. Its outputs looked like probabilities, "
                f"but for image {output.source} they lie outside 0 to 1; end it in a keras.layers.Softmax."
            )
        best = [
            int(i)
            for i in np.argsort(-scores, kind="stable")[:top]
            if threshold is None or scores[i] >= threshold
        ]
        yield Classification(
            output.source, [(i, names[i] if names else str(i), float(scores[i])) for i in best]
        )


def predict(
    model: keras.Model, images: Any, batch_size: int = 32, progress: bool = False, on_error: str = "raise"
) -> np.ndarray:
    """Run a model on images and return its raw output, such as the values of a regression head.

    Args:
        model: Any Keras model of images with one output, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        batch_size: How many images are read and run at once.
        progress: Show a progress bar.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a row of NaN, so that the rows
            stay in the images' order, and counts such images in a warning.

    Returns:
        A float32 array, `(images, outputs)`.

    Example:

    ```python
    probabilities = kv.predict(kv.ViTB16(), "photos/")  # (images, 1000)
    ```
    """
    outputs = iter_predict(model, images, batch_size, on_error, progress)
    return _stacked(outputs, lambda: (describe(model).classes,))


def iter_predict(
    model: keras.Model, images: Any, batch_size: int = 32, on_error: str = "raise", progress: bool = False
) -> Iterator[Output]:
    """Do what `predict` does, but yield each image's output as it comes, so that memory does not grow.

    Args:
        model: Any Keras model of images with one output, or the result of `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        batch_size: How many images are read and run at once.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a result with an `error`, and
            counts such images in a warning.
        progress: Show a progress bar.

    Yields:
        One `Output` for each image, in order, whose `values` are `(outputs,)`.

    Example:

    ```python
    for output in kv.inference.iter_predict(kv.ViTB16(), "photos/"):
        print(output.source, output.values.argmax())
    ```
    """
    return iter_outputs(model, InputSpec.of(model), images, batch_size, on_error, progress)


def embed(
    model: keras.Model,
    images: Any,
    layer: str = "pre_logits",
    batch_size: int = 32,
    progress: bool = False,
    on_error: str = "raise",
    grid: bool = False,
) -> np.ndarray:
    """Compute a feature vector for each image, or for each of its patches.

    Args:
        model: A Keras classifier or backbone, or an exported backbone from `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        layer: `"pre_logits"` is the head's input, whether or not the model has that layer. Any other layer's
            name, such as `"block_5"` or `"encoder_norm"`, gives its class token, or else its mean patch.
        batch_size: How many images are read and run at once.
        progress: Show a progress bar.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a row of NaN, so that the rows
            stay in the images' order, and counts such images in a warning.
        grid: Give each patch's vector, after the final norm or at `layer`, without class token or registers.

    Returns:
        A float32 array, `(images, width)`, or `(images, rows, columns, width)` with `grid`.

    Example:

    ```python
    features = kv.embed(kv.ViTB16(), "photos/")  # (images, 768)
    ```
    """

    def shape() -> tuple[int, ...]:
        view, spec = _embedding_view(model, layer, grid), InputSpec.of(model)
        if None in view.output_shape[1:]:
            return forward(view, np.zeros((1, *spec.size, spec.channels), "float32")).shape[1:]
        return view.output_shape[1:]

    return _stacked(iter_embed(model, images, layer, batch_size, on_error, progress, grid), shape)


def iter_embed(
    model: keras.Model,
    images: Any,
    layer: str = "pre_logits",
    batch_size: int = 32,
    on_error: str = "raise",
    progress: bool = False,
    grid: bool = False,
) -> Iterator[Output]:
    """Do what `embed` does, but yield each image's features as they come, so that memory does not grow.

    Args:
        model: A Keras classifier or backbone, or an exported backbone from `load_exported`.
        images: A path, a folder, a PIL image, an array of 0..255 pixels, a data set, or a list of those.
        layer: The layer to read, as for `embed`.
        batch_size: How many images are read and run at once.
        on_error: `"raise"` stops at an unreadable image. `"skip"` gives it a result with an `error`, and
            counts such images in a warning.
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
    view, spec = _embedding_view(model, layer, grid), InputSpec.of(model)
    return iter_outputs(view, spec, images, batch_size, on_error, progress, rank=4 if grid else 2)


def _stacked(outputs: Iterator[Output], shape: Callable[[], tuple[int, ...]]) -> np.ndarray:
    """One row for each image, NaN if it was skipped. `shape` is asked only if no image tells it."""
    rows = [output.values for output in outputs]
    found = next((row.shape for row in rows if row is not None), None) or shape()
    skipped = np.full(found, np.nan, "float32")
    return np.array([skipped if row is None else row for row in rows], "float32").reshape(-1, *found)


def probabilities(logits: Any, multi_label: bool) -> np.ndarray:
    """The sigmoid of each logit, or else their softmax along the last axis."""
    if multi_label:
        return 1 / (1 + np.exp(np.minimum(-logits, 80)))
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _embedding_view(model: keras.Model, layer: str, grid: bool) -> keras.Model:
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


def _decode_ahead(
    images: Any, spec: InputSpec, ahead: int
) -> Generator[tuple[str | int, Future[np.ndarray]]]:
    """Each image in order, while threads prepare the next `ahead`."""
    pool = ThreadPoolExecutor(min(usable_cores(), 8))
    waiting: collections.deque[tuple[str | int, Future[np.ndarray]]] = collections.deque()
    try:
        for source, image in iter_images(images, spec.channels):
            waiting.append((source, pool.submit(prepare_image, image, spec)))
            if len(waiting) > ahead:
                yield waiting.popleft()
        yield from waiting
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def iter_outputs(
    model: keras.Model,
    spec: InputSpec,
    images: Any,
    batch_size: int,
    on_error: str = "raise",
    progress: bool | str = False,
    run: Callable[[keras.Model, np.ndarray, int], Any] | None = None,
    rank: int = 2,
) -> Iterator[Output]:
    """The one loop from images to a model's outputs.

    Args:
        progress: A text titles the bar, which then shows in a terminal only.
        run: Takes the place of `forward`, as `training.feeding.predict` does to span processes.
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    batch_size = limit = whole_number("batch_size", batch_size)
    if total := count_images(images, spec.channels):
        # Every batch is padded to one shape, which compiles once; equal shares keep the padding small.
        batch_size = math.ceil(total / math.ceil(total / batch_size))
        # A shape of its own repays compiling only over several batches.
        limit = batch_size if run or total > 2 * limit else limit
    decoded = _decode_ahead(images, spec, ahead=batch_size)
    skipped, seen = 0, 0
    with contextlib.closing(decoded), _bar(total, progress) as bar:
        while chunk := list(itertools.islice(decoded, batch_size)):
            # A stream of unknown length may end within its first batch.
            batch = np.zeros((batch_size if seen else len(chunk), *spec.size, spec.channels), "float32")
            errors = [
                _fill(row, image, source, on_error)
                for row, (source, image) in zip(batch, chunk, strict=False)
            ]
            values = (run or in_one_process)(model, batch, limit)
            if getattr(values, "ndim", None) != rank:
                raise ValueError(
                    f"The model {model.name!r} must have one output, of shape (batch, classes); end it in a "
                    'pooling layer, or build it with pooling="avg".'
                )
            values = np.asarray(values, "float32")
            if bar is not None:
                bar.update(len(chunk))
            seen, skipped = seen + len(chunk), skipped + sum(map(bool, errors))
            for (source, _), row, error in zip(chunk, values, errors, strict=False):
                if not error and not np.isfinite(row).all():
                    raise ValueError(
                        f"The model's output for image {source} is not finite; check its weights and dtype."
                    )
                yield Output(source, None if error else row, error)
    if skipped:
        warnings.warn(f"Skipped {skipped:,} of {seen:,} images that could not be read.", stacklevel=2)


def _bar(total: int | None, progress: bool | str) -> contextlib.AbstractContextManager[Any]:
    if not progress:  # Even a disabled bar takes a lock that all threads share.
        return contextlib.nullcontext()
    title = progress if isinstance(progress, str) else None
    return tqdm(desc=title, total=total, unit="image", leave=False, disable=None if title else False)


def _fill(row: np.ndarray, image: Future[np.ndarray], source: str | int, on_error: str) -> str | None:
    try:
        row[...] = image.result()
    except ImageError as error:
        message = (
            str(error)
            if str(source) in str(error) and isinstance(source, str)
            else f"Image {str(source).removeprefix('image ')}: {error}"
        )
        if on_error == "raise":
            raise ImageError(message) from None
        return message
    return None


def in_one_process(model: keras.Model, batch: np.ndarray, batch_size: int) -> Any:
    """`forward`, refused where it would wait for ever for the other processes."""
    if (distribution := keras.distribution.distribution()) and distribution.num_processes > 1:
        raise ValueError(
            "Images cannot be streamed through a model that spans several processes; load the run's "
            "model.keras in one process, or use keras_vit.training.feeding.predict."
        )
    return forward(model, batch, batch_size)
