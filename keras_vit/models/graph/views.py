"""Moved to `keras_vit.models.views`."""

from keras_vit.models.views import embedding_model, view_of

__all__ = ["embedding_model", "view_of"]
