"""Running a model on images, for their classes, values or features."""

from keras_vit.inference.api import (
    Classification,
    classify,
    embed,
    iter_classify,
    iter_embed,
    iter_predict,
    predict,
    prepare,
)
from keras_vit.inference.loop import Output

__all__ = [
    "Classification",
    "Output",
    "classify",
    "embed",
    "iter_classify",
    "iter_embed",
    "iter_predict",
    "predict",
    "prepare",
]
