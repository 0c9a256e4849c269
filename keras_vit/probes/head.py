"""Finding a model's head, and starting it from a linear probe."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.checks import whole_number
from keras_vit._utils.tensors import to_numpy
from keras_vit.data import Dataset, class_checks
from keras_vit.inference.forward import forward
from keras_vit.inference.loop import even_batch_size, iter_outputs, iter_prepared, quickest_batch_size
from keras_vit.models import describe
from keras_vit.models.graph.calls import graph_of, steps_of
from keras_vit.models.graph.lookup import (
    activation_name,
    has_own_head,
    is_activation_step,
    last_model,
    last_step,
)
from keras_vit.models.views import head_input_model
from keras_vit.probes.calibration import calibrated_head
from keras_vit.probes.ridge import Targets, blocks_of_rows
from keras_vit.probes.values import value_head

# Beyond this many images, or ten a class, a better start is not worth their forward pass.
_MAX_IMAGES = 4096
# The test of mirroring costs a forward pass for each.
MIRRORED_IMAGES = 256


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
    probabilities or, for a regression, the labels' units.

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
    Probe.of(model, data, images, batch_size, verbose).start_head(class_weights)


@dataclasses.dataclass(frozen=True)
class Probe:
    """What the head of `model` is given for each image of `data`."""

    model: keras.Model
    body: keras.Model
    data: Dataset
    features: np.ndarray
    batch_size: int

    @classmethod
    def of(cls, model: keras.Model, data: Dataset, images: int | None, batch_size: int, talk: bool) -> Probe:
        """Of a stratified sample of about that many `images`. Every process calls this."""
        class_checks.check_classes(model, data)
        if not head_layers(model):
            raise ValueError(
                "The probe needs a model that ends in a keras_vit head or a Dense layer with a bias."
            )
        if not data.labelled:
            raise ValueError("The probe needs labels, and the data has none; give it labelled images.")
        body = before_head(model)
        data = sample(data, _MAX_IMAGES, None if images is None else whole_number("images", images, 2))
        size = even_batch_size(len(data), quickest_batch_size(body, describe(model).input, batch_size))
        return cls(model, body, *outputs_on(body, model, data, size, talk and "Probe"), size)

    def start_head(self, class_weights: Any) -> None:
        weights = None if class_weights is None else self.data.sample_weights(class_weights)
        set_head(self.model, *self._fit(slice(None), weights))

    def _fit(self, rows: Any, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        data, features = self.data.subset(rows), self.features[rows]
        if data.values is not None:
            return value_head(features, data.values, data.groups)
        return calibrated_head(features, targets_of(data), weights, self._multi_label)

    def survives_mirroring(self) -> bool:
        """Whether held-out images are right about as often when they are mirrored."""
        rows = np.sort(np.random.default_rng(0).permutation(len(self.data))[:MIRRORED_IMAGES])
        if len(rows) < 4:
            return False
        size, tested = self.batch_size, self.data.subset(rows)
        mirrored = np.concatenate(
            [  # Filled up, so that nothing is compiled again.
                forward(self.body, np.resize(x[:, :, ::-1], (size, *x.shape[1:])), together=True)[: len(x)]
                for x in iter_prepared(self.model, tested, size)
            ]
        ).astype("float32")
        changes = []
        for part in np.array_split(np.random.default_rng(0).permutation(len(rows)), 4):
            kernel, bias = self._fit(np.setdiff1d(np.arange(len(self.data)), rows[part]))
            truth = tested.targets(part)
            plain, turned = (x @ kernel + bias for x in (self.features[rows[part]], mirrored[part]))
            if tested.regression:
                changes.append(abs(plain - truth) - abs(turned - truth))
            else:
                changes.append(self._right(turned, truth > 0.5).astype(int) - self._right(plain, truth > 0.5))
        # The sign test at 5%, for each column of values by the changes' sizes. A false alarm costs little.
        gains = np.concatenate(changes)
        return bool(np.all(-gains.sum(axis=0) <= 1.65 * np.linalg.norm(gains, axis=0)))

    def _right(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        if self._multi_label:
            return ((logits > 0) == truth).all(axis=1)
        return truth[np.arange(len(truth)), logits.argmax(axis=1)]

    @property
    def _multi_label(self) -> bool:
        return bool(self.data.multi_label or describe(self.model).multi_label)


def sample(data: Dataset, usual: int, images: int | None = None) -> Dataset:
    """About that many `images`, with some of every class; by default `usual`, or ten for each class."""
    limit = images or max(usual, 10 * len(data.class_names))
    if len(data) <= (images or 1.5 * limit):
        return data
    with warnings.catch_warnings(action="ignore"):  # about a validation set, which this is not
        return data.with_groups(None).split(limit / len(data), group_duplicates=False)[1]


def outputs_on(
    view: keras.Model, model: keras.Model, data: Dataset, batch_size: int, progress: bool | str = False
) -> tuple[Dataset, np.ndarray]:
    """The readable images, and the vector that a view of `model` gives for each. Every process calls this."""
    vectors, read = np.empty((len(data), view.output_shape[-1]), "float32"), list[int]()
    how: dict[str, Any] = {"on_error": "skip", "progress": progress, "together": True}
    outputs = iter_outputs(view, describe(model).input, data, even_batch_size(len(data), batch_size), **how)
    for index, output in enumerate(outputs):
        if not output.error:
            vectors[len(read)] = output.values
            read.append(index)
    return data.subset(read), vectors[: len(read)]


def before_head(model: keras.Model) -> keras.Model:
    """A view of the model that gives the input of its `head_layers`."""
    if has_own_head(model):
        return head_input_model(model)
    dense = head_layers(model)[0]
    head = next(each for each in model.layers if dense in (each, getattr(each, "dense", None)))
    graph = graph_of(model)
    return graph.view(graph[head].inputs[-1])


def targets_of(data: Dataset) -> Targets:
    if data.regression:  # No image has a class.
        return Targets(data._labels, len(data.class_names))
    if data.multi_label:
        return Targets.of_blocks(map(data.targets, blocks_of_rows(np.arange(len(data)))))
    return Targets.one_hot(data.labels, len(data.class_names))


def set_head(model: keras.Model, kernel: np.ndarray, bias: np.ndarray) -> None:
    for head in head_layers(model):
        head.kernel.assign(kernel.astype("float32"))
        head.bias.assign(bias.astype("float32"))
