"""Exported files in their own runtimes."""

from keras_vit.runtimes.exported import Exported, format_of, load_exported

__all__ = ["Exported", "format_of", "load_exported"]
