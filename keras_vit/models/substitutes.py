"""A user's layers, in a form from which a model can be built again."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import Config, as_vit
from keras_vit.layers.base import Composite, arguments_of, overrides, settings_of
from keras_vit.models.maker import Substitute

LayerClass = Callable[..., keras.layers.Layer]


@dataclass(frozen=True)
class Copy:
    """Copies a user's layer, and changes in it what has changed in the layer of ours that it replaced."""

    own: keras.layers.Layer
    replaced: keras.layers.Layer

    def __str__(self) -> str:
        return ", ".join(overrides(self.own)) or type(self.own).__name__

    def __call__(self, stock: keras.layers.Layer) -> keras.layers.Layer:
        if type(stock) is not type(self.replaced):
            raise self._refusal(f"this change needs a {type(stock).__name__} there")
        try:
            config = self.own.get_config()
            config.pop("sublayers", None)
            config |= self._changes(stock, config)
            config["dtype"] = stock.dtype_policy.name
            # An argument that is a layer would be shared with the original.
            config |= {k: Copy(v, v)(v) for k, v in config.items() if isinstance(v, keras.layers.Layer)}
            layer = type(self.own).from_config(config)
        except (NotImplementedError, TypeError) as error:
            raise self._refusal(str(error).rpartition("Exception encountered: ")[2].strip()) from error
        if isinstance(self.own, Composite):
            before, after = (
                dict(x.parts()) if isinstance(x, Composite) else {} for x in (self.replaced, stock)
            )
            for path, part in self.own.replacements().items():
                layer.replace(path, Copy(part, before.get(path, part))(after.get(path, part)))
        layer.trainable = True
        return layer

    def _changes(self, stock: keras.layers.Layer, config: Mapping[str, Any]) -> dict[str, Any]:
        before, values = settings_of(self.replaced), stock.get_config()
        changed = [name for name, value in settings_of(stock).items() if before.get(name) != value]
        taken = [name for name in changed if name in config or isinstance(self.own, type(stock))]
        for name in (name for name in changed if name not in taken):
            if not name.endswith("_rate"):
                raise self._refusal(f"it has no argument {name}")
            warnings.warn(f"Your own {self} has no argument {name}, and runs without it.", stacklevel=2)
        return {name: values[name] for name in taken}

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Your own {self} in the layer {self.own.name!r} cannot be carried over: {cause.rstrip('.')}. "
            "Make the change before you put the layer in."
        )


@dataclass(frozen=True)
class Slots:
    """Makes a block from a constructor's `block` and `attention`, over any `earlier` substitute."""

    block: LayerClass | None
    attention: LayerClass | None
    earlier: Substitute | None

    def __str__(self) -> str:
        return ", ".join(_class_of(kind).__name__ for kind in (self.block, self.attention) if kind)

    def __call__(self, stock: layers.TransformerBlock) -> keras.layers.Layer:
        block = self.earlier(stock) if self.earlier else stock
        if self.block:
            parts, block = block.replacements(), _in_place_of(stock, self.block)
            for path, part in parts.items():
                block.replace(path, part)
        if self.attention:
            block.attention = _in_place_of(stock.attention, self.attention)
        return block


def with_slots(
    substitutes: Mapping[str, Substitute], config: Config, block: Any, attention: Any
) -> Mapping[str, Substitute]:
    """`substitutes` with those classes, each of which may be `None`, in every transformer block."""
    if block is None and attention is None:
        return substitutes
    for name, given, base in ("block", block, layers.TransformerBlock), ("attention", attention, keras.Layer):
        if given is not None and not (inspect.isclass(kind := _class_of(given)) and issubclass(kind, base)):
            raise TypeError(
                f"{name}={given!r} must be a subclass of {base.__name__}, or a functools.partial of one; "
                "pass the class, not a layer."
            )
    names = (f"block_{index}" for index in range(as_vit(config, "block= or attention=").depth))
    return {**substitutes, **{name: Slots(block, attention, substitutes.get(name)) for name in names}}


def _class_of(kind: Any) -> Any:
    return getattr(kind, "func", kind)


def _in_place_of(stock: Any, kind: LayerClass) -> keras.layers.Layer:
    """A subclass gets all of the stock layer's arguments, and another layer those that it names."""
    names = arguments_of(type(stock))
    if not issubclass(_class_of(kind), type(stock)):
        names = [name for name in names if name in inspect.signature(kind).parameters]
    given = {name: getattr(stock, name) for name in names if name not in getattr(kind, "keywords", ())}
    return kind(**given, name=stock.name, dtype=stock.dtype_policy.name)
