"""The paper's two optimisers, with the arithmetic of optax.

Keras's own differ in ways that change a run: momentum absorbs the rate, Adam's epsilon comes before the
bias correction, schedules and averages advance on every accumulated batch, and under `tf.distribute` each
replica clips its own share of the gradient.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_vit._utils.checks import check_number, check_rate, whole_number
from keras_vit._utils.options import option
from keras_vit._utils.tensors import to_numpy

_KERAS_SPELLINGS = {
    "global_clipnorm": "clip_norm",
    "clipnorm": "clip_norm",
    "gradient_accumulation_steps": "accumulate",
    "use_ema": "polyak",
    "ema_momentum": "polyak",
}


class _Optimizer(keras.optimizers.Optimizer):
    """Accumulation, clipping, decay and averaging around a subclass's `_direction`."""

    _moment_names: tuple[str, ...]

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule,
        *,
        weight_decay: float = 0.0,
        decayed: str = "kernel$",
        clip_norm: float | None = None,
        accumulate: int = 1,
        polyak: float | None = None,
        rate_scales: Mapping[str, float] | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        for argument in unknown:
            hint = f"; use {_KERAS_SPELLINGS[argument]}=" if argument in _KERAS_SPELLINGS else ""
            raise ValueError(f"{type(self).__name__} has no argument {argument!r}{hint}.")
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"{option('clip_norm', clip_norm)} must be above 0, or None for no clipping.")
        if polyak is not None:
            check_rate("polyak", polyak)
        scheduled = isinstance(learning_rate, LearningRateSchedule)
        super().__init__(learning_rate=learning_rate if scheduled else float(learning_rate), name=name)
        self.schedule: Any = learning_rate if scheduled else None
        # The base class would act on an attribute called `weight_decay` as well.
        self.decay_rate = check_number("weight_decay", weight_decay)
        self.decayed = decayed
        self.clip_norm = clip_norm
        self.accumulate = whole_number("accumulate", accumulate)
        self.polyak = polyak
        self._stateless = False
        self.rate_scales = {layer: float(scale) for layer, scale in (rate_scales or {}).items()}

    @property
    def iterations(self) -> Any:
        """Updates so far; accumulated batches count once."""
        batches = super().iterations
        return batches if self.accumulate == 1 else ops.floor_divide(batches, self.accumulate)

    @property
    def learning_rate(self) -> Any:
        return super().learning_rate if self.schedule is None else self.schedule(self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        self.schedule = value if isinstance(value, LearningRateSchedule) else None

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise ValueError(
            f"{type(self).__name__} decays the variables whose path matches decayed={self.decayed!r}; "
            "pass another pattern instead of calling exclude_from_weight_decay."
        )

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        layers = [next((n for n in v.path.split("/") if n in self.rate_scales), "") for v in variables]
        if self.rate_scales and not any(layers):
            raise ValueError(f"rate_scales names no trainable layer of this model: {list(self.rate_scales)}.")
        super().build(variables)
        self._scales = [self.rate_scales.get(layer, 1.0) for layer in layers]
        self._decays = [self.decay_rate if re.search(self.decayed, v.path) else 0.0 for v in variables]
        self._sums = self.add_optimizer_variables(variables, "sum") if self.accumulate > 1 else []
        self._averages = self.add_optimizer_variables(variables, "average") if self.polyak else []
        self._moments = self.add_optimizer_variables(variables, list(self._moment_names))

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        if trainable_variables is not None and not self.built:
            self.build(list(trainable_variables))
        if self._apply_fused(grads, trainable_variables) is not None:
            return
        if self.built and (self.clip_norm or self.accumulate > 1):
            indices = [self._index(v) for v in trainable_variables or ()] or range(len(grads))
            present = {index: g for index, g in zip(indices, grads, strict=True) if g is not None}
            combined = iter(self._combine(list(present.values()), list(present)))
            grads = [None if g is None else next(combined) for g in grads]
        super().apply(grads, trainable_variables)

    def stateless_apply(self, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        self._stateless = True  # The fused kernels work in place.
        try:
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)
        finally:
            self._stateless = False

    def _apply_fused(
        self, grads: Sequence[Any], variables: Sequence[Any] | None, loss_scale: Any = None
    ) -> Any:
        """`fused.update` on torch, where each operation is a launch; `None` if it cannot be used."""
        if keras.backend.backend() != "torch" or self._stateless or not self.built or variables is None:
            return None
        from keras_vit.training.optim import fused

        if len(grads) != len(variables) or not fused.can_update(variables):
            return None
        if not (present := [pair for pair in zip(grads, variables, strict=True) if pair[0] is not None]):
            return None
        grads, variables = zip(*present, strict=True)
        return fused.update(self, super().iterations, list(grads), variables, loss_scale)

    def _index(self, variable: Any) -> int:
        """The one private member of Keras that we use. Keras's own optimisers find their moments by it."""
        try:
            return self._get_variable_index(variable)
        except KeyError:
            raise ValueError(
                f"Unknown variable {variable.name!r}: this optimiser was built for others. Make a new one."
            ) from None

    def _combine(self, grads: list[Any], indices: list[int]) -> list[Any]:
        """The clipped mean gradient if an update is due, and otherwise the running sum to keep."""
        grads, replicas = _sum_over_replicas([ops.convert_to_tensor(g, sparse=False) for g in grads])
        if self.accumulate > 1:
            grads = [ops.add(g, self._sums[index]) for g, index in zip(grads, indices, strict=True)]
        factor: Any = 1 / self.accumulate
        if self.clip_norm:
            norm = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads)) / self.accumulate
            factor = factor * self.clip_norm / ops.maximum(norm, self.clip_norm)
        if self.accumulate > 1:
            factor = ops.where(self._update_is_due(), factor, 1.0)
        # Keras is about to sum over the replicas again.
        factor = factor / replicas
        return [g * factor for g in grads]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._index(variable)
        gradient = ops.cast(ops.convert_to_tensor(gradient, sparse=False), variable.dtype)
        value = ops.convert_to_tensor(variable)
        direction = self._direction(gradient, index)
        if self._decays[index]:
            direction = direction + self._decays[index] * value
        value = value - ops.cast(learning_rate, variable.dtype) * self._scales[index] * direction
        if self.polyak:
            weight, average = ops.cast(self._average_weight(), variable.dtype), self._averages[index]
            self._set(average, ops.add(average, weight * ops.subtract(value, average)))
        self._set(variable, value)
        if self.accumulate > 1:
            self.assign(self._sums[index], ops.where(self._update_is_due(), 0.0, gradient))

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Replace the weights by their Polyak average. `fit` calls this as it returns."""
        if self.polyak and self.built and int(to_numpy(self.iterations)):
            for variable in var_list:
                variable.assign(ops.copy(self._averages[self._index(variable)]))

    def _update_is_due(self) -> Any:
        return ops.equal(ops.mod(super().iterations, self.accumulate), self.accumulate - 1)

    def _set(self, variable: Any, value: Any) -> None:
        # A select and not a branch, which neither JAX's stateless step nor tf.distribute would take.
        if self.accumulate > 1:
            value = ops.where(self._update_is_due(), value, ops.convert_to_tensor(variable))
        self.assign(variable, value)

    def _average_weight(self) -> Any:
        """This weight debiases the average, so that a short run is not pulled towards its start."""
        decay = self.polyak or 0.0
        return (1 - decay) / self._bias_correction(decay)

    def _bias_correction(self, decay: float) -> Any:
        """1 - decay ** updates, without the digits that float32 loses near 1."""
        updates = ops.cast(self.iterations, "float32") + 1
        return -ops.expm1(updates * math.log(decay)) if decay else 1.0

    def _direction(self, gradient: Any, index: int) -> Any:
        """Advance the moments of variable `index` and return its step at a rate of 1."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        base = super().get_config()
        return {
            "name": base["name"],
            "learning_rate": base["learning_rate"],
            "weight_decay": self.decay_rate,
            "decayed": self.decayed,
            "clip_norm": self.clip_norm,
            "accumulate": self.accumulate,
            "polyak": self.polyak,
            "rate_scales": dict(self.rate_scales),
        }


