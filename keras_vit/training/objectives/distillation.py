"""Learning from a teacher that sees the same augmented batch, as in DeiT."""

from __future__ import annotations

from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_vit._utils.checks import Fraction, Positive
from keras_vit.data import InputSpec
from keras_vit.layers.backend_ops import constant
from keras_vit.models.logits import logits_of, logits_of_each_head
from keras_vit.training.objectives.base import Objective
from keras_vit.training.objectives.losses import SigmoidCrossEntropy, SoftmaxCrossEntropy


@keras.saving.register_keras_serializable(package="keras_vit")
class Distiller(Objective):
    """A Keras model that trains a student, in place, to follow a teacher as well as the labels.

    The loss is `(1 - weight) * compiled loss + weight * teacher's term`. A student with a distillation token
    learns the teacher's term on that token's head. Outside training this model is the student alone, and
    gives logits, `(batch, classes)`.

    Args:
        student: The Keras classifier to train.
        teacher: Any Keras classifier of 0..255 images for the same classes, which gives logits or
            probabilities. Its weights are frozen, and batches are resized for it.
        kind: `"hard"` is the cross-entropy against the teacher's decisions. `"soft"` is `temperature ** 2`
            times the KL divergence between the two models at that temperature.
        weight: The teacher's share of the loss, from 0 to 1.
        temperature: Divides both models' logits if `kind` is `"soft"`.
        multi_label: Read both models' logits through sigmoids.
        labelled: If `False`, targets are ignored and may be left out, and every head learns from the teacher.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Example:

    ```python
    train = kv.data.from_folder("parts/")
    student = kv.ViTTi16(weights="i21k", classes=train.class_names)
    distiller = kv.training.Distiller(student, kv.load_pretrained("run/"), kind="soft", temperature=2)
    distiller.compile(kv.training.AdamW(1e-4), kv.training.SoftmaxCrossEntropy())
    distiller.fit(kv.data.training_batches(train, student, batch_size=16), steps_per_epoch=100)
    ```
    """

    def __init__(
        self,
        student: keras.Model,
        teacher: keras.Model,
        kind: Literal["hard", "soft"] = "hard",
        weight: Fraction = 0.5,
        temperature: Positive = 1.0,
        multi_label: bool = False,
        labelled: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self._given, self._wanted = InputSpec.of(student), InputSpec.of(teacher)
        self._heads, self._teacher_logits = logits_of_each_head(student), logits_of(teacher)
        self._check_pair()
        for variable in teacher.weights:
            variable.trainable = False
        self.built = True

    def _check_pair(self) -> None:
        if {id(v) for v in self.student.weights} & {id(v) for v in self.teacher.weights}:
            raise ValueError("The teacher shares weights with the student; load a separate copy of it.")
        ours = self._given.channels, self._heads.outputs[0].shape[-1]
        theirs = self._wanted.channels, self._teacher_logits.outputs[0].shape[-1]
        if ours != theirs:
            raise ValueError(
                f"The student has {ours[0]} channels and {ours[1]} classes, and the teacher {theirs[0]} and "
                f"{theirs[1]}; use a teacher trained for the same task."
            )

    def call(self, images: Any, training: bool = False) -> Any:
        outputs = keras.tree.flatten(self._heads(images, training=training))
        heads = [ops.cast(head, "float32") for head in outputs]
        logits = sum(heads) / len(heads)
        if not training:
            return logits
        teacher = ops.cast(self._teacher_logits(self._for_teacher(images), training=False), "float32")
        return {"logits": logits, "heads": heads, "teacher": ops.stop_gradient(teacher)}

    def _for_teacher(self, images: Any) -> Any:
        given, wanted = self._given, self._wanted
        images = ops.cast(images, "float32")
        if given.size != wanted.size:
            images = ops.image.resize(images, wanted.size, data_format="channels_last")
        if given.rescale:
            mean, std = _pixel_statistics(given)
            images = images * std + mean
        if wanted.rescale:
            mean, std = _pixel_statistics(wanted)
            images = (images - mean) / std
        return images

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if not isinstance(y_pred, dict):
            if _is_absent(y):
                return ops.zeros(())
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        heads, teacher = y_pred["heads"], y_pred["teacher"]
        if not self.labelled:
            return sum(self._term(teacher, head, sample_weight) for head in heads) / len(heads)
        own = super().compute_loss(x, y, heads[0], sample_weight, training)
        return (1 - self.weight) * own + self.weight * self._term(teacher, heads[-1], sample_weight)

    def _term(self, teacher: Any, student: Any, sample_weight: Any) -> Any:
        loss = SigmoidCrossEntropy() if self.multi_label else SoftmaxCrossEntropy()
        if self.kind == "hard":
            return loss(self._decisions(teacher), student, sample_weight)
        teacher, student = teacher / self.temperature, student / self.temperature
        targets = ops.sigmoid(teacher) if self.multi_label else ops.softmax(teacher)
        divergence = loss(targets, student, sample_weight) - loss(targets, teacher, sample_weight)
        return self.temperature**2 * divergence

    def _decisions(self, logits: Any) -> Any:
        if self.multi_label:
            return ops.cast(logits > 0, "float32")
        return ops.one_hot(ops.argmax(logits, axis=-1), logits.shape[-1], dtype="float32")

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if isinstance(y_pred, dict):
            y, y_pred = y if self.labelled else self._decisions(y_pred["teacher"]), y_pred["logits"]
        return super().compute_metrics(x, y_pred if _is_absent(y) else y, y_pred, sample_weight)


def _is_absent(targets: Any) -> bool:
    return targets is None or targets.shape[-1] == 0


def _pixel_statistics(spec: InputSpec) -> list[Any]:
    rule = spec.preprocessing
    return [constant(255 * np.array(values, "float32")) for values in (rule.mean, rule.std)]
