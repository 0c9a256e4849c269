"""Writing a model as a checkpoint for Google's code, timm or transformers."""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import advice
from keras_vit.checkpoints.containers.npz_file import write_npz
from keras_vit.checkpoints.containers.safetensors_file import write_safetensors
from keras_vit.checkpoints.errors import CheckpointError, brief
from keras_vit.checkpoints.formats import google, note, timm, transformers
from keras_vit.checkpoints.formats.content import (
    CONFIG,
    PREPROCESSOR,
    WEIGHT_FILES,
    WEIGHTS,
    Content,
    Request,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.opening import WEIGHT_SUFFIXES
from keras_vit.config import Config
from keras_vit.config.fields import names_with_role
from keras_vit.models import Checkpoint, metadata_of
from keras_vit.models.weights import snapshot
from keras_vit.storage.migrations import stamped
from keras_vit.storage.outputs import Location, Output

FORMATS = {"npz": google, "timm": timm, "transformers": transformers}

# A writer may fold the last two into other weights; one that does not finds no place for their tensors.
_NOT_STRUCTURE = {"head_bias", "stem", *note.HEAD, "position_grid", "projection_width"}
# Another library's answers are the same without these, or differ by a shift of one pixel.
_HARMLESS = ("class_names", "position_resize", "drop_edge", "round_crop_offset", "round_long_side")
_KEEP_IT = "keep the model as it is in a .keras file"


def _structure(config: Config) -> dict[str, Any]:
    """Every field that no note can make up for, a hybrid's stem included."""
    fields = {name: vars(config)[name] for name in names_with_role(config, "structure", "option", "task")}
    if resnet := config.resnet:
        names = names_with_role(resnet, "structure", "option")
        fields = {name: vars(resnet)[name] for name in names} | fields
        fields["width_factor"] = resnet.units and resnet.inner_width(0) / 64
        fields["root_width"] = resnet.root_channels
    return {name: value for name, value in fields.items() if name not in _NOT_STRUCTURE}


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{name.removeprefix('preprocessing.')}={brief(value)} becomes {brief(after.get(name))}"
        for name, value in before.items()
        if after.get(name) != value
    }


def _convert(checkpoint: Checkpoint, format: str) -> tuple[Content, bytes, list[str]]:
    """The content to write, our note, and what the other library will take otherwise.

    All is found by reading the content back, so a field that a writer does not know cannot vanish unnoticed.
    """
    config = checkpoint.config
    if config.taps:
        raise ValueError("its head reads several blocks, which only a .keras file or an export can hold.")
    if config.differing({"tokens_to_token": None}):
        raise ValueError("it has no place for the stem of a T2T-ViT, and nor have the other formats.")
    if config.resnet and (groups := config.resnet.groups) != 32 and format != "transformers":
        raise ValueError(f"its readers always normalise in 32 groups, and the model has groups={groups}.")
    content = FORMATS[format].write(checkpoint)
    reread = FORMATS[format].read(
        dataclasses.replace(content, request=Request(own_pixels=True, as_stated=True))
    )
    ours, theirs = note.fields_of(checkpoint), note.fields_of(reread)
    lost = _changes(ours, theirs)
    if content.note:  # An .npz records nothing else.
        values = content.note.values | {"fields": ours, "recorded": {}}
    else:
        values = {"fields": {x: ours[x] for x in lost}, "recorded": {x: theirs.get(x) for x in lost}}
    reread = note.applied(Settings("the note", values), reread)
    if gone := _changes(_structure(config) | ours, _structure(reread.config) | note.fields_of(reread)):
        raise ValueError(f"in that format, {'; '.join(gone.values())}.")
    crop = "preprocessing.crop_fraction"
    if all(math.floor(side / ours[crop]) == math.floor(side / theirs[crop]) for side in config.image_size):
        lost.pop(crop, None)
    if checkpoint.preprocessing.resize != "pad":  # The other fields say the same.
        lost.pop("preprocessing.resize", None)
    unseen = [text for name, text in lost.items() if not name.endswith(_HARMLESS)]
    return content, json.dumps(stamped("npz", values)).encode(), unseen


