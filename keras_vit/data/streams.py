"""A user's own pipeline as batches: a `tf.data` or grain data set, or a torch loader."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.data.dataset import Dataset
from keras_vit.data.identity import digest, shortened
from keras_vit.data.images.decode import decode, to_array
from keras_vit.data.images.depth import ScaleCheck
from keras_vit.data.images.preprocess import prepare_one_of_many, rescale_in_place
from keras_vit.data.pipeline.pieces import Batch
from keras_vit.data.readers.arrays import from_arrays
from keras_vit.data.source import Source
from keras_vit.models.graph.input_spec import InputSpec

_KINDS = (
    ("tensorflow", "data.Dataset"),
    ("grain", "MapDataset"),
    ("grain", "IterDataset"),
    ("grain", "DataLoader"),
    ("torch", "utils.data.DataLoader"),
)
_KEYS = (("image", "images", "pixel_values"), ("label", "labels"))
# So many images are read through to count them, to sample them, or to find a place among them.
_QUICK_READ = 100_000
# So many images stand for a pipeline: in its identity, and for the probe, which holds them in memory.
_SAMPLE = 2048


def is_stream(source: Any) -> bool:
    """Whether this is one of the pipelines that `Stream` reads. It imports none of their libraries."""
    loaded = [(sys.modules[module], name) for module, name in _KINDS if sys.modules.get(module)]
    return any(isinstance(source, operator.attrgetter(name)(module)) for module, name in loaded)


class Stream(Source):
    """Reads a pipeline of `(images, labels)`, with optional sample weights, in batches or one by one.

    Elements may also be dicts with the keys `image` and `label`, or images alone. Images hold 0..255, with
    the channels first or last, and get the model's own resize if they are not of its size. Labels are class
    indices in the model's order, or rows of one target for each class.

    Args:
        classes: The model's; 0 ignores the labels.
        name: What to call the pipeline in messages.

    Attributes:
        labelled, multi_label: As the first batch shows."""

    def __init__(self, source: Any, spec: InputSpec, classes: int, name: str = "The data") -> None:
        self.pipeline, self.spec, self._classes, self.name = source, spec, classes, name
        with opened(self._elements()) as elements:
            images, labels, _ = next(elements, (np.zeros(0), None, None))
            if images.dtype.kind == "f":
                self._check_scale(itertools.chain([images], (element[0] for element in elements)))
        if not len(images):
            raise ValueError(f"{name} holds no images.")
        self._rows, self.labelled = len(images), labels is not None
        self.multi_label = self.labelled and bool((self._targets(labels, len(images)).sum(1) > 1.01).any())
        self._is_deep = images.dtype == np.uint16

    def __iter__(self) -> Iterator[Batch]:
        """One pass, in the pipeline's own batches: the model's input, targets (n, classes) and weights."""
        with opened(self._elements()) as elements:
            yield from itertools.starmap(self._finished, elements)

    @property
    def is_endless(self) -> bool:  # type: ignore[override]
        return self._length() == math.inf

    @functools.cached_property
    def count(self) -> int | None:  # type: ignore[override]
        """The images in a pass, with a known length's last batch as full; `None` if no end is in sight."""
        if (length := self._length()) is not None:
            return None if length == math.inf else int(length) * self._rows
        with opened(self._elements()) as elements:
            count = 0
            for count in itertools.accumulate(len(element[0]) for element in elements):
                if count > _QUICK_READ:
                    return None
        return count

    def training_batches(
        self, *, batch_size: int, start_step: int = 0, shard: tuple[int, int] = (0, 1), **_: Any
    ) -> Iterator[Batch]:
        """Pass after pass, cut into batches of one size, from the place that `start_step` had reached."""
        with opened(self._from(start_step * batch_size)) as chunks:
            yield from _cut(chunks, batch_size, shard)

    def evaluation_batches(
        self, *, batch_size: int, shard: tuple[int, int] = (0, 1), **_: Any
    ) -> Iterator[Batch]:
        """One pass in batches of one size, the last padded with rows of weight 0."""
        with opened(self) as chunks:
            yield from _cut(chunks, batch_size, shard)

    def identity(self) -> dict[str, Any]:
        # Counting the validation images could take a pass of its own.
        return {"images": self.count if self.name == "train" else None, "labels": None}

    def digests(self) -> np.ndarray:
        """Those of the first images with their labels, sorted, since a pipeline may shuffle."""
        with opened(self._elements()) as elements:
            pairs = (zip(pixels, self._targets(y, len(pixels)), strict=True) for pixels, y, _ in elements)
            first = itertools.islice(itertools.chain.from_iterable(pairs), _SAMPLE)
            return np.sort(shortened([digest(digest(image) + target.tobytes()) for image, target in first]))

    def compare(self, before: np.ndarray, now: np.ndarray, finished: bool, mending: bool) -> str:
        if np.array_equal(before, now):
            return ""
        if np.array_equal(now, self.digests()):
            return f"{self.name} gives other images or labels."
        return f"{self.name} gives other images in each pass, so it may not be the same pipeline." * finished

    def for_probe(self, count: int | None, class_names: Iterable[str], multi_label: bool) -> Dataset:
        """Up to `count` labelled images, spread over the start of a pass."""
        count = count or _SAMPLE
        reach = min(self.count or count, max(_QUICK_READ, count))
        stride, seen = math.ceil(reach / count), 0
        images: list[np.ndarray] = []
        targets: list[np.ndarray] = []
        with opened(self._elements()) as elements:
            for pixels, labels, _ in elements:
                rows = np.arange(-seen % stride, len(pixels), stride)
                images += list(pixels[rows])
                targets += list(self._targets(labels, len(pixels))[rows])
                if (seen := seen + len(pixels)) >= reach:
                    break
        labels = (np.array(targets) > 0.5).astype(np.int8) if multi_label else np.argmax(targets, axis=1)
        return from_arrays(images, labels, class_names=list(class_names), multi_label=multi_label)

    def deep_images(self, count: int) -> Iterator[tuple[str, np.ndarray]]:
        """The first images, if they have 16 bits, by name."""
        if self._is_deep:
            with opened(self._elements()) as elements:
                images = itertools.islice((image for element in elements for image in element[0]), count)
                yield from ((f"image {index} of {self.name}", image) for index, image in enumerate(images))

    def _check_scale(self, batches: Iterable[np.ndarray]) -> None:
        scale = ScaleCheck(f"The batches of {self.name.replace('The ', 'the ')}")
        for image in itertools.islice(itertools.chain.from_iterable(batches), scale.ENOUGH):
            scale.add(image)
            if scale.settled:
                return
        scale.finish()

    def _length(self) -> float | None:
        """The elements in a pass, if the pipeline knows."""
        if hasattr(self.pipeline, "cardinality"):
            length = int(self.pipeline.cardinality())
            return {-1: math.inf, -2: None}.get(length, length)
        try:
            length = len(self.pipeline)
        except TypeError:
            return None
        return math.inf if length > 2**40 else length  # grain's repeat() gives the largest integer.

    def _from(self, skipped: int) -> Iterator[Batch]:
        while True:
            seen = 0
            with opened(self._elements()) as elements:
                for element in elements:
                    first, seen = max(skipped - seen, 0), seen + len(element[0])
                    if first < len(element[0]):
                        images, targets, weights = self._finished(*element)
                        yield images[first:], targets[first:], weights[first:]
            if not seen:
                raise ValueError(f"{self.name} gave no images when it was read again; it must be repeatable.")
            skipped = max(skipped - seen, 0)
            if skipped > _QUICK_READ:
                skipped %= seen

    def _elements(self) -> Iterator[tuple[np.ndarray, Any, Any]]:
        """Images (n, height, width, channels), and labels and weights or `None`."""
        with opened(self.pipeline) as elements:
            for element in elements:
                parts = [None if part is None else to_numpy(part) for part in self._parts(element)]
                images, labels, weights = (*parts, None, None)[:3]
                if images is None or images.ndim not in (3, 4) or images.dtype.kind not in "uif":
                    raise ValueError(
                        f"{self.name} must give decoded images, (height, width, channels) or batches of "
                        f"them, and gave {'None' if images is None else (images.dtype.name, images.shape)}."
                    )
                grey_batch = self.spec.channels == 1 and images.shape[1:] == self.spec.size
                if images.ndim == 3 and grey_batch:
                    images = images[..., None]
                elif images.ndim == 3:
                    images = images[None]
                usual = (1, 3, self.spec.channels)
                if images.shape[-1] not in usual and images.shape[1] in usual:
                    images = images.transpose(0, 2, 3, 1)
                yield images, labels if self._classes else None, weights

    def _parts(self, element: Any) -> Any:
        if isinstance(element, Mapping):
            parts = [next((element[key] for key in keys if key in element), None) for keys in _KEYS]
            if parts[0] is not None:
                return parts
            found = f"a dict with the keys {list(element)}"
        elif not isinstance(element, tuple | list):
            return [element]
        elif 1 <= len(element) <= 3:
            return element
        else:
            found = f"{len(element)} parts"
        raise ValueError(
            f"{self.name} gave {found}; map it to (images, labels), or to the keys 'image' and 'label'."
        )

    def _finished(self, images: np.ndarray, labels: Any, weights: Any) -> Batch:
        spec, count = self.spec, len(images)
        if images.shape[1:] != (*spec.size, spec.channels):
            images = np.stack([prepare_one_of_many(image, spec) for image in images])
        else:
            if images.dtype.kind != "f" and images.dtype != np.uint8:  # To scale 16 bits, and check others.
                decoded = (decode(x, spec.channels, pixel_max=spec.preprocessing.pixel_max) for x in images)
                images = np.stack(list(map(to_array, decoded)), dtype="float32")
            if spec.rescale or images.dtype != np.uint8:
                images = rescale_in_place(images.astype(np.float32), spec)
        if weights is not None and np.size(weights) != count:
            raise ValueError(
                f"{self.name} gave a third part of shape {weights.shape}, which must be one sample weight "
                f"for each of the {count} images; map it to (images, labels)."
            )
        weights = np.ones(count) if weights is None else weights.reshape(count)
        return images, self._targets(labels, count), weights.astype(np.float32)

    def _targets(self, labels: Any, count: int) -> np.ndarray:
        classes = self._classes
        if labels is None:
            return np.zeros((count, classes), np.float32)
        if labels.dtype.kind in "buif":
            if labels.size == count * classes and labels.min() >= 0 and labels.max() <= 1:
                return labels.reshape(count, classes).astype(np.float32)
            if labels.size == count and np.isin(labels, np.arange(classes)).all():
                return (labels.reshape(count, 1) == np.arange(classes)).astype(np.float32)
        raise ValueError(
            f"{self.name} gave {count} images with labels of shape {labels.shape}, such as "
            f"{np.unique(labels)[-3:].tolist()}. The model has {classes} classes, so each image needs an "
            f"index from 0 to {classes - 1}, or {classes} targets from 0 to 1."
        )


