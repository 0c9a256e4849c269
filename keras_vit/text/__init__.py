"""Classifiers from class names alone, by the text tower of SigLIP or CLIP."""

from keras_vit.text.classifier import zero_shot

__all__ = ["zero_shot"]
