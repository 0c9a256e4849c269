"""The base of every layer here, which saves its arguments and its sublayers' state."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import keras

from keras_vit._utils.checks import checked
from keras_vit.storage.migrations import upgrade_layer

_signature = functools.cache(inspect.signature)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("keras_vit.")


def _nearest_of_ours(cls: type) -> type:
    return next(c for c in cls.__mro__ if "__init__" in vars(c) and _is_ours(c))


def arguments_of(cls: type) -> list[str]:
    """The arguments of the nearest constructor of ours; a user's subclass may add its own."""
    parameters = _signature(vars(_nearest_of_ours(cls))["__init__"]).parameters
    return [name for name in parameters if name not in ("self", "args", "kwargs")]


def patched_methods(layer: keras.layers.Layer) -> list[str]:
    """The methods that were assigned to this one object. Keras wraps `build` and `quantize` so."""
    assigned = (name for name in vars(layer) if name not in ("build", "quantize"))
    return [name for name in assigned if inspect.isfunction(getattr(type(layer), name, None))]


def overrides(layer: keras.layers.Layer) -> list[str]:
    """What is a user's in a layer: its class, methods assigned to it, and the same of replaced sublayers."""
    stock = type(layer).__module__.startswith(("keras_vit.", "keras."))
    found = [] if stock else [type(layer).__name__]
    found += [f"{type(layer).__name__}.{name}" for name in patched_methods(layer)]
    if isinstance(layer, Composite):
        for name in layer._part_names:
            part = getattr(layer, name)
            found += overrides(part) or [type(part).__name__] * (name in layer._replaced)
    return list(dict.fromkeys(found))


def settings_of(layer: keras.layers.Layer) -> dict[str, str]:
    """The values in a layer's config that decide what it computes, in a form that can be compared."""
    incidental = "name", "dtype", "trainable", "seed", "sublayers", "output_tokens", "class_names", "familiar"
    config = {name: value for name, value in layer.get_config().items() if name not in incidental}
    if isinstance(layer, keras.layers.LayerNormalization):  # Building it counts its axes from the front.
        rank = len((layer.get_build_config() or {}).get("input_shape", ()))
        config["axis"] = [axis - rank * (axis >= 0) for axis in keras.tree.flatten(config["axis"])]
    return {name: json.dumps(value, default=repr).strip("[]") for name, value in config.items()}


