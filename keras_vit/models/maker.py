"""`Maker`: how a family's graph gets its layers, with a user's own in the place of ours."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_vit._utils.tensors import Tensor
from keras_vit.config.classifier import JOINED
from keras_vit.layers import MergingBlock

# From one of our layers, not yet built, to the layer that takes its place.
Substitute = Callable[[Any], keras.layers.Layer]


@contextlib.contextmanager
def _keeping_seeds() -> Iterator[None]:
    """A layer that is made only to be read must not change the seeds of later ones."""
    state = random.getstate()
    yield
    random.setstate(state)


class Maker:
    """`make(kind, name, *arguments)(x)` makes a layer under the model's dtype policy, and calls it.

    Attributes:
        outputs: Of the layers so far, by name.
    """

    def __init__(self, dtype: Any = None, substitutes: Mapping[str, Substitute] | None = None) -> None:
        self.dtype, self.substitutes = dtype, substitutes or {}
        self.outputs: dict[str, Any] = {}

    def __call__(self, kind: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        with _keeping_seeds() if name in self.substitutes else contextlib.nullcontext():
            layer = kind(*args, **{"dtype": self.dtype, "name": name} | kwargs)
        return self.use(self.substitutes[name](layer) if name in self.substitutes else layer)

    def use(self, layer: keras.layers.Layer) -> Callable[..., Any]:
        def call(*inputs: Tensor, **named: Tensor) -> Any:
            self.outputs[layer.name] = layer(*inputs, **named)
            return self.outputs[layer.name]

        return call


class Joined(Maker):
    """Makes the layers of a `joined` backbone, through the model's own maker."""

    def __init__(self, outer: Maker) -> None:
        super().__init__(outer.dtype)
        self._outer = outer

    def __call__(self, kind: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._outer(kind, JOINED + name, *args, **kwargs)
        return lambda *inputs, **named: self.outputs.setdefault(name, layer(*inputs, **named))


class Plan(Maker):
    """A graph without weights, in which the name of a layer stands for its output.

    Attributes:
        layers: Each layer, not built, by name.
        inputs: The names of the layers that feed each.
        ends: The names of the layers that give the model's outputs.
    """

    def __init__(self, graph: Callable[[Maker], Any]) -> None:
        super().__init__("float32")
        self.layers: dict[str, keras.layers.Layer] = {}
        self.inputs: dict[str, set[str]] = {}
        with _keeping_seeds():
            self.ends: list[str] = keras.tree.flatten(graph(self))

    def use(self, layer: keras.layers.Layer) -> Callable[..., Any]:
        def call(*inputs: str, **named: str) -> Any:
            name = layer.name
            self.layers[name], self.inputs[name] = layer, set(keras.tree.flatten((inputs, named)))
            self.outputs[name] = (name, name) if isinstance(layer, MergingBlock) else name
            return self.outputs[name]

        return call
