"""`Checkpoint`: a model as a config and NumPy arrays, which every format is read into and written from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.config import Config, Preprocessing
from keras_vit.config.metadata import Provenance
from keras_vit.layers.novelty import Familiar
from keras_vit.models.graph.lookup import metadata_of, named_weights, own_preprocessor
from keras_vit.models.graph.stock import first_difference, substitutes_in
from keras_vit.models.maker import Substitute
from keras_vit.models.novelty import familiar_of
from keras_vit.models.shapes import weight_shapes


@dataclass(frozen=True)
class Checkpoint:
    """A model as a config and NumPy arrays, before any Keras layer is built.

    Args:
        config: The architecture.
        arrays: The float32 weights, named as `weight_shapes` names them. They may be read only when looked
            up.
        preprocessing: How photos are resized and rescaled for the model.
        class_names: One name for each class, or `None`.
        provenance: Where the weights came from: `source`, `revision`, `sha256`, `license` and `tag`.
        self_supervised: The weights were trained without a head, so loading does not warn that it is missing.
        own_layers: By layer name, how to make a user's layer in the place of ours. `snapshot` fills it in.
        familiar: What the images of a classifier that we fitted look like.

    Example:

    ```python
    checkpoint = kv.checkpoints.read("google/vit-base-patch16-224")
    checkpoint.arrays["head/dense/kernel"].shape  # (768, 1000)
    ```
    """

    config: Config
    arrays: Mapping[str, np.ndarray]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] | None = None
    provenance: Provenance = field(default_factory=Provenance)
    self_supervised: bool = False
    own_layers: Mapping[str, Substitute] = field(default_factory=dict)
    familiar: Familiar | None = None


class LazyArrays(Mapping[str, np.ndarray]):
    """Arrays made at each look-up and not kept, so that a model never sits in memory twice."""

    def __init__(self, makers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def with_arrays(
    old: Checkpoint, config: Config, new: Mapping[str, np.ndarray], without: tuple[str, ...] = ()
) -> Checkpoint:
    """`old` with another config and some new arrays, less those whose names start with one of `without`."""

    def read(name: str) -> np.ndarray:
        return new[name].copy() if name in new else old.arrays[name]

    kept = (name for name in old.arrays if not name.startswith(without))
    makers = {name: functools.partial(read, name) for name in (*kept, *new)}
    return dataclasses.replace(old, config=config, arrays=LazyArrays(makers))


def _read(variable: keras.Variable) -> np.ndarray:
    # A copy: on torch and JAX the array would share the variable's memory.
    return np.array(to_numpy(variable), "float32")


def weights_as_they_are(model: keras.Model) -> Checkpoint:
    """Every weight that one of our flat models has, adapters included, read on demand."""
    metadata, weights = metadata_of(model), named_weights(model)
    if not own_preprocessor(model):
        raise ValueError(
            f"The model {model.name!r} has a keras_vit model nested in it; pass that one, "
            "for example model.get_layer(name)."
        )
    known, own = weight_shapes(metadata.config), substitutes_in(model)
    for name, variable in weights.items():
        if not keras.backend.is_float_dtype(variable.dtype):
            raise ValueError(f"{name} is quantised; use the model as it was before quantize().")
        if not (name in known or name.partition("/")[0] in own or name.endswith(("lora/down", "lora/up"))):
            raise ValueError(
                f"The weight {name} of {model.name!r} is not part of its config and would be lost; "
                "use the model as keras_vit built it, and add your own layers afterwards."
            )

    arrays = LazyArrays({name: functools.partial(_read, variable) for name, variable in weights.items()})
    return Checkpoint(
        metadata.config,
        arrays,
        metadata.preprocessing,
        metadata.class_names,
        metadata.provenance,
        own_layers=own,
        familiar=familiar_of(model),
    )


def check_whole(model: keras.Model) -> None:
    """Refuse a model that would lose something if it were built again from its metadata."""
    if difference := first_difference(model):
        raise ValueError(
            f"The model {model.name!r} {difference}, and that would be lost; change the model as keras_vit "
            "built it, and add your own layers afterwards."
        )


def merge_adapters(arrays: Mapping[str, np.ndarray], scale: float) -> Mapping[str, np.ndarray]:
    """`arrays` with each LoRA adapter added to its kernel."""

    def merged(name: str) -> np.ndarray:
        array, layer = arrays[name], name.removesuffix("/kernel")
        for adapter in (f"{layer}_lora", f"{layer}/lora"):
            if f"{adapter}/up" in arrays:
                delta = arrays[f"{adapter}/down"] @ arrays[f"{adapter}/up"]
                return array + scale * delta.reshape(array.shape)
        return array

    for layer in (name[: -len("_lora/up")] for name in arrays if name.endswith("lora/up")):
        if f"{layer}/kernel" not in arrays:
            raise ValueError(f"Your own layer {layer!r} has no kernel to merge its LoRA adapter into.")
    return LazyArrays({name: functools.partial(merged, name) for name in arrays if "lora/" not in name})


def snapshot(model: keras.Model) -> Checkpoint:
    """A whole keras_vit model as a `Checkpoint`, with any LoRA adapters merged into the weights.

    Each array is read from the model when it is looked up, so later training shows in it.
    """
    checkpoint, options = weights_as_they_are(model), metadata_of(model).options
    if options.stem_name:
        raise ValueError(
            f"No checkpoint format holds the stem {options.stem_name!r}; use model.save('name.keras')."
        )
    missing = (name for name in weight_shapes(checkpoint.config) if name not in checkpoint.arrays)
    if lost := next((name for name in missing if name.partition("/")[0] not in checkpoint.own_layers), None):
        raise ValueError(f"The model {model.name!r} was cut short and lacks {lost}; use the whole model.")
    check_whole(model)
    return dataclasses.replace(checkpoint, arrays=merge_adapters(checkpoint.arrays, options.lora_scale))
