"""The copy of a model that trains with a recipe's dropout, precision or LoRA, and copying weights back."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence

import keras

from keras_vit.models import assemble, blocks_of, metadata_of, named_weights, snapshot, surgery
from keras_vit.models.adapt import adapt, backbone_config
from keras_vit.models.graph.lookup import find_layers, find_metadata, policy_of
from keras_vit.models.weights import merge_adapters, weights_as_they_are
from keras_vit.training.engine.batch_statistics import norms_of
from keras_vit.training.objectives.masked_patches import is_grid_backbone
from keras_vit.training.recipes.recipe import FOR_THE_RUN, Recipe


def working_copy(model: keras.Model, recipe: Recipe) -> keras.Model:
    """`model` under the recipe's dropout, precision, LoRA and objective; itself if those change nothing."""
    if (metadata := find_metadata(model)) is None:
        if recipe.lora_rank or recipe.precision or any(getattr(recipe, name) for name in FOR_THE_RUN):
            raise ValueError(
                f"{model.name!r} is not a keras_vit model, so the recipe cannot set its dropout, precision "
                "or LoRA, or freeze its statistics. Build those in, and pass dropout_rate=None, "
                "drop_path_rate=None, precision=None."
            )
        return model
    changes = recipe.config_changes(metadata.config)
    rates = {name: changes.pop(name) for name in FOR_THE_RUN if name in changes}
    if changes:
        warnings.warn(
            f"The recipe {recipe.name!r} was written for a model with {changes}, but this one is trained "
            "as it is. To follow the recipe, train recipe.adapt(model).",
            stacklevel=3,
        )
    dtype = recipe.precision if recipe.precision != policy_of(model).name else None
    lora_rank = recipe.lora_rank if recipe.lora_rank != metadata.options.lora_rank else 0
    if lora_rank and metadata.options.lora_rank:
        raise ValueError(
            f"lora_rank={lora_rank}, but the model has adapters of rank {metadata.options.lora_rank}. "
            "Leave lora_rank out to train those, or call keras_vit.merge_lora first."
        )
    headless = recipe.objective != "labels" and not is_grid_backbone(model)
    if not (rates or dtype or lora_rank or headless):
        return model
    try:
        copy = surgery.with_config(model, dtype=dtype, **rates) if rates or dtype else model
        copy = _grid_backbone(copy) if headless else copy
        return surgery.with_lora(copy, lora_rank) if lora_rank else copy
    except ValueError as error:
        raise ValueError(
            "The recipe's dropout, precision, LoRA or objective needs a rebuilt model. In a model of your "
            f"own, build the backbone with them (with_config, with_lora) before you add layers. {error}"
        ) from error


def _grid_backbone(model: keras.Model) -> keras.Model:
    checkpoint = snapshot(model)
    options = dataclasses.replace(
        metadata_of(model).options, include_top=False, pooling=None, feature_blocks=(), dynamic_size=False
    )
    return assemble(adapt(checkpoint, backbone_config(checkpoint.config)), options, policy_of(model))


def copy_back(trained: keras.Model, model: keras.Model) -> keras.Model:
    """Give `model` the weights of its working copy, with any adapters that it lacks merged in."""
    if trained is not model:
        options, arrays = metadata_of(trained).options, weights_as_they_are(trained).arrays
        if not metadata_of(model).options.lora_rank:
            arrays = merge_adapters(arrays, options.lora_scale)
        for name, variable in named_weights(model).items():
            if name in arrays:
                variable.assign(arrays[name])
        if options.stem_name:
            model.get_layer(options.stem_name).set_weights(trained.get_layer(options.stem_name).get_weights())
    return model


def copy_in(model: keras.Model, working: keras.Model) -> None:
    """Make the working copy compute what `model` does; adapters that only the copy has start again."""
    if working is not model:
        given = named_weights(model)
        for name, variable in named_weights(working).items():
            if name in given:
                variable.assign(keras.ops.copy(given[name].value))
            elif name.endswith("lora/up"):
                variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        if stem := metadata_of(working).options.stem_name:
            working.get_layer(stem).set_weights(model.get_layer(stem).get_weights())


@contextlib.contextmanager
def restoring_flags(models: Sequence[keras.Model]) -> Iterator[Callable[[], None]]:
    """Put back what is trainable, rematerialised or averaged: after the block, or on calling the result."""
    norms = [norm for model in models for norm in find_layers(model, keras.layers.BatchNormalization)]
    # Layers first, since setting a layer's flag sets its variables'.
    trainable = [(each, each.trainable) for each in (*norms, *(v for model in models for v in model.weights))]
    others: list[tuple[object, str]] = [(block, "remat") for model in models for block in blocks_of(model)]
    others += [(norm, "average_decay") for model in models for norm in norms_of(model)]
    settings = [(layer, name, getattr(layer, name)) for layer, name in others]

    def restore() -> None:
        for each, flag in trainable:
            if each.trainable != flag:
                each.trainable = flag
        for layer, name, value in settings:
            setattr(layer, name, value)

    try:
        yield restore
    finally:
        restore()
