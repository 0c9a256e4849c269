"""The bases of the Keras models that train another model in place."""

from __future__ import annotations

from typing import Any, Self

import keras
from keras import ops

from keras_vit._utils.checks import checked
from keras_vit._utils.tensors import Tensor
from keras_vit.layers.base import arguments_of
from keras_vit.models import metadata_of
from keras_vit.models.graph.stock import can_rebuild


class Objective(keras.Model):
    """A float32 model that checks, keeps and saves the `arguments` in its constructor's `locals()`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(**{"dtype": "float32"} | arguments["kwargs"])
        kind = arguments["__class__"]
        given = {name: arguments[name] for name in arguments_of(kind)}
        for name, value in checked(kind.__init__, given).items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        names = "name", *arguments_of(type(self))
        return {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        values = {name: keras.saving.deserialize_keras_object(value) for name, value in config.items()}
        for name, value in values.items():
            # Keras would build a Sequential only after the constructor, which needs its graph.
            if isinstance(value, keras.Model) and not value.built:
                value.build_from_config(config[name].get("build_config"))
        return cls(**values)


class PatchObjective(Objective):
    """Self-supervision whose loss is a mean over the patches that the output flags as `"selected"`.

    Attributes:
        compared: The class of the loss, and the output's keys for its targets and predictions.
    """

    compared: tuple[Any, str, str]

    def check_backbone(self, method: str) -> None:
        options = metadata_of(self.backbone).options
        if not is_grid_backbone(self.backbone) or options.dynamic_size or options.stem_name:
            raise ValueError(
                f"{method} needs a keras_vit model of a fixed size, with include_top=False and no pooling."
            )

    def patch_weights(self, outputs: dict[str, Tensor], image_weights: Tensor) -> Tensor:
        """Weights under which a mean over all patches is the mean over the selected ones."""
        weights = outputs["selected"] / ops.mean(outputs["selected"], axis=1, keepdims=True)
        return weights if image_weights is None else weights * ops.cast(image_weights, "float32")[:, None]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        make_loss, *keys = self.compared
        (targets, outputs), weights = map(y_pred.get, keys), self.patch_weights(y_pred, sample_weight)
        if keras.backend.backend() != "torch":
            return make_loss()(targets, outputs, weights)
        # There Keras's own mean would wait to copy the count to the GPU.
        return ops.sum(make_loss().call(targets, ops.cast(outputs, "float32")) * weights) / weights.numel()


def is_grid_backbone(model: keras.Model) -> bool:
    """Whether this is one of our models as `include_top=False` gives it."""
    options = metadata_of(model).options
    return not (options.include_top or options.pooling or options.feature_blocks) and can_rebuild(model)
