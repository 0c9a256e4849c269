"""Refusing a model that rescales its pixels twice, which costs accuracy and raises no error."""

from __future__ import annotations

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.tensors import Tensor, to_numpy
from keras_vit.models.graph.calls import graph_of, has_graph
from keras_vit.models.graph.lookup import find_layers

# Standardised pixels stay well below this, and pixels from 0 to 255 never fall below its negative.
_SMALL = 32
_CHECKED: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


class _RescaledTwice(ValueError):
    pass


def check_model(model: keras.Model, shape: tuple[int, ...]) -> None:
    """Refuse any step of a user's that rescales images of that shape, in front of ours or in a stem."""
    if _CHECKED.get(model) == len(model.layers) or not _rescales_itself(model):  # A Sequential can grow.
        return
    graphed = model
    if not has_graph(model):
        images = keras.Input(shape)
        try:
            graphed = keras.Model(images, model.call(images))
        except _RescaledTwice:
            raise
        except Exception:  # A backend's own functions refuse symbolic tensors.
            graphed = None
    if graphed is None:
        if found := [each for each in model.layers if _is_scaling_layer(each)]:
            raise _twice(found[0])
    else:
        for step, inputs, _ in graph_of(graphed).calls:
            if _rescales_itself(step):
                check_front(inputs[0])
                if isinstance(step, keras.Model):
                    check_model(step, shape)
                elif stem := step.metadata.options.stem_name:
                    check_stem(next(each for each in graphed.layers if each.name == stem))
    _CHECKED[model] = len(model.layers)


def check_front(images: Tensor) -> None:
    """Refuse a symbolic tensor that is about to enter one of our models, if it was rescaled."""
    # A learned front may take rescaled pixels and give 0..255 again.
    step = (front := _model_up_to(images)) and _rescaling_step(front)
    if step and (isinstance(step, keras.layers.Normalization) or _shrinks(front)):
        raise _twice(step)


def check_stem(stem: keras.Model) -> None:
    if step := _rescaling_step(stem):
        raise ValueError(
            f"The stem {stem.name!r} rescales its input in {step.name!r}, and the model has done so before "
            "it. Pass include_preprocessing=False, which gives the stem pixels from 0 to 255."
        )


def _twice(step: Any) -> ValueError:
    return _RescaledTwice(
        f"The step {step.name!r} rescales the pixels in front of a keras_vit model, which takes 0 to 255 and "
        "rescales them itself, so all images would look alike. Remove that step, or build the keras_vit "
        "model with include_preprocessing=False."
    )


def _rescales_itself(step: Any) -> bool:
    found = find_layers(step, layers.Preprocessor) if isinstance(step, keras.Model) else [step]
    return any(isinstance(x, layers.Preprocessor) and x.metadata.options.include_preprocessing for x in found)


def _is_scaling_layer(step: Any) -> bool:
    if isinstance(step, keras.layers.Rescaling):
        return bool(np.max(step.scale) * 255 < _SMALL)
    return isinstance(step, keras.layers.Normalization)


def _model_up_to(x: Tensor) -> keras.Model | None:
    sources = keras.tree.flatten(keras.utils.get_source_inputs(x))
    from_images = len(sources) == 1 and sources[0] is not x and len(sources[0].shape) == 4
    return keras.Model(sources[0], x) if from_images else None


def _rescaling_step(model: keras.Model) -> Any:
    """The first step that rescales, unless a learned one comes before it."""
    if not has_graph(model):
        return next(filter(_is_scaling_layer, model.layers[:1]), None)
    for step, _, output in graph_of(model).calls:
        if _is_scaling_layer(step):
            return step
        if isinstance(step, keras.Model) and (inner := _rescaling_step(step)):
            return inner
        if getattr(step, "weights", None) or _rescales_itself(step):
            break
        is_image = len(getattr(output, "shape", ())) == 4
        if is_image and (front := _model_up_to(output)) and _shrinks(front):
            return step
    return None


def _shrinks(front: keras.Model) -> bool:
    """Whether an image with a black and a white half comes out as anything but pixels."""

    def run() -> np.ndarray:
        image = np.zeros([1, *(size or 64 for size in front.input_shape[1:])], "float32")
        image[:, image.shape[1] // 2 :] = 255
        return to_numpy(front(image, training=False), "float32")

    with ThreadPoolExecutor(1) as outside_any_trace:
        values = outside_any_trace.submit(run).result()
    return bool(values.max() < _SMALL or values.min() < -_SMALL)