def _cut(chunks: Iterator[Batch], batch_size: int, shard: tuple[int, int]) -> Iterator[Batch]:
    """This process's rows of each `batch_size`. Rows left at the end are padded with zeros."""
    index, shards = shard
    own = slice(index * batch_size // shards, (index + 1) * batch_size // shards)
    held: list[Batch] = []
    count, dtype = 0, None

    def joined() -> Batch:
        images, targets, weights = (np.concatenate(parts) for parts in zip(*held, strict=True))
        # Only some chunks may have been resized, and TensorFlow needs one type throughout.
        images = images.round().clip(0, 255) if images.dtype != dtype == np.uint8 else images
        return images.astype(dtype, copy=False), targets, weights

    for chunk in chunks:
        held.append(chunk)
        count, dtype = count + len(chunk[0]), chunk[0].dtype if dtype is None else dtype
        if count >= batch_size:
            images, targets, weights = joined()
            while len(images) >= batch_size:
                yield images[own], targets[own], weights[own]
                images, targets, weights = images[batch_size:], targets[batch_size:], weights[batch_size:]
            held, count = [(images, targets, weights)], len(images)
    if count:
        padded = [np.pad(x, [(0, batch_size - count)] + [(0, 0)] * (x.ndim - 1)) for x in joined()]
        yield padded[0][own], padded[1][own], padded[2][own]


@contextlib.contextmanager
def opened(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """An iterator whose threads and worker processes, if it has any, end with the block."""
    iterator = iter(batches)
    try:
        yield iterator
    finally:
        getattr(iterator, "close", lambda: None)()
