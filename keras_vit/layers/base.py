"""The base of every layer here: it saves its arguments and its sublayers' state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, Self

import keras

from keras_vit.storage.migrations import upgrade_layer

Shapes = dict[str, tuple[int, ...]]


def nested(name: str, shapes: Shapes) -> Shapes:
    return {f"{name}/{path}": shape for path, shape in shapes.items()}


def norm_shapes(name: str, width: int) -> Shapes:
    return nested(name, {"gamma": (width,), "beta": (width,)})


def dense_shapes(name: str, inputs: int, units: int, bias: bool = True) -> Shapes:
    return nested(name, {"kernel": (inputs, units)} | ({"bias": (units,)} if bias else {}))


def _nearest_of_ours(cls: type) -> type:
    return next(c for c in cls.__mro__ if "__init__" in vars(c) and c.__module__.startswith("keras_vit."))


def arguments_of(cls: type) -> dict[str, Any]:
    """The arguments and defaults of the nearest constructor of ours; a user's subclass may add its own."""
    parameters = inspect.signature(vars(_nearest_of_ours(cls))["__init__"]).parameters
    return {name: each.default for name, each in parameters.items() if name not in ("self", "args", "kwargs")}


class Composite(keras.layers.Layer):
    """A layer whose config is its constructor's arguments, each kept in an attribute of the same name.

    Keras rebuilds sublayers by calling the constructor, so by itself it forgets which were frozen,
    quantised or given LoRA, and then drops the optimiser's state. Sublayers made with `part` keep that.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._part_names: tuple[str, ...] = ()

    def part(self, name: str) -> dict[str, Any]:
        """Constructor arguments for the sublayer that will be the attribute `name`."""
        self._part_names = (*self._part_names, name)
        return {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}

    def parts(self) -> Iterator[tuple[str, keras.layers.Layer]]:
        """Every sublayer at any depth with its path, parents first."""
        for name in self._part_names:
            layer = getattr(self, name)
            yield name, layer
            if isinstance(layer, Composite):
                yield from ((f"{name}/{path}", inner) for path, inner in layer.parts())

    def _stored_arguments(self, cls: type) -> dict[str, Any]:
        return {name: getattr(self, name) for name in arguments_of(cls)}

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self._stored_arguments(type(self))
        layers = {"": self, **dict(self.parts())}
        for path, layer in self.parts():
            state: dict[str, Any] = {}
            if layer.trainable != layers[path.rpartition("/")[0]].trainable:
                state["trainable"] = layer.trainable
            if layer.dtype_policy.name != self.dtype_policy.name:
                state["dtype"] = keras.dtype_policies.serialize(layer.dtype_policy)
            if getattr(layer, "lora_enabled", False):
                state["lora"] = [layer.lora_rank, layer.lora_alpha]
            if state:
                config.setdefault("sublayers", []).append({"path": path, **state})
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = upgrade_layer(_nearest_of_ours(cls).__name__, config)
        states = config.pop("sublayers", [])
        composite = super().from_config(config)
        layers = dict(composite.parts())
        for state in states:
            layer = layers[state["path"]]
            if "trainable" in state:
                layer.trainable = state["trainable"]
            if "dtype" in state:
                layer.dtype_policy = keras.dtype_policies.deserialize(state["dtype"])
            if "lora" in state:
                layer.lora_rank, layer.lora_alpha = state["lora"]
        return composite
