"""Starting a new head from a linear probe, scaled to give calibrated probabilities."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit.checks import whole_number
from keras_vit.data import Dataset
from keras_vit.evaluation.ridge import PENALTY, Targets, blocks_of_rows, fit_ridge, mean_and_deviation
from keras_vit.inference import iter_outputs, probabilities
from keras_vit.models import describe, has_own_head, head_input_model
from keras_vit.models.graph.lookup import activation_name, is_activation_step, last_model, last_step, steps_of
from keras_vit.tensors import to_numpy
from keras_vit.training import class_checks, feeding

# Beyond this many images, or ten a class, a better start is not worth their forward pass.
_MAX_IMAGES = 4096
_MIN_SCALE, _MAX_SCALE = 0.1, 1000.0
# Classes count as even while the largest is at most this many times the smallest.
_EVEN_CLASSES = 1.5
# Above this many images times classes, a sample of the images sets the scale.
_MAX_SCORES = 2**24


def head_layers(model: keras.Model) -> list[keras.layers.Dense]:
    """The dense layers that give the logits: ours, or a user's last. Empty if the model ends otherwise."""
    if has_own_head(model):
        return [each.dense for each in last_model(model).layers if isinstance(each, layers.ClassifierHead)]
    last = last_step(model, nested=False)
    allowed: tuple[str, ...] = ("linear", "softmax", "sigmoid")
    if is_activation_step(last) or (
        isinstance(last, keras.layers.Activation) and activation_name(last) == "linear"
    ):
        last, allowed = [None, *steps_of(model)][-2], ("linear",)
    last = last.dense if isinstance(last, layers.ClassifierHead) else last
    usable = isinstance(last, keras.layers.Dense) and last.use_bias and activation_name(last) in allowed
    return [last] if usable else []


def has_new_head(model: keras.Model) -> bool:
    """Whether the head has never been trained: ours starts at zero, and Keras's with a zero bias."""
    heads = head_layers(model)
    if heads and has_own_head(model):
        return not to_numpy(heads[0].kernel).any()
    return bool(heads) and not to_numpy(heads[0].bias).any()


def start_from_probe(
    model: keras.Model,
    data: Dataset,
    *,
    class_weights: Any = None,
    images: int | None = None,
    batch_size: int = 16,
    verbose: bool = True,
) -> None:
    """Set a model's head, in place, to the linear probe: a ridge regression from its features to the labels.

    This takes one pass over the images and no gradient steps. The head is scaled to give calibrated
    probabilities.

    Args:
        model: A classifier that ends in a keras_vit head, or in a `Dense` layer with a bias.
        data: A labelled data set with the model's classes.
        class_weights: `"balanced"`, a dict by class name, or one weight for each class.
        images: Use a stratified sample of about this many images, with at least one of every class. By
            default it is 4,096, or ten for each class if that is more.
        batch_size: How many images the model gets at once.
        verbose: Show a progress bar in a terminal.

    Example:

    ```python
    train = kv.data.from_folder("parts/")
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    kv.training.start_from_probe(model, train)
    ```
    """
    described = describe(model)
    class_checks.check_classes(described, data)
    if not (heads := head_layers(model)):
        raise ValueError(
            "The probe needs a model that ends in a keras_vit head or a Dense layer with a bias."
        )
    if not data.labelled:
        raise ValueError("The probe needs labels, and the data has none; give it labelled images.")
    limit = (
        max(_MAX_IMAGES, 10 * len(data.class_names)) if images is None else whole_number("images", images, 2)
    )
    if len(data) > (1.5 * limit if images is None else limit):
        with warnings.catch_warnings(action="ignore"):  # about a validation set, which this is not
            data = data.with_groups(None).split(limit / len(data))[1]
    body = before_head(model)
    features = np.empty((len(data), heads[0].kernel.shape[0]), "float32")
    read: list[int] = []
    how = batch_size, "skip", verbose and "Probe", feeding.predict
    for index, output in enumerate(iter_outputs(body, described.input, data, *how)):
        if not output.error:
            features[len(read)] = output.values
            read.append(index)
        elif len(read) == index:  # The loop counts any further ones.
            warnings.warn(f"The probe skips an unreadable image. {output.error}", stacklevel=2)
    data = data.subset(read)
    kernel, bias = calibrated_head(
        features[: len(read)],
        targets_of(data),
        None if class_weights is None else data.sample_weights(class_weights),
        multi_label=bool(data.multi_label or described.multi_label),
    )
    set_head(model, kernel, bias)


def before_head(model: keras.Model) -> keras.Model:
    """A view of the model that gives the input of its `head_layers`."""
    if has_own_head(model):
        return head_input_model(model)
    dense = head_layers(model)[0]
    head = next(each for each in model.layers if dense in (each, getattr(each, "dense", None)))
    return keras.Model(model.inputs[0], head.input)


def targets_of(data: Dataset) -> Targets:
    if data.multi_label:
        return Targets.of_blocks(map(data.targets, blocks_of_rows(np.arange(len(data)))))
    return Targets.one_hot(data.labels, len(data.class_names))


def set_head(model: keras.Model, kernel: np.ndarray, bias: np.ndarray) -> None:
    for head in head_layers(model):
        head.kernel.assign(kernel.astype("float32"))
        head.bias.assign(bias.astype("float32"))


