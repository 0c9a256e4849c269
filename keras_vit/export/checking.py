"""Running an export beside its model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_vit import layers
from keras_vit._utils.options import option
from keras_vit.data import ImageError, InputSpec, iter_images, unlabelled
from keras_vit.data.any_images import count_images
from keras_vit.data.images.preprocess import prepare_one_of_many
from keras_vit.data.leaks import Seen
from keras_vit.data.reading import map_images
from keras_vit.export.agreement import Agreement, as_rows, count_changes, split
from keras_vit.inference.api import measuring_view, prepare
from keras_vit.inference.forward import forward
from keras_vit.layers.residual import ResidualBlock
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.lookup import find_layers, output_activation
from keras_vit.runtimes import Exported

_IMAGES, _BATCH_SIZE = 4, 8
# Of the relative error. Rounding can tip a near tie in token merging, and half precision rounds everything.
_EXACT, _ROUNDED, INT8_LIMIT = 1e-3, 0.1, 0.5
# The smallest margins are about 0.6 of the median on training photos, and 0.1 on new ones.
_CLOSE_CALL = 0.4
# No rounding excuses an export that passes a picture at this distance.
_FOREIGN = 1.25


def random_pictures(spec: InputSpec) -> np.ndarray:
    """Four smooth ones."""
    planes = np.random.default_rng(0).integers(0, 256, (_IMAGES, spec.channels, 6, 6), "uint8")
    images = [
        np.dstack(
            [np.array(Image.fromarray(p).resize(spec.size[::-1], Image.Resampling.BICUBIC)) for p in each]
        )
        for each in planes
    ]
    return prepare(spec, images)


def foreign_pictures(model: keras.Model, spec: InputSpec) -> np.ndarray:
    """Blank frames, noise and random pictures, as far as the model calls them clearly unknown."""
    view, measures = measuring_view(model)
    noise = np.random.default_rng(0).integers(0, 256, (*spec.size, spec.channels), "uint8")
    plain = prepare(spec, [noise, *(np.full_like(noise, level) for level in (0, 128, 255))])
    batches = (plain, random_pictures(spec)) * measures
    return np.concatenate([plain[:0], *(x[forward(view, x)[:, -1] > _FOREIGN] for x in batches)])


def lets_pass(exported: Exported, foreign: np.ndarray) -> bool:
    return bool(len(foreign)) and not (exported.with_distance().predict_on_batch(foreign)[:, -1] > 1).all()


def read_photos(name: str, images: Any, spec: InputSpec, limit: int, seen: Seen | None = None) -> np.ndarray:
    """A random `limit` of `images`, or a stream's first, prepared and shuffled. Folders are often sorted.

    Those that the model has `seen` are left out: their answers survive errors that change a new photo's.
    """
    rng, total = np.random.default_rng(0), count_images(images, spec.channels) or limit
    chosen = set(rng.permutation(total)[:limit].tolist())
    # One more, since the check of the pixels' scale comes after the last image.
    items = enumerate(itertools.islice(iter_images(images, spec.channels), total + 1))
    sample: Iterable[Any] = (x for i, x in items if i in chosen)
    if seen and len(seen.digests) and (sample := list(sample)):
        learned = seen.covers(unlabelled([image for _, image in sample]))
        if not (sample := list(itertools.compress(sample, ~learned))):
            raise ValueError(f"The model learned from all the photos of {option(name)}; give it new ones.")
    read = list(map_images(lambda _, x: prepare_one_of_many(x, spec), sample))
    photos = [x for _, x in read if not isinstance(x, ImageError)]
    errors = [x for _, x in read if isinstance(x, ImageError)]
    if not photos:
        raise errors[0] if errors else ValueError(f"{name} is empty; pass some photos, or None.")
    if errors:
        warnings.warn(
            f"Skipped {len(errors):,} of the photos, which could not be read: {errors[0]}", stacklevel=3
        )
    return np.array([photos[index] for index in rng.permutation(len(photos))], "float32")


def agreement_on(
    model: keras.Model, described: ModelDescription, exported: Exported, photos: np.ndarray
) -> Agreement:
    batches = [photos[start : start + _BATCH_SIZE] for start in range(0, len(photos), _BATCH_SIZE)]
    exact, found = (
        np.vstack([as_rows(forward(each, batch, _BATCH_SIZE)) for batch in batches])
        for each, _ in map(measuring_view, (model, exported))
    )
    return count_changes(described, exact, found)


def compare(model: keras.Model, exported: Exported, photos: np.ndarray) -> float:
    """The relative error of the export, run at batch 1 and 3. Raises if it is more than its kind explains."""
    batch = np.resize(photos[:_IMAGES], (_IMAGES, *photos.shape[1:]))
    view, file = measuring_view(model)[0], exported.with_distance()
    expected = [np.asarray(each, "float64") for each in keras.tree.flatten(forward(view, batch))]
    try:
        parts = [keras.tree.flatten(file.predict_on_batch(part)) for part in (batch[:1], batch[1:])]
    except Exception as error:  # Each runtime has errors of its own.
        raise ValueError(
            f"The export does not run, so it was not kept; try another backend. {error}"
        ) from error
    found = [np.concatenate(halves).astype("float64") for halves in zip(*parts, strict=True)]
    if [each.shape for each in found] != [each.shape for each in expected]:
        raise ValueError("The export's outputs have other shapes than the model's, so it was not kept.")
    if not all(np.isfinite(each).all() for each in expected):
        raise ValueError("The model's output is not finite, so nothing was exported; check its weights.")
    strayed = 0.0
    if view is not model:
        (expected[0], was), (found[0], now) = (split(describe(model), x[0]) for x in (expected, found))
        strayed = np.sqrt(np.mean((now / was - 1) ** 2))
    worst = float(np.max([relative_error(model, *pair) for pair in zip(expected, found, strict=True)]))
    rounded = exported.description.quantize
    way_out = f"leave out {option('quantize')}" if rounded else "try another format or backend"
    if not (largest := np.max([worst, strayed])) <= (limit := _limit(model, exported)):
        raise ValueError(
            f"The export differs from the model by {largest:.2g} of its output, where {limit:g} is allowed, "
            f"so it was not kept; {way_out}."
        )
    if lets_pass(exported, foreign_pictures(model, exported.image_input)):
        raise ValueError(f"The export passes pictures that are unknown, so it was not kept; {way_out}.")
    return worst


def relative_error(model: keras.Model, expected: np.ndarray, found: np.ndarray) -> float:
    """The root mean square of the difference, over that of the model's output."""
    if activation := output_activation(model):  # Probabilities near 0 and 1 would hide any error.
        expected, found = _logits(expected, activation), _logits(found, activation)
    elif describe(model).output == "values":  # So would a column in larger units.
        sizes = np.sqrt(np.mean(expected**2, axis=0)).clip(1e-20)
        expected, found = expected / sizes, found / sizes
    difference, size = (np.sqrt(np.mean(each**2)) for each in (found - expected, expected))
    return float(difference / max(size, 0.01))