def _checkpoint_of(model: keras.Model) -> Checkpoint:
    """With the kind of head that the model was built with, which may not be its config's."""
    checkpoint, metadata = snapshot(model), metadata_of(model)
    if any(metadata.options.token_merging):
        raise CheckpointError(
            f"No checkpoint format holds token merging. Save with_token_merging(model, 0), or {_KEEP_IT}."
        )
    if metadata.activation is None:
        return checkpoint
    config = checkpoint.config.changed(multi_label=metadata.activation == "sigmoid")
    return dataclasses.replace(checkpoint, config=config)


def claim(path: Location, format: str, overwrite: bool, sources: Iterable[str | None]) -> Output:
    """The files of a format, `"keras"` included. `sources` are what the model is read from."""
    path, purpose = Path(path).expanduser(), f"a conversion to {format}"
    read = [Path(source).expanduser() for source in sources if source]
    read += [each / name for each in read for name in (*WEIGHT_FILES, CONFIG, "model.keras")]
    if format == "keras" and path.suffix != ".keras":
        raise ValueError(f"Keras reads only files that end in .keras; write {path}.keras instead.")
    if format == "npz" and path.suffix != ".npz" and path.suffix in WEIGHT_SUFFIXES:
        raise ValueError(
            f"{path} would hold an .npz under another format's name; end it in .npz, or {_KEEP_IT}"
            + advice(" with model.save.", ".")
        )
    if format in ("npz", "keras"):
        return Output.file(path, purpose, overwrite, read)
    if path.suffix in WEIGHT_SUFFIXES:
        raise ValueError(
            f"This format is a folder of {CONFIG} and {WEIGHTS}; name a folder instead of {path}."
        )
    # The new config would not fit another library's weights beside it, but they are not ours to remove.
    weights = [WEIGHTS] if overwrite else WEIGHT_FILES
    return Output(path, [CONFIG, PREPROCESSOR, *weights], purpose, overwrite, read)


def save(
    model: keras.Model | Checkpoint, path: Location, format: str = "npz", *, overwrite: bool = False
) -> None:
    """Write a model for another library, in float32 and with any LoRA adapters merged.

    Read back here, it has the same numerics, preprocessing, class names and kind of head. What the format has
    no place for goes into a note that the other library ignores, and a warning lists what that changes there.

    Args:
        model: A whole keras_vit model, or a `Checkpoint`.
        path: The file for `"npz"`; a folder for `"timm"` and `"transformers"`.
        format: `"npz"` (for Google's code), `"timm"` or `"transformers"`.
        overwrite: Replace files that `save` did not write in this format, that have changed since, or that
            the model was read from.

    Raises:
        CheckpointError: The format cannot hold the model. Nothing is written.
        FileExistsError: Such a file is in the way.

    Example:

    ```python
    kv.checkpoints.save(kv.ViTB16(), "exported", format="timm")
    # In PyTorch: timm.create_model("local-dir:exported", pretrained=True)
    ```
    """
    check_choice("format", format, tuple(FORMATS))
    checkpoint = model if isinstance(model, Checkpoint) else _checkpoint_of(model)
    for name, layer in checkpoint.own_layers.items():
        raise CheckpointError(f"No checkpoint format holds your {layer} in the layer {name!r}; {_KEEP_IT}.")
    output = claim(path, format, overwrite, [checkpoint.provenance.source])
    try:
        content, text, unseen = _convert(checkpoint, format)
    except ValueError as error:
        without = ", drop or replace the head (pre_logits goes with it)" if "pre_logits" in str(error) else ""
        other = "Export it" if "T2T-ViT" in str(error) else f"Try another format{without}"
        raise CheckpointError(
            f"Cannot write this model as {format}: {error} Nothing was written. {other}, or {_KEEP_IT}."
        ) from error
    # Before writing, so that a caller who makes warnings errors is left with no file.
    if unseen:
        warnings.warn(
            f"The {format} format cannot record everything. keras_vit reads the model back as it is, but for "
            f"other libraries {'; '.join(unseen)}.",
            stacklevel=2,
        )
    with output.writing_file() as first:
        if format == "npz":
            return write_npz(first, content.tensors, text)
        write_safetensors(first.with_name(WEIGHTS), content.tensors, text)
        for each in filter(None, (content.config, content.preprocessor)):
            first.with_name(each.name).write_text(json.dumps(each.values, indent=2) + "\n", "utf-8")
