"""The tensors that enter and leave each step of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from keras_vit._utils.tensors import Tensor


def steps_of(model: keras.Model) -> list[Any]:
    """What a graph computes after its input, in order: layers, and the `keras.ops` that `layers` omits.

    Empty for a subclassed model, whose order cannot be known.
    """
    if isinstance(model, keras.Sequential):
        return list(model.layers)
    steps = model.operations if isinstance(model, keras.Function) else []
    return [step for step in steps if not isinstance(step, keras.layers.InputLayer)]


def has_graph(model: keras.Model) -> bool:
    """Whether `graph_of` can read it: it is Functional or Sequential, and built."""
    return bool(steps_of(model) and model.built)


class Call(NamedTuple):
    step: Any
    inputs: list[Tensor]
    output: Any


@dataclass(frozen=True)
class Graph:
    """A built Functional or Sequential model's calls, in order."""

    inputs: list[Tensor]
    calls: list[Call]
    outputs: list[Tensor]

    def __getitem__(self, step: Any) -> Call:
        """The last call of that step."""
        return next(call for call in reversed(self.calls) if call.step is step)

    def sources(self) -> dict[int, str]:
        """By a tensor's `id`, the name of the step that gives it; `""` for an input."""
        made = {id(each): call.step.name for call in self.calls for each in keras.tree.flatten(call.output)}
        return made | dict.fromkeys(map(id, self.inputs), "")

    def view(self, output: Any, name: str | None = None) -> keras.Model:
        """A model that shares the layers and ends at `output`."""
        return keras.Model(self.inputs[0], output, name=name)


def graph_of(model: keras.Model) -> Graph:
    """A layer's own `input` and `output` are those of its first call, which may be in another model."""
    steps = steps_of(model)
    if not any(isinstance(step, keras.Model) for step in steps):
        calls = [Call(step, keras.tree.flatten(step.input), step.output) for step in steps]
        graph = Graph(model.inputs, calls, model.outputs)
        if {id(x) for call in calls for x in (*call.inputs, *model.outputs)} <= set(graph.sources()):
            return graph
    calls = []

    def record(step: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = list(filter(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs))))
        calls.append(Call(step, inputs, step(*args, **kwargs)))
        return calls[-1].output

    bare = keras.Model(model.inputs, model.outputs)  # A clone of a compiled model would get an optimiser.
    again = keras.models.clone_model(bare, clone_function=lambda step: step, call_function=record)
    return Graph(again.inputs, calls, again.outputs)
