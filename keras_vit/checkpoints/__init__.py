"""Released weights, and checkpoints in and out of Google's, timm's and transformers' formats."""

from keras_vit.checkpoints.errors import CheckpointError
from keras_vit.checkpoints.reading import read
from keras_vit.checkpoints.sources.catalog import Release, list_pretrained
from keras_vit.checkpoints.writing import save

__all__ = ["CheckpointError", "Release", "list_pretrained", "read", "save"]
