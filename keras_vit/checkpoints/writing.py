"""Writing a model as a checkpoint for Google's code, timm or transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

import keras

from keras_vit._utils.checks import check_choice
from keras_vit.checkpoints.containers import open_container
from keras_vit.checkpoints.containers.npz_file import write_npz
from keras_vit.checkpoints.containers.safetensors_file import safetensors_metadata, write_safetensors
from keras_vit.checkpoints.errors import CheckpointError
from keras_vit.checkpoints.formats.content import (
    CONFIG,
    MARK,
    MARK_VERSION,
    PREPROCESSOR,
    WEIGHT_FILES,
    WEIGHTS,
    Content,
)
from keras_vit.checkpoints.opening import note_of
from keras_vit.checkpoints.reading import FORMATS
from keras_vit.config import Config, ResNetConfig, ViTConfig
from keras_vit.config.fields import names_with_role
from keras_vit.models import Checkpoint, snapshot
from keras_vit.storage.files import atomic_path

# A format that loses one of these, or a field of the role "numerics", still holds the weights.
_MEANING_OF_OUTPUTS = {"multi_label", "regression"}
# A writer may fold these into other weights; one that does not finds no place for their tensors.
_FOLDABLE = {"position_grid", "projection_width"}
# Stands for a field that has no effect beside the others.
_MOOT = object()
_NOT_A_STEMS = {"image_size", "channels", "classes", "multi_label", "pool_pads_with_zeros"}


def _fields(config: Config) -> dict[str, Any]:
    """Every field but those known not to decide what the model predicts, a hybrid's stem included."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    ignored = {
        "head_bias",
        *names_with_role(config, "training"),
        *(() if config.classes else ["multi_label"]),
    }
    if isinstance(config, ResNetConfig):
        fields |= {
            "width_factor": config.units and config.inner_width(0) / 64,
            "root_width": config.root_channels,
        }
    if isinstance(config, ViTConfig):
        fields["class_token"] = config.has_class_token
        fields["position_grid"] = config.position_grid or config.grid
        if not config.positions.startswith("learned"):
            fields["position_resize"] = _MOOT
        if config.swiglu and config.pooling != "map":
            fields["gelu"] = _MOOT
        if stem := fields.pop("stem"):
            fields |= {
                f"stem.{name}": value for name, value in _fields(stem).items() if name not in _NOT_A_STEMS
            }
    return {name: value for name, value in fields.items() if name not in ignored}


def _dispensable(config: Config) -> set[str]:
    stem = getattr(config, "stem", None)
    of_stem = (f"stem.{name}" for name in (_dispensable(stem) if stem else ()))
    return {*names_with_role(config, "numerics"), *_MEANING_OF_OUTPUTS, *_FOLDABLE, *of_stem}


def _preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    rule = checkpoint.preprocessing.for_channels(checkpoint.config.channels)
    fields = dataclasses.asdict(rule)
    # Two fractions that give the same pixels are the same rule.
    fraction = fields.pop("crop_fraction")
    fields["size before the crop"] = tuple(
        math.floor(side / fraction) for side in checkpoint.config.image_size
    )
    if not rule.keep_aspect and fields["size before the crop"] == checkpoint.config.image_size:
        fields["round_crop_offset"] = _MOOT
    if not rule.keep_aspect:
        fields["round_long_side"] = _MOOT
    return fields


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{name}={value!r} becomes {after.get(name)!r}"
        for name, value in before.items()
        if value is not _MOOT and after.get(name) not in (value, _MOOT)
    }


def _convert(checkpoint: Checkpoint, format: str) -> tuple[Content, list[str]]:
    """The content to write, and what it loses.

    That is found by reading it back, so a field that a writer does not know cannot vanish unnoticed.
    """
    if getattr(checkpoint.config, "tokens_to_token", None):
        raise ValueError("it has no place for the stem of a T2T-ViT, and nor have the other formats.")
    if checkpoint.config.taps:
        raise ValueError("its head reads several blocks, which only a .keras file or an export can hold.")
    content = FORMATS[format].write(checkpoint)
    with warnings.catch_warnings(action="ignore"):
        reread = FORMATS[format].read(content)
    changes = _changes(_fields(checkpoint.config), _fields(reread.config))
    if structural := [text for name, text in changes.items() if name not in _dispensable(checkpoint.config)]:
        raise ValueError(f"in that format, {'; '.join(structural)}.")
    lost = [*changes.values(), *_changes(_preprocessing(checkpoint), _preprocessing(reread)).values()]
    if checkpoint.class_names and tuple(checkpoint.class_names) != reread.class_names:
        lost.append("the class names are dropped")
    return content, lost


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(ValueError, OSError):
        container = open_container(path)
        return note_of(container) is not None if container.archive else MARK in safetensors_metadata(path)
    return False


