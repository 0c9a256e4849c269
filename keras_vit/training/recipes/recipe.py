"""`Recipe`: all the settings of a training run."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.checks import (
    Count,
    Flag,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Whole,
    check_fields,
    height_and_width,
    whole_number,
)
from keras_vit._utils.options import option
from keras_vit._utils.tensors import to_numpy
from keras_vit.config import Config, ViTConfig
from keras_vit.data import Augmentation
from keras_vit.models import metadata_of
from keras_vit.models.surgery import with_config
from keras_vit.training.objectives.losses import SigmoidCrossEntropy, SoftmaxCrossEntropy
from keras_vit.training.optim.layerwise import layer_rate_scales
from keras_vit.training.optim.optimizers import AdamW, Momentum
from keras_vit.training.optim.schedules import Decay, WarmupDecay

_Config = TypeVar("_Config", bound=Config)
Metric = Literal["auto", "accuracy", "balanced_accuracy", "f1", "loss"]

# Fields of the model's config that hold for the length of a run.
FOR_THE_RUN = ("dropout_rate", "drop_path_rate", "patch_dropout_rate", "frozen_statistics")
# Giving one of a pair drops the other.
_ALTERNATIVES = (("steps", "epochs"), ("warmup_steps", "warmup_fraction"))
_METRICS_OF = {"masked_patches": ("auto", "accuracy", "loss"), "mae": ("auto", "loss")}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run. `get_recipe` gives the named recipes, and `train` follows one.

    A step is one update of the weights. A recipe cannot be changed; `replace` makes a changed copy.

    Args:
        name: The name in logs and in the run folder.
        steps: The length of the run in steps. Give either this or `epochs`.
        epochs: The length of the run in passes over the images.
        batch_size: The images in one update, over all devices.
        accumulate: Cut each update into this many smaller batches, to save memory.
        optimizer: `"adamw"`, or `"momentum"` for SGD with momentum.
        learning_rate: The peak learning rate, at the end of the warm-up.
        decay: How the learning rate falls after that: `"cosine"`, `"linear"` or `"constant"`.
        warmup_steps: The length of the linear warm-up in steps.
        warmup_fraction: The length of the warm-up as a share of the run, in place of `warmup_steps`.
        start_rate: The learning rate before the warm-up.
        end_rate: The learning rate after the decay.
        weight_decay: The decoupled weight decay of the kernels.
        beta_2: The decay of AdamW's second moment.
        clip_norm: The largest global norm of a gradient; `None` for no clipping.
        polyak: The decay of a moving average that replaces the weights at the end; `None` for no average.
        keep_best: End with the weights of the epoch that scored best on the validation images.
        patience: Stop after this many epochs in a row without a better score, and keep the best.
        metric: That score, which is also logged: `"accuracy"`, `"balanced_accuracy"`, `"f1"` (the mean over
            the classes) or `"loss"`. `"auto"` is the accuracy, or the loss for MAE.
        loss: The `"softmax"` or `"sigmoid"` cross-entropy. `"auto"` follows the model's head.
        label_smoothing: The share of each target that is spread evenly over the classes.
        augmentation: The random changes to the training images, a `kv.data.Augmentation`.
        probe: Start an untrained head from the linear probe; see `start_from_probe`. If training then ends
            with a lower `metric` on the validation images, the probe's weights are kept.
        probe_images: Fit the probe on a stratified sample of about this many images.
        objective: Learn the `"labels"`, or hide patches and learn their colours (`"masked_patches"`) or their
            pixels (`"mae"`).
        mask_rate: The share of the patches that those two objectives hide.
        decoder_width: The width of MAE's decoder.
        decoder_depth: The number of blocks in MAE's decoder.
        normalize_targets: Standardise each patch's pixels for MAE's loss.
        distillation: With a teacher, learn its decisions (`"hard"`) or its probabilities (`"soft"`).
        distillation_weight: The teacher's share of the loss, from 0 to 1.
        temperature: The temperature of soft distillation.
        image_size: The input size that the recipe was written for. `configure` and `adapt` apply it.
        architecture: The config fields that the recipe was written for. `configure` and `adapt` apply them.
        dropout_rate: The dropout rate; `None` keeps the model's.
        drop_path_rate: The rate of stochastic depth; `None` keeps the model's.
        patch_dropout_rate: The share of a ViT's patches to leave out of each training image, to save time;
            `None` keeps the model's.
        layer_decay: Multiply the learning rate by this for each block further from the head.
        last_blocks: Train only this many blocks at the end, and what follows them.
        lora_rank: Train only the head and LoRA adapters of this rank, and merge those at the end; 0 is off.
        frozen_statistics: Train an EfficientNet with the stored statistics of its batch norms, which then
            stay as they are; `None` keeps the model's setting.
        remat: Recompute each block in the backward pass, to save memory.
        precision: Train in `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`; `None` keeps the model's.
        tf32: Allow or forbid TF32 in float32 products. `None` leaves the backend's setting, which is on in
            JAX and TensorFlow and off in torch.
        sweep_rates: The learning rates that `sweep` tries.
        held_out: The share of the training images that `sweep` scores them on.

    Example:

    ```python
    recipe = kv.training.Recipe(epochs=10, batch_size=64, learning_rate=3e-4, warmup_fraction=0.1)
    ```
    """

    name: str = "custom"
    steps: Whole | None = None
    epochs: Whole | None = None
    batch_size: Count = 512
    accumulate: Count = 1

    optimizer: Literal["adamw", "momentum"] = "adamw"
    learning_rate: NonNegative = 1e-3
    decay: Decay = "cosine"
    warmup_steps: Whole | None = None
    warmup_fraction: Rate | None = None
    start_rate: NonNegative = 0.0
    end_rate: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    beta_2: Rate = 0.999
    clip_norm: Positive | None = None
    polyak: Rate | None = None

    keep_best: Flag = False
    patience: Count | None = None
    metric: Metric = "auto"

    loss: Literal["auto", "softmax", "sigmoid"] = "auto"
    label_smoothing: Rate = 0.0
    augmentation: Augmentation = field(default_factory=lambda: Augmentation(flip=None))
    probe: Flag = False
    probe_images: int | None = None
    objective: Literal["labels", "masked_patches", "mae"] = "labels"
    mask_rate: Rate = 0.5
    decoder_width: Count = 512
    decoder_depth: Count = 8
    normalize_targets: Flag = True
    distillation: Literal["hard", "soft"] = "hard"
    distillation_weight: Fraction = 0.5
    temperature: Positive = 1.0

    image_size: int | tuple[int, int] | None = None
    architecture: Mapping[str, Any] = field(default_factory=dict)
    dropout_rate: Rate | None = None
    drop_path_rate: Rate | None = None
    patch_dropout_rate: Rate | None = None

    layer_decay: Positive | None = None
    last_blocks: Whole | None = None
    lora_rank: Whole | None = 0
    frozen_statistics: Flag | None = None
    remat: Flag = False
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16"] | None = None
    tf32: Flag | None = None

    sweep_rates: Sequence[float] = ()
    held_out: float = 0.1

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(
                f"Give one of steps and epochs, not {option('steps', self.steps)} and "
                f"{option('epochs', self.epochs)}."
            )
        if self.warmup_steps is not None and self.warmup_fraction is not None:
            raise ValueError(f"Give {option('warmup_steps')} or warmup_fraction, not both.")
        if self.probe_images is not None:
            whole_number("probe_images", self.probe_images, minimum=2)
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"{option('accumulate', self.accumulate)} must divide "
                f"{option('batch_size', self.batch_size)}."
            )
        if (self.layer_decay or 0) > 1:
            raise ValueError(f"{option('layer_decay', self.layer_decay)} must be at most 1.")
        if self.image_size is not None:
            height_and_width("image_size", self.image_size)
        if self.patch_dropout_rate and self.objective == "masked_patches":
            raise ValueError("Masked patch prediction needs every patch; leave out patch_dropout_rate.")
        if self.patch_dropout_rate and self.objective == "mae":
            raise ValueError("MAE drops patches itself; set mask_rate, and leave out patch_dropout_rate.")
        if self.metric not in _METRICS_OF.get(self.objective, get_args(Metric)):
            raise ValueError(
                f"{option('objective', self.objective)} has no {option('metric', self.metric)}; pass "
                f"{option('metric', 'loss')}."
            )
        if not isinstance(self.augmentation, Augmentation):
            raise ValueError(
                f"{option('augmentation', self.augmentation)} must be a keras_vit.data.Augmentation."
            )
        if not isinstance(self.architecture, Mapping):
            raise ValueError(
                f"{option('architecture', self.architecture)} must be a dict of config fields, or {{}}."
            )
        if unknown := set(self.architecture) - _field_names(ViTConfig):
            raise ValueError(f"architecture has {sorted(unknown)}, which are not fields of ViTConfig.")

    def replace(self, **changes: Any) -> Recipe:
        """Make a copy with other settings.

        Args:
            **changes: Any field of the recipe or of its augmentation. Giving `steps` clears `epochs`, and the
                other way round; so do `warmup_steps` and `warmup_fraction`.

        Returns:
            A new `Recipe`.

        Example:

        ```python
        recipe = kv.training.get_recipe("finetune_cifar").replace(steps=1000, warmup_steps=100, flip=False)
        ```
        """
        augmenting = {name: changes.pop(name) for name in _field_names(Augmentation) & set(changes)}
        if unknown := set(changes) - _field_names(Recipe):
            known = ", ".join(sorted(_field_names(Recipe) | _field_names(Augmentation)))
            raise ValueError(f"A recipe has no setting {min(unknown)!r}; it has {known}.")
        for pair in _ALTERNATIVES:
            if any(changes.get(name) is not None for name in pair):
                changes = dict.fromkeys(pair) | changes
        new = dataclasses.replace(self, **changes)
        return dataclasses.replace(new, augmentation=dataclasses.replace(new.augmentation, **augmenting))

    def total_steps(self, images: int) -> int:
        """The number of steps in a run on a data set with that many `images`."""
        return self.steps or (self.epochs or 0) * math.ceil(images / self.batch_size)

    def make_schedule(self, steps: int) -> WarmupDecay:
        """The learning-rate schedule for a run of `steps` updates."""
        warmup = self.warmup_steps or round((self.warmup_fraction or 0) * steps)
        if warmup >= steps:
            if steps and self.warmup_steps:
                warnings.warn(
                    f"The warm-up of {warmup} steps would fill this run of {steps}, so it is cut to "
                    f"{steps // 5}. Set {option('warmup_steps')} to choose another.",
                    stacklevel=2,
                )
            warmup = steps // 5
        start, end = (min(rate, self.learning_rate) for rate in (self.start_rate, self.end_rate))
        return WarmupDecay(self.learning_rate, max(steps, 1), warmup, self.decay, start, end)

    def make_optimizer(self, steps: int, model: keras.Model | None = None) -> keras.optimizers.Optimizer:
        """Make the recipe's optimiser, for your own call of `fit`.

        Args:
            steps: The number of updates in the run. Each takes `accumulate` batches.
            model: The model to train. Only `layer_decay` needs it.

        Returns:
            An `AdamW` or a `Momentum`, with the recipe's schedule.

        Example:

        ```python
        recipe, model = kv.training.get_recipe("quick"), kv.ViTB16(weights="i21k", classes=10)
        trainee = kv.training.logits_of(model)
        trainee.compile(recipe.make_optimizer(500, model), recipe.make_loss())
        ```
        """
        if self.layer_decay is not None and model is None:
            raise ValueError(
                f"{option('layer_decay')} depends on the model's depth; call make_optimizer(steps, model)."
            )
        scales = None if self.layer_decay is None else layer_rate_scales(model, self.layer_decay)
        if scales and self.objective == "mae":
            scales["decoder"] = 1.0  # Its blocks have the names of the encoder's.
        make: Any = functools.partial(AdamW, beta_2=self.beta_2) if self.optimizer == "adamw" else Momentum
        return make(
            self.make_schedule(steps),
            weight_decay=self.weight_decay,
            clip_norm=self.clip_norm,
            accumulate=self.accumulate,
            polyak=self.polyak,
            rate_scales=scales,
        )

    def make_loss(self, multi_label: bool = False) -> keras.losses.Loss:
        """Make the recipe's loss, for your own call of `fit`.

        Args:
            multi_label: Whether an image may have several classes.

        Returns:
            A `SoftmaxCrossEntropy` or a `SigmoidCrossEntropy`. Both take logits.
        """
        if multi_label and self.loss == "softmax":
            raise ValueError(
                f"{option('loss', 'softmax')} cannot train a multi-label head; pass "
                f"{option('loss', 'sigmoid')}."
            )
        sigmoid = multi_label or self.loss == "sigmoid"
        return (SigmoidCrossEntropy if sigmoid else SoftmaxCrossEntropy)(self.label_smoothing)

    def config_changes(self, config: Config) -> dict[str, Any]:
        """The recipe's values for the fields in which `config` differs. Fields that it lacks are ignored."""
        size = None if self.image_size is None else height_and_width("image_size", self.image_size)
        own = {name: getattr(self, name) for name in FOR_THE_RUN}
        wanted = {**self.architecture, "image_size": size, **own}
        if getattr(config, "distillation_token", False) or not config.classes:
            wanted["pre_logits"] = None
        if not config.classes:
            wanted["head_bias"] = None
        return {k: v for k, v in wanted.items() if v is not None and getattr(config, k, v) != v}

    def configure(self, config: _Config) -> _Config:
        """Apply the recipe's image size, architecture and dropout rates to a config, to train from scratch.

        Args:
            config: A `ViTConfig`, `ResNetConfig` or `EfficientNetConfig`.

        Returns:
            A new config.

        Example:

        ```python
        config = kv.ViTConfig(width=384, heads=6, mlp_width=1536)
        model = kv.VisionTransformer(kv.training.get_recipe("plain_s16").configure(config))
        ```
        """
        return dataclasses.replace(config, **self.config_changes(config))

    def adapt(self, model: keras.Model) -> keras.Model:
        """Apply the recipe's image size, architecture and dropout rates to a model.

        Args:
            model: A keras_vit model. It is left unchanged.

        Returns:
            A changed copy, or `model` itself if nothing differs.

        Example:

        ```python
        recipe = kv.training.get_recipe("finetune_cifar")
        model = recipe.adapt(kv.ViTB16(weights="i21k", classes=10))  # now at 384 pixels
        ```
        """
        changes = self.config_changes(metadata_of(model).config)
        if not changes:
            return model
        new = with_config(model, **changes)
        for layer in new.layers:
            is_head = isinstance(layer, layers.ClassifierHead)
            if is_head and "head_bias" in changes and not to_numpy(layer.dense.kernel).any():
                layer.dense.bias.assign(np.full(layer.classes, changes["head_bias"], "float32"))
        return new


def _field_names(cls: Any) -> set[str]:
    return {each.name for each in dataclasses.fields(cls)}
