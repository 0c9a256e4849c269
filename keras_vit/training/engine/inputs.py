"""The data of one call of `train`: checked against the model and the recipe, and opened as batches."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from keras_vit import data
from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import advice, option
from keras_vit.data import class_checks
from keras_vit.data.source import DatasetSource, Source
from keras_vit.data.streams import Stream, is_stream
from keras_vit.devices import cluster, collectives
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.classes import same_classes
from keras_vit.probes import head
from keras_vit.training.engine import batch_statistics
from keras_vit.training.engine.checkpoints import Plan
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.recipes.recipe import Recipe

_STEPS_WITHOUT_EPOCHS = 1000
_DISTILLING = ("distillation", "distillation_weight", "temperature")
_AUGMENTING = ("augmentation", *(field.name for field in dataclasses.fields(data.Augmentation)))


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a data set's images are decoded."""

    workers: int | None
    processes: int
    on_error: str
    uint8: bool

    def __post_init__(self) -> None:
        check_choice("on_error", self.on_error, ("raise", "skip"))
        whole_number("processes", self.processes, minimum=0)


@dataclasses.dataclass
class Feed:
    """The batches of a run. Each depends on its number alone, so a checkpoint needs no position."""

    sources: Mapping[str, Source]
    described: ModelDescription
    recipe: Recipe
    reading: Reading
    seed: int
    class_weights: Any
    talks: bool

    def __post_init__(self) -> None:
        self.seed = whole_number("seed", self.seed, minimum=0)
        self.train, self.val = self.sources["train"], self.sources.get("val")
        self.batch_size = self.recipe.batch_size // self.recipe.accumulate
        if self.class_weights is None:
            return
        if self.recipe.objective != "labels":
            raise ValueError(f"This recipe uses no labels; leave out {option('class_weights')}.")
        if not self.train.dataset:
            raise ValueError(
                f"{option('class_weights')} needs a keras_vit data set; let train give (images, labels, "
                "weights)."
            )
        self.train.dataset.sample_weights(self.class_weights)  # Fails now, and not after the probe.

    def plan(self, validate_every: int | None) -> Plan:
        recipe, images = self.recipe, self.train.count
        if validate_every is None:
            validate_every = math.ceil(images / recipe.batch_size) if images else _STEPS_WITHOUT_EPOCHS
        steps_per_epoch = whole_number("validate_every", validate_every)
        return Plan(recipe.total_steps(images or 0), steps_per_epoch, self.batch_size, recipe.accumulate)

    def batches(self, start_step: int, shard: tuple[int, int]) -> Iterable[Any]:
        own = {
            "augmentation": self.recipe.augmentation,
            "seed": self.seed,
            "class_weights": self.class_weights,
        }
        return self.train.training_batches(
            batch_size=self.batch_size, start_step=start_step, shard=shard, **own, **vars(self.reading)
        )

    @property
    def validation(self) -> Callable[..., Iterable[Any]] | None:
        """`validation(shard=)` gives the batches to evaluate after each epoch."""
        if (val := self.val) is None:
            return None
        size, replicas = self.batch_size, cluster.current().replicas
        if val.dataset:
            size = min(size, math.ceil(len(val.dataset) / replicas) * replicas)
        return functools.partial(val.evaluation_batches, batch_size=size, pad=True, **vars(self.reading))

    def prepare(self, trainee: Trainee) -> None:
        """What comes before a new run's first step: checks of the images, and the probe."""
        train, val, recipe, view = self.train, self.val and self.val.dataset, self.recipe, trainee.view
        if val and self.reading.on_error == "raise":
            data.check_readable(val, train.spec)
        if recipe.objective != "labels":
            return
        steps, new_head = recipe.total_steps(train.count or 0), head.has_new_head(view)
        if recipe.probe and train.labelled and new_head:
            if steps:
                batch_statistics.measure(view, self.batches, self.batch_size)
            names = self.described.class_names or map(str, range(self.described.classes))
            head.start_from_probe(
                view,
                train.for_probe(
                    recipe.probe_images, names, bool(train.multi_label or self.described.multi_label)
                ),
                class_weights=self.class_weights,
                images=recipe.probe_images,
                batch_size=self.batch_size,
                verbose=self.talks and collectives.is_chief(),
            )
        elif not steps and (new_head or not head.head_layers(view)):
            warnings.warn(
                "The run has no steps and no probe, so the head stays as it is, untrained if it is new. Give "
                f"it epochs; the probe needs {option('probe', True)}, labels, and a keras_vit head or a "
                "final Dense.",
                stacklevel=4,
            )