def hidden_loss(described: ModelDescription, exact: np.ndarray, found: np.ndarray) -> float:
    """If a classifier is sure of nearly every photo, the share of its margin that `found` loses; else 0.

    Such photos, as of its training set, keep their answers under errors that change those of new ones. On
    B/16, the share that its surest photos lose is near the share of all its answers that change.
    """
    several = described.classes > 1 and (described.multi_label or described.output == "sigmoid")
    if several or described.output not in ("softmax", "sigmoid", "logits"):
        return 0.0
    logits = (x if described.output == "logits" else _logits(x, described.output) for x in (exact, found))
    was, now = (abs(x) if described.classes == 1 else np.diff(np.sort(x)[:, -2:]) for x in logits)
    closest, typical = np.quantile(was, [0.05, 0.5])
    return float((was - now).clip(0).mean() / typical) if closest > _CLOSE_CALL * typical else 0.0


def _logits(probabilities: np.ndarray, activation: str) -> np.ndarray:
    if activation == "sigmoid":
        # float32 resolves little near 1.
        clipped = probabilities.clip(1e-20, 1 - 1e-3)
        return np.log(clipped / (1 - clipped))
    logits = np.log(probabilities.clip(1e-20))
    return logits - logits.mean(axis=-1, keepdims=True)


def _limit(model: keras.Model, exported: Exported) -> float:
    if exported.description.tuning:  # It kept the limit for int8 on many photos; four may stray further.
        return 2 * INT8_LIMIT
    if exported.description.quantize:
        return INT8_LIMIT
    rounds = any(
        isinstance(layer, layers.MergingBlock) or layer.compute_dtype != "float32"
        for layer in find_layers(model, ResidualBlock)
    )
    # GPUs and TPUs round float32 products, and the export runs on the CPU.
    device = keras.ops.zeros(()).device
    return _ROUNDED if rounds or "cpu" not in str(getattr(device, "platform", device)).lower() else _EXACT
