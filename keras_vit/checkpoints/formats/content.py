"""What a format reads from and writes to, with the files themselves left out."""

from __future__ import annotations

from dataclasses import dataclass

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats.json_fields import Settings

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"

# In order of preference. An index lists the shards of one checkpoint.
WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

# Written into every file of weights: it gives the version of our note, and marks the file as ours to replace.
MARK, MARK_VERSION = "keras_vit", 1


@dataclass(frozen=True)
class Content:
    """Tensors, `config.json`, `preprocessor_config.json`, and the note in the comment of our own `.npz`."""

    tensors: Tensors
    config: Settings | None = None
    preprocessor: Settings | None = None
    note: Settings | None = None
