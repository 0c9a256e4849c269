"""A model as a file for another runtime."""

from keras_vit.export.api import Export, export_model

__all__ = ["Export", "export_model"]
