"""How a model differs from the one that its metadata describes."""

from __future__ import annotations

from collections.abc import Iterator

import keras

from keras_vit import layers
from keras_vit.layers.base import Composite, overrides, settings_of
from keras_vit.models.families import plan_of
from keras_vit.models.graph.calls import graph_of, has_graph, steps_of
from keras_vit.models.graph.lookup import own_preprocessor
from keras_vit.models.substitutes import Copy


def holders(model: keras.Model, kind: type) -> Iterator[keras.Model]:
    """`model` and the models nested in it, if they have such a layer at their own top level."""
    if any(isinstance(layer, kind) for layer in model.layers):
        yield model
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from holders(layer, kind)


def substitutes_in(model: keras.Model) -> dict[str, Copy]:
    """The layers of one of our flat models that have the name of ours but another class or other settings."""
    first = own_preprocessor(model)
    plan, found = plan_of(first.metadata, _ends_in_predictions(model)), {}
    for layer in model.layers:
        if (stock := plan.layers.get(layer.name)) is None or layer.name == first.metadata.options.stem_name:
            continue
        if type(layer) is not type(stock) or overrides(layer) or settings_of(layer) != settings_of(stock):
            found[layer.name] = Copy(layer, stock)
    return found


def own_layers(model: keras.Model) -> dict[str, str]:
    """By layer name, what a user put in the place of our layers, such as `{"block_0": "MyBlock"}`."""
    ours = (x for holder in holders(model, Composite) for x in holder.layers if isinstance(x, Composite))
    found = {layer.name: ", ".join(classes) for layer in ours if (classes := overrides(layer))}
    for holder in holders(model, layers.Preprocessor):
        found |= {name: str(copy) for name, copy in substitutes_in(holder).items()}
    return found


def refuse_own_layers(model: keras.Model, what: str, way_out: str, among: tuple[str, ...] = ("",)) -> None:
    """Raise a `ValueError` for the first of `own_layers` whose name begins with one of `among`."""
    for name, classes in own_layers(model).items():
        if name.startswith(among):
            raise ValueError(f"{what} cannot honour your own {classes} in the layer {name!r}; {way_out}.")


def first_difference(model: keras.Model) -> str | None:
    """Where the graph is not wired as its metadata says, in words; `None` if it is."""
    steps = steps_of(model)
    if not (has_graph(model) and isinstance(steps[0], layers.Preprocessor)):
        return "has layers of its own in front, or holds the keras_vit model inside it"
    plan, graph = plan_of(steps[0].metadata, _ends_in_predictions(model)), graph_of(model)
    sources = graph.sources()
    for step, inputs, _ in graph.calls:
        if {sources[id(x)] for x in inputs} != plan.inputs.get(step.name):
            return f"has a step of its own, {step.name!r} ({type(step).__name__})"
    if [sources[id(x)] for x in graph.outputs] != plan.ends:
        return "was cut"
    last, stock = graph.calls[-1].step, plan.layers[graph.calls[-1].step.name]
    return None if isinstance(last, type(stock)) else f"ends in a {type(last).__name__} of its own"


def can_rebuild(model: keras.Model) -> bool:
    """Whether the model is one of ours, neither cut nor extended, so that surgery can build it again."""
    return first_difference(model) is None


def is_as_built(model: keras.Model) -> bool:
    """Whether the model computes just what its metadata says, so that a shortcut may stand in for it."""
    return can_rebuild(model) and not substitutes_in(model)


def _ends_in_predictions(model: keras.Model) -> bool:
    return isinstance(model.layers[-1], layers.Predictions)
