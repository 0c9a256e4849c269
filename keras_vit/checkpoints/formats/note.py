"""Our note in a checkpoint: what decides a model's answers besides its weights, if the format has no place.

It lies in the file of weights, so it is gone once another library has saved the model again.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from keras_vit.checkpoints.errors import DAMAGED
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config.fields import names_with_role
from keras_vit.models import Checkpoint
from keras_vit.storage.migrations import upgrade

_START = b'{"keras_vit":'
HEAD = ("multi_label", "regression")


def parse(text: bytes) -> Settings | None:
    """Other tools' comments mean nothing here."""
    if not text or not text.startswith(_START[: len(text)]):
        return None
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"its keras_vit note is not whole. {DAMAGED}") from None
    return Settings("its keras_vit note", upgrade("npz", values, "it"))


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that a note can hold, as JSON values."""
    config, stem = checkpoint.config, vars(checkpoint.config).get("stem")
    fields = {name: vars(config)[name] for name in names_with_role(config, "numerics")}
    if stem:
        fields |= {f"stem.{name}": vars(stem)[name] for name in names_with_role(stem, "numerics")}
    rule = checkpoint.preprocessing.for_channels(config.channels)
    fields |= {f"preprocessing.{name}": value for name, value in vars(rule).items()}
    if config.classes:
        fields |= {name: vars(config)[name] for name in HEAD} | {"class_names": checkpoint.class_names}
    return json.loads(json.dumps(fields))


def applied(note: Settings, checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with the note's `fields`.

    `recorded` has what the format's own files gave when they were written. A value that has been edited in
    them since wins over the note.
    """
    found, recorded = fields_of(checkpoint), note.get("recorded", dict, {})
    parts: dict[str, dict[str, Any]] = {"": {}, "stem": {}, "preprocessing": {}}
    for key, value in note.get("fields", dict, {}).items():
        if key in found and found[key] == recorded.get(key, found[key]):
            part, _, name = key.rpartition(".")
            parts[part][name] = value
    config, changes = checkpoint.config, parts[""]
    try:
        names = changes.pop("class_names", checkpoint.class_names)
        if config.resnet and parts["stem"]:
            changes["stem"] = config.resnet.changed(**parts["stem"])
        if names is not None and len(names) != config.classes:
            raise ValueError(f"it has {len(names)} names for {config.classes} classes")
        return dataclasses.replace(
            checkpoint,
            config=config.changed(**changes),
            preprocessing=dataclasses.replace(checkpoint.preprocessing, **parts["preprocessing"]),
            class_names=None if names is None else tuple(map(str, names)),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{note.name} is damaged ({error!s:.200}). Save the model again.") from error
