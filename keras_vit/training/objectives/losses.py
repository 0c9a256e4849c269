"""Classification losses and metrics on logits (batch, classes) and one-hot, multi-hot or soft targets."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import check_rate


class _CrossEntropy(keras.losses.Loss):
    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.label_smoothing = check_rate("label_smoothing", label_smoothing)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras copies the batch's size to the GPU to divide by it, which makes torch wait in every step.
        given = [y_true, y_pred] + [sample_weight] * (sample_weight is not None)
        plain = keras.backend.backend() == "torch" and all(type(x).__name__ == "Tensor" for x in given)
        by_row = plain and y_pred.ndim == 2 and all(x.ndim == 1 for x in given[2:])
        if not by_row or self.reduction != "sum_over_batch_size":
            return super().__call__(y_true, y_pred, sample_weight)
        targets, logits, *weights = (ops.cast(x, self.dtype) for x in given)
        losses = self.call(targets, logits)
        return (losses * weights[0] if weights else losses).sum() / max(len(losses), 1)

    def _smoothed(self, targets: Any, logits: Any) -> Any:
        classes = logits.shape[-1]
        # Class indices would broadcast against the logits and give a wrong loss with no error.
        if len(targets.shape) != len(logits.shape) or targets.shape[-1] not in (None, classes):
            raise ValueError(
                f"{type(self).__name__} needs targets shaped like the logits, {tuple(logits.shape)}, but got "
                f"{tuple(targets.shape)}; convert class indices with keras.utils.to_categorical."
            )
        return targets * (1 - self.label_smoothing) + self.label_smoothing / classes

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"label_smoothing": self.label_smoothing}


@keras.saving.register_keras_serializable(package="keras_vit")
class SoftmaxCrossEntropy(_CrossEntropy):
    """The loss for one class per image, with which the paper fine-tunes.

    It takes one-hot or soft targets and logits, both `(batch, classes)`.

    Args:
        label_smoothing: The share of each target that is spread evenly over the classes.
        **kwargs: Arguments of `keras.losses.Loss`, such as `name`.

    Example:

    ```python
    model = kv.ViTB16(weights="i21k", classes=10, classifier_activation=None)
    model.compile(kv.training.Momentum(0.01), kv.training.SoftmaxCrossEntropy())
    ```
    """

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return -ops.sum(self._smoothed(y_true, y_pred) * ops.log_softmax(y_pred), axis=-1)


@keras.saving.register_keras_serializable(package="keras_vit")
class SigmoidCrossEntropy(_CrossEntropy):
    """The loss for multi-label images, with which the paper also pre-trains.

    It takes multi-hot or soft targets and logits, both `(batch, classes)`, and sums over the classes. Keras's
    `BinaryCrossentropy` averages over them, which divides the gradient by the number of classes.

    Args:
        label_smoothing: The share of each target that is spread evenly over the classes.
        **kwargs: Arguments of `keras.losses.Loss`, such as `name`.

    Example:

    ```python
    model = kv.ViTB16(weights="i21k", classes=10, classifier_activation="sigmoid")
    trainee = kv.training.logits_of(model)
    trainee.compile(kv.training.Momentum(0.01), kv.training.SigmoidCrossEntropy())
    ```
    """

    def call(self, y_true: Any, y_pred: Any) -> Any:
        # Softplus has the right slope at 0, where a zero head starts; max(x, 0) + log1p(exp(-|x|)) does not.
        return ops.sum(ops.softplus(y_pred) - self._smoothed(y_true, y_pred) * y_pred, axis=-1)


@keras.saving.register_keras_serializable(package="keras_vit")
def all_labels_right(targets: Any, logits: Any) -> Any:
    """1 for each image whose every label is on the right side of a probability of one half."""
    return ops.cast(ops.all(ops.equal(logits >= 0, targets > 0.5), axis=-1), "float32")


@keras.saving.register_keras_serializable(package="keras_vit")
def best_class_right(targets: Any, logits: Any) -> Any:
    """1 for each image whose best class is among its labels."""
    chosen = ops.take_along_axis(targets, ops.argmax(logits, axis=-1)[:, None], axis=-1)[:, 0]
    return ops.cast(chosen > 0.5, "float32")


def accuracy_metric(multi_label: bool, scored_on_one_label: bool = False) -> keras.metrics.Metric:
    """The metric called `accuracy`, on logits, for `compile(weighted_metrics=[...])`.

    Multi-label training that is scored on images of one label counts their best class, as `report` does.
    """
    if multi_label:
        rule = best_class_right if scored_on_one_label else all_labels_right
        return keras.metrics.MeanMetricWrapper(rule, name="accuracy")
    return keras.metrics.CategoricalAccuracy(name="accuracy")


class ClassMean(keras.metrics.Metric):
    """`"balanced_accuracy"`, the mean recall of the classes that have images, or the mean `"f1"`, on logits.

    The other arguments are as in `accuracy_metric`.
    """

    def __init__(self, name: str, classes: int, multi_label: bool, scored_on_one_label: bool = False) -> None:
        super().__init__(name=name, dtype="float32")
        self._multi_label, self._by_threshold = multi_label, multi_label and not scored_on_one_label
        # Of each class: its images, those that were given it, and those that rightly were.
        self.counts = self.add_variable((3, classes), "zeros", name="counts")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        def best(rows: Any) -> Any:
            return ops.one_hot(ops.argmax(rows, axis=-1), self.counts.shape[1], dtype="float32")

        truth = ops.cast(y_true > 0.5, "float32") if self._multi_label else best(y_true)
        guess = ops.cast(y_pred >= 0, "float32") if self._by_threshold else best(y_pred)
        rows = ops.stack([truth, guess, truth * guess])
        if sample_weight is not None:
            rows = rows * ops.reshape(ops.cast(sample_weight, "float32"), (1, -1, 1))
        self.counts.assign_add(ops.sum(rows, axis=1))

    def result(self) -> Any:
        images, guessed, right = ops.unstack(ops.convert_to_tensor(self.counts))
        total = (images + guessed) / 2 if self.name == "f1" else images
        present = ops.sum(ops.cast(total > 0, "float32"))
        return ops.divide_no_nan(ops.sum(ops.divide_no_nan(right, total)), present)