def open_sources(
    train: Any, val: Any, model: ModelDescription, recipe: Recipe, teacher: Any, overrides: Mapping[str, Any]
) -> dict[str, Source]:
    """`train` and any `val`, once it is clear that the run can use them."""
    _check_teacher(teacher, recipe)
    given = {"train": train} if val is None else {"train": train, "val": val}
    sources = {name: _open(name, part, model, recipe) for name, part in given.items()}
    train, val = sources["train"], sources.get("val")
    if recipe.epochs and train.count is None:
        raise ValueError(
            f"train repeats, or is too long to count, so epochs cannot be used; pass {option('steps')}."
        )
    if not train.dataset and (names := [name for name in _AUGMENTING if overrides.get(name)]):
        raise ValueError(
            f"{names[0]}={overrides[names[0]]!r} has no effect on a pipeline of your own, which does its own "
            "augmentation. Leave it out, or read the images with keras_vit.data."
        )
    if val and val.is_endless:
        raise ValueError("val never ends; take repeat() out of its pipeline.")
    if recipe.objective == "labels":
        _check_labels(train, val, model, teacher)
    if not val and (recipe.keep_best or recipe.patience):
        raise ValueError(
            f"{option('keep_best')} and patience compare epochs on validation images; hold some out."
        )
    return sources


def _open(name: str, part: Any, model: ModelDescription, recipe: Recipe) -> Source:
    if is_stream(part):
        if recipe.objective != "labels":
            return Stream(part, model.input, 0, name)
        model.check_classifier()
        return Stream(part, model.input, model.classes, name)
    if not isinstance(part, data.Dataset):
        raise ValueError(
            f"{name} must be one keras_vit data set, not a {type(part).__name__}. Make it with "
            "keras_vit.data.from_folder, from_csv, from_arrays or from_tfds, or pass a tf.data or grain "
            "data set or a torch DataLoader."
        )
    if not len(part):
        raise ValueError(f"{name} holds no images.")
    return DatasetSource(part, model.input, name)


def _check_teacher(teacher: Any, recipe: Recipe) -> None:
    if teacher is not None:
        if not isinstance(teacher, keras.Model):
            raise ValueError(
                f"teacher must be a Keras model, not a {type(teacher).__name__}; "
                "open a checkpoint with keras_vit.load_pretrained."
            )
        if recipe.objective != "labels":
            raise ValueError(
                f"{option('objective', recipe.objective)} uses no labels; leave out the teacher."
            )
    elif recipe.architecture.get("distillation_token"):
        raise ValueError(f"The recipe {recipe.name!r} distils; give it a teacher, or use the recipe 'deit'.")
    elif unused := [name for name in _DISTILLING if getattr(recipe, name) != getattr(Recipe, name)]:
        raise ValueError(f"{unused[0]} says how to learn from a teacher; give one, or leave it out.")


def _check_labels(
    train: Source, val: Source | None, model: ModelDescription, teacher: keras.Model | None
) -> None:
    if not train.labelled and teacher is None:
        raise ValueError(
            f'train has no labels; pass a {option("teacher")}, or use the recipe "masked_patches" or "mae".'
        )
    if val is not None and not val.labelled:
        raise ValueError("val has no labels to be scored on; pass labelled images or None.")
    named = [part.dataset for part in (train, val) if part and part.dataset]
    if len(named) == 2 and train.labelled and not same_classes(named[1].class_names, named[0].class_names):
        raise ValueError(
            "train and val have different classes; "
            + advice("read val with class_names=train.class_names.", "pass --class_names.")
        )
    taught_by = None if teacher is None else describe(teacher)
    for part in named:
        if part.class_names:
            class_checks.check_classes(model, part)
            if taught_by:
                class_checks.check_classes(taught_by, part, "teacher")
    if train.multi_label and model.multi_label is False:
        raise ValueError(
            "train has several labels per image; build the model "
            + advice('with classifier_activation="sigmoid".', "with keras-vit finetune --multi_label.")
        )
    multi_label = bool(train.multi_label or model.multi_label)
    if val is not None and val.multi_label and not multi_label:
        raise ValueError(
            f"val is multi-label and train is not; read train with {option('multi_label', True)} too."
        )
    if taught_by:
        class_checks.check_teacher(model, taught_by, multi_label)
