"""`Trainee`: the user's model, and what is compiled and fitted for it."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_vit._utils.options import option
from keras_vit.data.source import Source
from keras_vit.devices import cluster, precision
from keras_vit.layers.batch_norm import STATISTICS
from keras_vit.models import ModelDescription, blocks_of, cost, metadata_of
from keras_vit.models.class_names import name_classes
from keras_vit.models.graph.lookup import find_layers, policy_of
from keras_vit.models.logits import logits_of
from keras_vit.training.engine import batch_statistics
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.engine.view import copy_back, copy_in, view_for
from keras_vit.training.objectives.distillation import Distiller
from keras_vit.training.objectives.losses import ClassMean, accuracy_metric
from keras_vit.training.objectives.mae import MaskedAutoencoder
from keras_vit.training.objectives.masked_patches import MaskedPatchPredictor
from keras_vit.training.objectives.regression import ScaledHead
from keras_vit.training.optim import layerwise
from keras_vit.training.optim.optimizers import LossScaling
from keras_vit.training.recipes.recipe import Recipe

# Weights that no run trains, and that so make no step cheaper.
_NEVER_TRAINED = (*STATISTICS, "fixed_table", "random_features")


@dataclasses.dataclass(eq=False)
class Trainee:
    """One model in one run.

    Attributes:
        model: The user's. Only its weights change, and it learns `class_names` if it has none.
        view: `model` with the recipe's dropout, precision or LoRA; `model` itself if those change nothing.
        compiled: What `fit` is called on: the view's logits, or the view inside its objective.
        best: Keeps the weights of the probe, or of the best epoch.
        scaled: For a regression, the head that trains in place of the view's.
        peak_images_per_second: The speed at the devices' peak FLOP/s, if it is known.
    """

    model: keras.Model
    view: keras.Model
    compiled: keras.Model
    best: BestEpoch
    teacher: keras.Model | None = None
    peak_images_per_second: float | None = None
    class_names: Sequence[str] = ()
    scaled: ScaledHead | None = None
    _flags: list[tuple[Any, str, Any]] = dataclasses.field(default_factory=list)

    @classmethod
    @contextlib.contextmanager
    def by_recipe(
        cls,
        described: ModelDescription,
        model: keras.Model,
        teacher: keras.Model | None,
        recipe: Recipe,
        sources: Mapping[str, Source],
        seed: int,
    ) -> Iterator[Trainee]:
        """Within the block, the model is frozen and rematerialised as the recipe says."""
        flags = _flags_of(model, teacher)
        known = sources["train"].dataset if recipe.objective == "labels" else None
        try:
            with precision.using_tf32(recipe.tf32):
                with seeded(seed):
                    view = view_for(model, recipe)
                    scaled = ScaledHead(view, known.values) if known and known.values is not None else None
                    compiled = _compiled(view, described, recipe, sources, teacher, scaled)
                keeps_best = bool(recipe.keep_best or recipe.patience)
                weights = (compiled if scaled else view).weights
                best = BestEpoch(weights, recipe.metric, recipe.patience, keeps_best)
                peak, names = _peak_speed(view, recipe, teacher), known.class_names if known else ()
                yield cls(model, view, compiled, best, teacher, peak, names, scaled, flags)
        finally:
            _restore(flags)

    def commit(self) -> None:
        """Give the user's model what the view has learned."""
        if self.scaled:
            self.scaled.commit()
        copy_back(self.view, self.model)
        if self.class_names:
            name_classes(self.model, self.class_names)

    def load(self) -> None:
        """The reverse of `commit`."""
        copy_in(self.model, self.view)
        if self.scaled:
            self.scaled.load()

    def result(self) -> keras.Model:
        """The user's model, once training is over. What the run froze must not be saved as frozen."""
        _restore(self._flags)
        self.commit()
        return self.model

    @contextlib.contextmanager
    def as_given(self) -> Iterator[None]:
        """For saving the user's model in the middle of the run."""
        during = _flags_of(self.model, self.teacher)
        _restore(self._flags)
        try:
            yield
        finally:
            _restore(during)


