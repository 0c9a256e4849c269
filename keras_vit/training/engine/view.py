"""The view of a model that trains with a recipe's dropout, precision or LoRA, and copying weights across."""

from __future__ import annotations

import dataclasses
import warnings

import keras

from keras_vit._utils.options import advice, option
from keras_vit.models import metadata_of, surgery
from keras_vit.models.adapt import adapt
from keras_vit.models.build import assemble
from keras_vit.models.graph.lookup import find_metadata, named_weights, policy_of
from keras_vit.models.weights import merge_adapters, snapshot, weights_as_they_are
from keras_vit.training.objectives.base import is_grid_backbone
from keras_vit.training.recipes.recipe import FOR_THE_RUN, Recipe


def view_for(model: keras.Model, recipe: Recipe) -> keras.Model:
    """`model` under the recipe's dropout, precision, LoRA and objective; itself if those change nothing."""
    if (metadata := find_metadata(model)) is None:
        if recipe.lora_rank or recipe.precision or any(getattr(recipe, name) for name in FOR_THE_RUN):
            raise ValueError(
                f"{model.name!r} is not a keras_vit model, so the recipe cannot set its dropout, precision "
                "or LoRA, or freeze its statistics. Build those in, and pass "
                f"{', '.join(option(x, None) for x in ('dropout_rate', 'drop_path_rate', 'precision'))}."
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
            f"{option('lora_rank', lora_rank)}, but the model has adapters of rank "
            f"{metadata.options.lora_rank}. Leave {option('lora_rank')} out to train those, or "
            + advice("call keras_vit.merge_lora first.", "merge them first with keras-vit convert.")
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
    return assemble(adapt(checkpoint, checkpoint.config.backbone()), options, policy_of(model))


def copy_back(trained: keras.Model, model: keras.Model) -> keras.Model:
    """Give `model` the weights of its view, with any adapters that it lacks merged in."""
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


def copy_in(model: keras.Model, view: keras.Model) -> None:
    """Make the view compute what `model` does; adapters that only the view has start again."""
    if view is not model:
        given = named_weights(model)
        for name, variable in named_weights(view).items():
            if name in given:
                variable.assign(keras.ops.copy(given[name].value))
            elif name.endswith("lora/up"):
                variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        if stem := metadata_of(view).options.stem_name:
            view.get_layer(stem).set_weights(model.get_layer(stem).get_weights())
