"""What a model takes as input."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from keras_vit._utils.checks import Count, Size, check_fields
from keras_vit.config import Preprocessing
from keras_vit.models.graph.lookup import expects_standardized_input, find_metadata
from keras_vit.models.graph.rescaling import check_model


@dataclass(frozen=True)
class InputSpec:
    """The images that a model takes: their size, channels and preprocessing.

    Args:
        size: The `(height, width)`.
        channels: The number of channels.
        preprocessing: How a photo is resized, cropped and rescaled.
        rescale: Apply the mean and standard deviation while preparing, for a model that does not do so
            itself.

    Example:

    ```python
    pixels = kv.data.prepare_image("cat.jpg", kv.data.InputSpec.of(kv.ViTB16()))
    ```
    """

    size: Size
    channels: Count = 3
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    rescale: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "preprocessing", self.preprocessing.for_channels(self.channels))

    @classmethod
    def of(cls, model: Any) -> InputSpec:
        """The input of one of our models, of a model around one, or of any Keras image model.

        Args:
            model: That model, an exported file, or an `InputSpec`, which is returned as it is.

        Returns:
            An `InputSpec`.
        """
        if isinstance(model, cls):
            return model
        if isinstance(getattr(model, "image_input", None), cls):  # An exported file.
            return model.image_input
        shape = getattr(model, "input_shape", None)
        height, width, channels = shape[1:] if isinstance(shape, tuple) and len(shape) == 4 else (None,) * 3
        if (metadata := find_metadata(model)) is None:
            if height and width and channels:
                return cls((height, width), channels)
            raise ValueError(
                f"Cannot tell what images a model with input shape {shape} takes; build it on "
                "keras.Input((height, width, channels)) or pass an InputSpec in its place."
            )
        config = metadata.config
        size = height or config.image_size[0], width or config.image_size[1]
        spec = cls(
            size, channels or config.channels, metadata.preprocessing, expects_standardized_input(model)
        )
        check_model(model, (*size, spec.channels))
        return spec