def _sum_over_replicas(grads: list[Any]) -> tuple[list[Any], int]:
    """The whole batch's gradients and the replica count. Only TensorFlow hands an optimiser a share."""
    if keras.backend.backend() != "tensorflow":
        return grads, 1
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return grads, 1
    return context.all_reduce(tf.distribute.ReduceOp.SUM, grads), context.num_replicas_in_sync


@keras.saving.register_keras_serializable(package="keras_vit")
class AdamW(_Optimizer):
    """Adam with decoupled weight decay, equal to `optax.adamw`. The paper pre-trains with it.

    Args:
        learning_rate: A number, or a schedule, which is given the number of updates so far.
        beta_1: The decay of the gradient's moving average.
        beta_2: The decay of the squared gradient's moving average.
        epsilon: Added to the denominator, after the bias correction.
        **options: Any of the following.

    Keyword Args:
        weight_decay: Each update takes `learning_rate * weight_decay` of a weight away; by default 0.
        decayed: A regular expression for the paths of the variables that decay; by default the kernels.
        clip_norm: The largest global norm of an update's gradient.
        accumulate: Update once in this many batches, exactly as on one batch of them all.
        polyak: Keep a debiased moving average with this decay. It replaces the weights when `fit` ends.
        rate_scales: A factor on the learning rate for each named layer, such as `layer_rate_scales` gives.
        name: The optimiser's name.

    Example:

    ```python
    schedule = kv.training.WarmupDecay(1e-3, steps=10_000, warmup_steps=500)
    optimizer = kv.training.AdamW(schedule, weight_decay=0.1, clip_norm=1)
    ```
    """

    _moment_names = "momentum", "velocity"

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2 = check_rate("beta_1", beta_1), check_rate("beta_2", beta_2)
        self.epsilon = epsilon

    def _direction(self, gradient: Any, index: int) -> Any:
        means, squares = self._moments
        mean = ops.multiply(means[index], self.beta_1) + (1 - self.beta_1) * gradient
        square = ops.multiply(squares[index], self.beta_2) + (1 - self.beta_2) * ops.square(gradient)
        self._set(means[index], mean)
        self._set(squares[index], square)
        first, second = (ops.cast(self._bias_correction(b), mean.dtype) for b in (self.beta_1, self.beta_2))
        return mean / first / (ops.sqrt(square / second) + self.epsilon)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}


