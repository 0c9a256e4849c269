"""Opening a `.keras` file, or a whole model in an `.h5`, that may come from anywhere."""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import h5py
import keras

from keras_vit.checkpoints import limits
from keras_vit.config.metadata import Metadata
from keras_vit.layers.initializers import blank_weights, forget_draws
from keras_vit.models import metadata_of
from keras_vit.models.build import prefer_xla
from keras_vit.models.graph.lookup import has_own_head
from keras_vit.storage import lineage

# Keras's safe mode lists the functions that a file may not call; these are the only modules that it may name.
# Of "src", Keras itself allows only classes that it can save.
_MODEL_MODULES = {
    *("layers", "models", "ops", "src", "activations", "constraints", "initializers", "regularizers"),
    *("losses", "metrics", "optimizers", "dtype_policies", "mixed_precision", "quantizers", "random"),
}
_HDF5 = (".h5", ".hdf5")


def find(source: str | os.PathLike[str]) -> str | None:
    """The Keras file that `source` is or, as a run folder, holds."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Weights must be given by a tag, a path or a hub id, not {source!r}.")
    path = os.path.expanduser(source)
    if path.endswith(".weights.h5") and not os.path.isfile(path):
        raise _only_weights(path)
    if os.path.isfile(in_run_folder := os.path.join(path, "model.keras")):
        return in_run_folder
    return path if path.endswith((".keras", *_HDF5)) else None


def _only_weights(path: str) -> ValueError:
    return ValueError(
        f"{path} holds weights without their config. Build the model as it was built before, and call its "
        "load_weights; or save whole models, as .keras files."
    )


def _hdf5_config(path: str) -> tuple[str, int]:
    """The config of a whole model, and the bytes of its weights."""
    sizes: list[int] = []
    try:
        with h5py.File(path, "r") as file:
            config = file.attrs.get("model_config")
            file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    except (OSError, RuntimeError, KeyError) as error:
        raise ValueError(f"{path} is not a whole .h5 file; copy or save it again.") from error
    if config is None:
        raise _only_weights(path)
    return config, sum(sizes)


def _zip_config(path: str) -> tuple[bytes, int]:
    with zipfile.ZipFile(path) as archive:
        limits.at_most("bytes of config", archive.getinfo("config.json").file_size, limits.JSON_BYTES)
        return archive.read("config.json"), sum(member.file_size for member in archive.infolist())


def load(path: str, compile: bool = True) -> keras.Model:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path}; check the path.")
    legacy = _hdf5_config(path) if path.endswith(_HDF5) else None
    if not legacy and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .keras file; copy or save it again.")
    try:
        _check(path, *(legacy or _zip_config(path)))
        # Keras fails to restore many losses and optimisers from an .h5.
        compile = compile and not legacy
        with blank_weights():
            # An absolute path, because Keras would download one that looks like an address.
            model = keras.saving.load_model(os.path.abspath(path), compile=compile, safe_mode=True)
    except (TypeError, KeyError, ValueError, RecursionError, zipfile.BadZipFile) as error:
        # Keras wraps the cause in messages that hold the model's entire config.
        cause = str(error).rpartition("Exception encountered: ")[2].partition(" Full object config")[0]
        raise ValueError(f"{path} cannot be loaded: {cause[:500]}") from error
    forget_draws(model)
    lineage.notice(path, lineage.head_marks(model) if os.path.basename(path) == "model.keras" else ())
    if has_own_head(model) and not model.compiled:
        prefer_xla(model, metadata_of(model))
    return model


def _check(path: str, text: str | bytes, unpacked: int) -> None:
    """Keras builds all that the config describes before it looks at one weight."""
    limits.check_expansion(unpacked, os.path.getsize(path))
    limits.at_most("bytes of config", len(text), limits.JSON_BYTES)
    objects = list(_objects(json.loads(text)))
    layers = [each for each in objects if "inbound_nodes" in each or each.get("module") == "keras.layers"]
    limits.at_most("layers", len(layers), limits.KERAS_LAYERS)
    weights = {}
    for each in objects:
        config, kind = each.get("config"), each.get("registered_name") or each["class_name"]
        name = f"{each.get('module')}.{config if each['class_name'] == 'function' else each['class_name']}"
        found = re.match(r"keras\.(\w+)\.", name)
        if found and found[1] not in _MODEL_MODULES and not name.endswith(".preprocess_input"):
            raise ValueError(f"it would call {name}, which is no part of a model. Do not trust the file.")
        if kind == "keras_vit>Preprocessor":
            limits.check_config(Metadata.from_dict(each["config"]["metadata"]).config)
        elif isinstance(config, dict):
            weights[each.get("shared_object_id", id(each))] = _least_weights(config, each.get("build_config"))
    # Quantised to four bits, a weight takes half a byte.
    limits.at_most(f"weights in {unpacked:,} bytes", sum(weights.values()), 2 * unpacked)


def _least_weights(config: dict[str, Any], built: Any) -> int:
    """Of a transformer block, or of a layer with a kernel from its input's last axis to its output's."""
    sizes = {key: value for key, value in config.items() if isinstance(value, int) and value > 0}
    if {"width", "mlp_width", "heads"} <= set(sizes):
        return 4 * sizes["width"] ** 2 + 2 * sizes["width"] * sizes["mlp_width"]
    outputs = max(sizes.get(key, 0) for key in ("units", "filters", "classes", "width"))
    shape = built.get("input_shape") if isinstance(built, dict) else None
    inputs = shape[-1] if isinstance(shape, list) and shape and isinstance(shape[-1], int) else 1
    return outputs * max(inputs // sizes.get("groups", 1), 1)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item)
