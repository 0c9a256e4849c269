"""Moved to `keras_vit.models.logits`."""

from keras_vit.models.logits import logits_model, logits_of

__all__ = ["logits_model", "logits_of"]