def _recording(constructor: Callable[..., None]) -> Callable[..., None]:
    """A user's constructor that keeps its arguments, which need not be attributes or reach our own."""

    @functools.wraps(constructor)
    def recording(self: Composite, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        names += [name for name in arguments_of(type(self)) if name not in names]
        # Past Keras's tracking. The sublayers that the constructor replaced, it will replace again.
        self.__dict__.update(_given=dict(zip(names, args, strict=False)) | kwargs, _replaced=())

    vars(recording)["__signature__"] = inspect.signature(constructor)  # Keras reads it past `wraps`.
    return recording


class Composite(keras.layers.Layer):
    """A layer whose config is its constructor's arguments, each kept in an attribute of the same name.

    Keras rebuilds sublayers by calling the constructor, so by itself it forgets which were frozen,
    quantised, replaced or given LoRA, and then drops the optimiser's state. Sublayers made with `part` keep
    that.

    Attributes:
        is_overridden: The class, a method or a direct sublayer is a user's, so no shortcut may be taken.
        calls_its_parts: Each sublayer is called as a layer, so another can take its place.
    """

    calls_its_parts: ClassVar[bool] = False
    is_overridden = False
    _part_names: tuple[str, ...] = ()
    _replaced: tuple[str, ...] = ()
    _given: dict[str, Any] | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _is_ours(cls):
            keras.saving.register_keras_serializable("keras_vit")(cls)
        else:
            cls.is_overridden = True
            if cls.__init__ is not vars(_nearest_of_ours(cls))["__init__"]:
                cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._part_names and getattr(self, name, value) is not value:
            if not self.calls_its_parts:
                raise TypeError(
                    f"{type(self).__name__} reads its {name!r} without calling it, so it cannot honour a "
                    f"{type(value).__name__} there; override its own methods in a subclass."
                )
            super().__setattr__(name, value)
            value.name = name  # Weights are matched by their paths.
            self.__dict__.update(is_overridden=True, _replaced=(*self._replaced, name))
            return
        super().__setattr__(name, value)
        if callable(value) and name in patched_methods(self):
            self.is_overridden = True

    def keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Check each argument in a constructor's `locals()` against its type, and make it an attribute."""
        given = {name: arguments[name] for name in arguments_of(arguments["__class__"])}
        for name, value in checked(arguments["__class__"].__init__, given).items():
            setattr(self, name, value)

    def part(self, name: str) -> dict[str, Any]:
        """Constructor arguments for the sublayer that will be the attribute `name`."""
        self._part_names = tuple(dict.fromkeys((*self._part_names, name)))
        return {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}

    def parts(self) -> Iterator[tuple[str, keras.layers.Layer]]:
        """Every sublayer at any depth with its path, parents first."""
        for name in self._part_names:
            layer = getattr(self, name)
            yield name, layer
            if isinstance(layer, Composite):
                yield from ((f"{name}/{path}", inner) for path, inner in layer.parts())

    def replacements(self) -> dict[str, keras.layers.Layer]:
        """The sublayers, by path, that were put in the place of the constructor's."""
        found = {}
        for name in self._part_names:
            layer = getattr(self, name)
            if name in self._replaced:
                found[name] = layer
            elif isinstance(layer, Composite):
                found |= {f"{name}/{path}": inner for path, inner in layer.replacements().items()}
        return found

    def replace(self, path: str, layer: keras.layers.Layer) -> None:
        parent, _, name = path.rpartition("/")
        setattr(dict(self.parts()).get(parent, self), name, layer)

    def build_parts(self, input_shape: Any, *names: str) -> None:
        """A sublayer of an unknown kind is left for its first call to build."""
        for layer in (getattr(self, name) for name in names):
            known = isinstance(layer, Composite | keras.layers.Dense | keras.layers.LayerNormalization)
            if known and not layer.built:
                layer.build(input_shape)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if overrides(self):  # Tracing `call` builds the user's sublayers, and finds the true shape.
            return keras.Operation.compute_output_spec(self, *args, **kwargs)
        return super().compute_output_spec(*args, **kwargs)

    def _stored_arguments(self, cls: type) -> dict[str, Any]:
        return {name: getattr(self, name) for name in arguments_of(cls)}

    def get_config(self) -> dict[str, Any]:
        layers = {"": self, **dict(self.parts())}
        if patched := [f"{each.name}.{name}" for each in layers.values() for name in patched_methods(each)]:
            raise NotImplementedError(
                f"{patched[0]} was assigned to one layer, which no copy or file can hold; define it in a "
                "subclass."
            )
        config = super().get_config()
        config = config | self._stored_arguments(type(self)) if self._given is None else self._given | config
        replacements = self.replacements()
        for path, layer in self.parts():
            state: dict[str, Any] = {}
            if path in replacements:
                state["layer"] = keras.layers.serialize(layer)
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
        config = upgrade_layer(_nearest_of_ours(cls).__name__, config) if _is_ours(cls) else dict(config)
        states = config.pop("sublayers", [])
        for name, value in config.items():  # A subclass may take layers, initialisers or functions.
            if name != "dtype" and isinstance(value, dict) and "class_name" in value:
                config[name] = keras.saving.deserialize_keras_object(value)
        composite = super().from_config(config)
        for state in states:
            if "layer" in state:
                # Built with its parent, so that its variables' paths begin with the parent's name.
                composite.replace(
                    state["path"], keras.layers.deserialize(state["layer"] | {"build_config": {}})
                )
            layer = dict(composite.parts())[state["path"]]
            if "trainable" in state:
                layer.trainable = state["trainable"]
            if "dtype" in state:
                layer.dtype_policy = keras.dtype_policies.deserialize(state["dtype"])
            if "lora" in state:
                layer.lora_rank, layer.lora_alpha = state["lora"]
        return composite