def _flags_of(*models: keras.Model | None) -> list[tuple[Any, str, Any]]:
    """What is trainable, rematerialised or averaged."""
    found: list[tuple[Any, str]] = []
    for model in filter(None, models):
        # Layers first, since setting a layer's flag sets its variables'.
        found += [(layer, "trainable") for layer in find_layers(model, keras.layers.BatchNormalization)]
        found += [(variable, "trainable") for variable in model.weights]
        found += [(block, "remat") for block in blocks_of(model)]
        found += [(norm, "average_decay") for norm in batch_statistics.norms_of(model)]
    return [(each, name, getattr(each, name)) for each, name in found]


def _restore(flags: list[tuple[Any, str, Any]]) -> None:
    for each, name, value in flags:
        if getattr(each, name) != value:
            setattr(each, name, value)


def _peak_speed(model: keras.Model, recipe: Recipe, teacher: keras.Model | None) -> float | None:
    """The speed at which the devices would run at their peak, if that and the work of a step are known."""
    peak = precision.peak_flops(policy_of(model).compute_dtype)
    # Frozen weights, adapters and dropped patches make a step cheaper than the usual count.
    drops_patches = recipe.patch_dropout_rate or recipe.objective == "mae"
    if not peak or drops_patches or not all(w.trainable or w.name in _NEVER_TRAINED for w in model.weights):
        return None
    try:
        flops = cost(metadata_of(model).config).training_flops(1)
        flops += 0 if teacher is None else cost(metadata_of(teacher).config).flops
    except ValueError:
        return None
    return peak * cluster.current().devices / flops


def _compiled(
    model: keras.Model,
    described: ModelDescription,
    recipe: Recipe,
    sources: Mapping[str, Source],
    teacher: keras.Model | None,
    scaled: ScaledHead | None,
) -> keras.Model:
    if recipe.last_blocks is not None:
        for layer in layerwise.early_layers(model, recipe.last_blocks):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False  # Only this stops its moving statistics.
            for variable in layer.weights:
                variable.trainable = False
    batch_statistics.follow_recipe(model, recipe)
    if recipe.remat:
        if not blocks_of(model):
            raise ValueError(
                f"{option('remat', True)} needs keras_vit blocks, and {model.name!r} has none; leave it out."
            )
        for block in blocks_of(model):
            block.remat = True
    if not model.trainable_weights:
        raise ValueError("Every weight of the model is frozen; set trainable=True on the layers to train.")
    optimizer = recipe.make_optimizer(recipe.total_steps(sources["train"].count or 0), model)
    precision.warn_if_slower(dtype := policy_of(model).compute_dtype)
    if dtype == "float16":
        optimizer = LossScaling(optimizer)

    if recipe.objective != "labels":
        compiled = _self_supervised(model, recipe)
        compiled.compile(optimizer)
        return compiled
    if scaled:
        return scaled.compiled(optimizer)
    train, scored = sources["train"], sources.get("val", sources["train"])
    multi_label = bool(train.multi_label or described.multi_label)
    if teacher is None:
        compiled = logits_of(model)
    else:
        how = recipe.distillation, recipe.distillation_weight, recipe.temperature
        compiled = Distiller(model, teacher, *how, multi_label=multi_label, labelled=train.labelled)
    kind = multi_label, scored.labelled and not scored.multi_label
    metrics = [accuracy_metric(*kind)]
    if recipe.metric in ("balanced_accuracy", "f1"):
        metrics.append(ClassMean(recipe.metric, described.classes, *kind))
    compiled.compile(optimizer, recipe.make_loss(multi_label), weighted_metrics=metrics)
    return compiled


def _self_supervised(backbone: keras.Model, recipe: Recipe) -> keras.Model:
    if recipe.objective == "masked_patches":
        return MaskedPatchPredictor(backbone, recipe.mask_rate)
    decoder = recipe.decoder_width, recipe.decoder_depth
    autoencoder = MaskedAutoencoder(backbone, recipe.mask_rate, *decoder, recipe.normalize_targets)
    for block in blocks_of(autoencoder.decoder):
        block.remat = recipe.remat
    return autoencoder


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New layers take their seeds from Python's generator; the caller's own stream is left as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
