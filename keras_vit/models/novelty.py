"""Keeping a classifier's `Familiar` with the model, and the views that measure an image against it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_vit._utils.tensors import Tensor, to_numpy
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.layers.novelty import Familiar, Novelty, Unknown
from keras_vit.models.class_names import keep_in_head, kept_in_head
from keras_vit.models.graph.calls import graph_of
from keras_vit.models.graph.input_spec import InputSpec
from keras_vit.models.graph.lookup import head_metadata, last_model, last_step, name_holder
from keras_vit.models.views import head_input, through_last_model


def familiar_of(model: Any) -> Familiar | None:
    """`None` if the model has learned none, or has been trained since by other means."""
    has_one_output = isinstance(model, keras.Model) and last_step(model) is not None
    text = kept_in_head(last_model(model), "familiar") if has_one_output else None
    familiar = text and Familiar.from_text(text)
    return familiar if familiar and familiar.body == _body_hash(model) else None


def set_familiar(model: keras.Model, familiar: Familiar | None) -> None:
    """In place, for the weights that the model has now."""
    hashes: dict[str, Any] = {"task": _task_hash(model), "body": _body_hash(model)} if familiar else {}
    keep_in_head(model, familiar=familiar and dataclasses.replace(familiar, **hashes).to_text())


def carry_over(familiar: Familiar | None, copy: keras.Model) -> None:
    """Give a rebuilt model the original's, unless it has another head or sees its images otherwise."""
    if familiar and head_metadata(copy) and familiar.task == _task_hash(copy):
        set_familiar(copy, familiar)


def points_model(model: keras.Model) -> keras.Model:
    """A view that gives the vectors among which distances are measured."""
    return _view(model, lambda output, points: points)


def with_distance(model: keras.Model, familiar: Familiar) -> keras.Model:
    """A view whose output has one more column than the model's: the image's distance, unknown above 1."""
    joined = keras.layers.Concatenate(dtype="float32")
    return _view(model, lambda output, points: joined([output, Novelty(familiar)(points)]))


def with_unknown(model: keras.Model) -> keras.Model:
    """What an export computes: the model's output and then, if the model can tell, `Unknown`'s."""
    if not (familiar := familiar_of(model)):
        return model
    return _view(model, lambda output, points: [output, Unknown(familiar)(points)])


def _view(model: keras.Model, end: Callable[[Tensor, Tensor], Tensor]) -> keras.Model:
    if isinstance(last := last_step(model, nested=False), keras.Model):
        view = through_last_model(model, _view(last, end), "novelty")
    else:
        graph, own = graph_of(model), head_metadata(model)
        features = head_input(graph) if own else graph[name_holder(model)].inputs[-1]
        # Pretrained features are compared by their angle. A model that was cut before its last block has
        # only taps, of very different sizes, and those are compared as they are standardised.
        if own and OWN_FEATURES in own.config.taps:
            features = graph[model.get_layer("standardization")].inputs[0][:, -own.config.feature_width :]
        if not own or OWN_FEATURES in (own.config.taps or [OWN_FEATURES]):
            features = keras.layers.UnitNormalization(dtype="float32")(features)
        view = graph.view(end(graph.outputs[0], ops.cast(features, "float32")), f"{model.name}_novelty")
    view.jit_compile = model.jit_compile
    return view


def _task_hash(model: keras.Model) -> str:
    spec = InputSpec.of(model)
    geometry = spec.size, spec.channels, spec.preprocessing.keep_aspect, spec.preprocessing.crop_fraction
    bias = to_numpy(name_holder(model).weights[-1], "float32").tobytes()
    return hashlib.sha256(repr((geometry, spec.preprocessing.resize == "pad")).encode() + bias).hexdigest()[
        :16
    ]


def _body_hash(model: keras.Model) -> str:
    """Of the biases, norms and adapters. Any training changes some, and `quantize` none."""
    small = (
        each
        for each in last_model(model).weights
        if (len(each.shape) == 1 and each.name != "kernel_scale")
        or each.path.endswith(("lora/down", "lora/up", "lora_kernel_a", "lora_kernel_b"))
    )
    hashes = (hashlib.sha256(to_numpy(x, "float32").tobytes()).digest() for x in small)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:16]