def _in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} exists and is not from an earlier save in this format, so nothing was written. "
        "Choose another path, or delete it first."
    )


def _write_file(path: Path, content: Content) -> None:
    if path.exists() and not _is_ours(path):
        raise _in_the_way(path)
    assert content.note is not None
    with atomic_path(path) as temporary:
        write_npz(temporary, content.tensors, json.dumps(content.note.values).encode())


def _write_folder(folder: Path, content: Content) -> None:
    if folder.exists() and not folder.is_dir():
        raise _in_the_way(folder)
    if folder.suffix in (".npz", ".safetensors", ".bin", ".pth", ".keras"):
        raise ValueError(
            f"This format is a folder of {CONFIG} and {WEIGHTS}; name a folder instead of {folder}."
        )
    replaceable = {WEIGHTS, CONFIG, PREPROCESSOR} if _is_ours(folder / WEIGHTS) else set()
    for name in (*WEIGHT_FILES, CONFIG, PREPROCESSOR):
        if os.path.lexists(folder / name) and name not in replaceable:
            raise _in_the_way(folder / name)

    exists = folder.is_dir()
    staging = (folder if exists else folder.parent) / f".keras_vit.{uuid.uuid4().hex[:8]}.partial"
    staging.mkdir(parents=True)
    try:
        with atomic_path(staging / WEIGHTS) as temporary:
            write_safetensors(temporary, content.tensors, {"format": "pt", MARK: str(MARK_VERSION)})
        documents = [settings for settings in (content.preprocessor, content.config) if settings]
        for settings in documents:
            with atomic_path(staging / settings.name) as temporary:
                temporary.write_text(json.dumps(settings.values, indent=2) + "\n", encoding="utf-8")
        if not exists:
            staging.rename(folder)
            return
        # The config goes first and comes last, so that it never describes another save's weights.
        for name in (CONFIG, PREPROCESSOR):
            (folder / name).unlink(missing_ok=True)
        for name in (WEIGHTS, *(settings.name for settings in documents)):
            os.replace(staging / name, folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def save(model: keras.Model | Checkpoint, path: str | os.PathLike[str], format: str = "npz") -> None:
    """Write a model for another library, in float32 and with any LoRA adapters merged.

    It warns of numerics, preprocessing and class names that the format cannot record.

    Args:
        model: A whole keras_vit model, or a `Checkpoint`.
        path: The file for `"npz"`; a folder for `"timm"` and `"transformers"`.
        format: `"npz"` (for Google's code), `"timm"` or `"transformers"`.

    Raises:
        CheckpointError: The format cannot hold the model's structure. Nothing is written.
        FileExistsError: A file that `save` did not write is in the way. Nothing is written.

    Example:

    ```python
    kv.checkpoints.save(kv.ViTB16(), "exported", format="timm")
    # In PyTorch: timm.create_model("local-dir:exported", pretrained=True)
    ```
    """
    check_choice("format", format, tuple(FORMATS))
    checkpoint = model if isinstance(model, Checkpoint) else snapshot(model)
    try:
        content, lost = _convert(checkpoint, format)
    except ValueError as error:
        without = ", drop or replace the head (pre_logits goes with it)" if "pre_logits" in str(error) else ""
        other = "Export it" if "T2T-ViT" in str(error) else f"Try another format{without}"
        raise CheckpointError(
            f"Cannot write this model as {format}: {error} Nothing was written. {other}, "
            "or keep the model as it is in a .keras file."
        ) from error
    # Before writing, so that a caller who makes warnings errors is left with no file.
    if lost:
        warnings.warn(f"The {format} format cannot record everything: {'; '.join(lost)}.", stacklevel=2)
    (_write_file if content.note else _write_folder)(Path(path).expanduser(), content)