def calibrated_head(
    features: np.ndarray,
    targets: np.ndarray | Targets,
    weights: np.ndarray | None = None,
    multi_label: bool = False,
    penalty: float = PENALTY,
    groups: np.ndarray | None = None,
    min_deviation: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel (width, classes) and bias (classes,) of a ridge regression whose scores serve as logits.

    Ridge scores lie between -1 and 1, which as logits are far too timid; training would spend its first steps
    on that. One scale, and a shift for each class, minimise the cross-entropy of the leave-one-out scores.
    With `groups`, a number for each image, whole groups are left out.
    """
    if not all(np.isfinite(block).all() for block in blocks_of_rows(features)):
        raise ValueError("The model's features hold NaN or infinity; check its weights and the images.")
    targets, count = Targets.of(targets), len(features)
    weights = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if np.count_nonzero(weights) < 2:
        raise ValueError(
            "The probe needs at least two images with a weight above 0; add images, or pass probe=False."
        )
    weights = weights / weights.mean()
    labels, classes, rows = targets.labels, targets.classes, np.arange(count)
    if sampled := count * classes > _MAX_SCORES:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[
            : max(_MAX_SCORES // 4 // classes, 256)
        ]
    if min_deviation is None:
        min_deviation = least_deviation(mean_and_deviation(features)[1])
    groups = distinct_groups(groups, weights)
    ridge = fit_ridge(features, targets, weights, min_deviation, rows, penalty, groups)

    # Only what the features add to a class's base rate is scaled.
    positive = np.bincount(labels.values, weights[labels.owners()], classes)
    evidence = ridge.left_out - base_left_out(targets, weights, groups, rows)
    base, truth, weights = 2 * positive / count - 1, targets.dense(rows), weights[rows]
    # Leaving out the only group of a class leaves no class.
    alone = truth[:, np.bincount(labels.merged(groups).values, minlength=classes) == 1].any(axis=1)
    evidence[alone] = ridge.scores(features[rows[alone]]) - base

    def smoothed(share: np.ndarray) -> np.ndarray:
        """Platt's prior: no mistake in n images is not certainty, and would ask for an infinite scale."""
        towards = (1 - 2 * share) / classes if multi_label else (1 - classes * share) / max(classes - 1, 1)
        return share + towards / (count + 2)

    smooth, rate, present = smoothed(truth), smoothed(positive / count), positive[positive > 0]
    mass = rate * weights.sum()

    def shifts(logits: np.ndarray) -> np.ndarray:
        # A sample lacks most classes, so there each keeps the shift of its base rate.
        if multi_label:
            shift, pooled = (np.log(rate / (1 - rate)), np.sum) if sampled else (0, np.asarray)
            logits = logits + shift
            reach, wanted = np.abs(logits).max() + 30, pooled(weights @ smooth)
            return shift + _root(
                lambda more: pooled(weights @ probabilities(logits + more, True)) - wanted, -reach, reach, 20
            )
        shift = np.log(mass)
        # Ridge favours common classes. Among even ones fitted shifts add only noise to the paper's probe.
        for _ in range(30 if not sampled and present.max() > _EVEN_CLASSES * present.min() else 0):
            shift += np.log(mass / np.maximum(weights @ probabilities(logits + shift, False), 1e-30))
        return shift - shift.mean()

    def slope(log_scale: np.ndarray) -> np.ndarray:
        logits = np.exp(log_scale) * evidence
        errors = probabilities(logits + shifts(logits), multi_label) - smooth
        return np.sum(weights @ (errors * evidence))

    # Ridge scores shrink with each class's share of the images.
    largest = _MAX_SCALE if classes <= 1000 else 10.0 * classes
    scale = np.exp(_root(slope, np.log(_MIN_SCALE), np.log(largest), halvings=12))
    return scale * ridge.kernel, scale * (ridge.bias - base) + shifts(scale * evidence)


def least_deviation(deviations: np.ndarray) -> float:
    """A nearly constant feature would get a huge weight, and throw the logits once training moved it."""
    return 0.1 * float(deviations.mean())


def distinct_groups(groups: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """The groups numbered from 0. Each image is its own, unless at least two groups have a weight."""
    if groups is None or len(np.unique(groups[weights > 0])) < 2:
        return np.arange(len(weights))
    return np.unique(groups, return_inverse=True)[1]


def base_left_out(targets: Targets, weights: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the mean target of +1 and -1 outside its group, (rows, classes)."""
    owners, values = targets.labels.owners(), targets.labels.values
    wanted, places = np.unique(groups[rows], return_inverse=True)
    inside, among = np.zeros((len(wanted), targets.classes)), np.isin(groups[owners], wanted)
    np.add.at(inside, (np.searchsorted(wanted, groups[owners[among]]), values[among]), weights[owners[among]])
    outside = np.bincount(values, weights[owners], targets.classes) - inside[places]
    return 2 * outside / (weights.sum() - np.bincount(groups, weights)[groups[rows], None]) - 1


def _root(rising: Callable[[np.ndarray], np.ndarray], low: Any, high: Any, halvings: int) -> np.ndarray:
    """Bisection, on each element if `rising` gives several."""
    for _ in range(halvings):
        middle = (low + high) / 2
        above = rising(middle) > 0
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return (low + high) / 2