@keras.saving.register_keras_serializable(package="keras_vit")
class Momentum(_Optimizer):
    """SGD with momentum, equal to `optax.sgd`. The paper fine-tunes with it.

    It keeps `m = momentum * m + gradient` and takes a step of `learning_rate * m`.

    Args:
        learning_rate: A number, or a schedule, which is given the number of updates so far.
        momentum: The decay of `m`.
        **options: The keyword arguments of `AdamW`, such as `weight_decay`, `clip_norm` and `accumulate`.

    Example:

    ```python
    schedule = kv.training.WarmupDecay(0.01, steps=500, warmup_steps=100)
    optimizer = kv.training.Momentum(schedule, clip_norm=1, accumulate=8)
    ```
    """

    _moment_names = ("momentum",)

    def __init__(
        self, learning_rate: float | LearningRateSchedule = 0.01, momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum = check_rate("momentum", momentum)

    def _direction(self, gradient: Any, index: int) -> Any:
        trace = ops.multiply(self._moments[0][index], self.momentum) + gradient
        self._set(self._moments[0][index], trace)
        return trace

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"momentum": self.momentum}


@keras.saving.register_keras_serializable(package="keras_vit")
class LossScaling(keras.optimizers.LossScaleOptimizer):
    """Keras's wrapper for float16, with the same variables. On torch it does not wait for the device."""

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        inner, finite = self.inner_optimizer, None
        if self.built and isinstance(inner, _Optimizer):
            finite = inner._apply_fused(grads, trainable_variables, self.dynamic_scale)
        if finite is None:
            super().apply(grads, trainable_variables)
            return
        grows = finite & ops.equal(self.step_counter, self.dynamic_growth_steps - 1)
        self.dynamic_scale.assign(self.dynamic_scale * ops.where(finite, ops.where(grows, 2.0, 1.0), 0.5))
        self.step_counter.assign(ops.where(finite & ~grows, self.step_counter + 1, 0))


def inner_optimizer(model: keras.Model) -> keras.optimizers.Optimizer:
    """A compiled model's optimiser, without any loss scaling around it."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)
