"""A model as a command line names it: a variant and its weights, or a checkpoint."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_vit import checkpoints, loading, runtimes
from keras_vit._utils.checks import height_and_width
from keras_vit._utils.options import option
from keras_vit.checkpoints import keras_file
from keras_vit.checkpoints.sources.catalog import default_tag, find_release
from keras_vit.config import VARIANTS
from keras_vit.models import Checkpoint, metadata_of
from keras_vit.models.constructors import construct
from keras_vit.models.surgery import with_head, with_resolution
from keras_vit.training.recipes.recipe import Recipe


def variant_named(text: str) -> str | None:
    """The variant that `text` spells: ViT-B/16, as the paper writes it, is ViTB16."""
    return {name.lower(): name for name in VARIANTS}.get(re.sub(r"[-+/_]", "", text).lower())


@dataclasses.dataclass(frozen=True)
class NamedModel:
    """The fields are the flags of the same names.

    Attributes:
        default_weights: The tag to take without `weights`, if the variant's family has such a tag.
        needs_head: Whether a checkpoint is refused if its head cannot be rebuilt.
        from_text: For zero-shot, what makes the model from its source and the constructor's arguments.
    """

    model: str
    weights: str | None = None
    default_weights: str = "i21k"
    image_size: int | tuple[int, int] | None = None
    resize: str | None = None
    pixel_max: float | None = None
    key: str | None = None
    heads: int | None = None
    pooling: str | None = None
    needs_head: bool = False
    from_text: Callable[..., keras.Model] | None = None

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> NamedModel:
        return cls(**{name: values[name] for name in FIELDS if name in values})

    @property
    def variant(self) -> str | None:
        """A file of that name wins, unless it is the variant's exact name."""
        spelled = variant_named(self.model)
        return spelled if self.model == spelled or not os.path.exists(self.model) else None

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments of `checkpoints.read`."""
        return {name: x for name in ("key", "heads", "pooling") if (x := getattr(self, name)) is not None}

    def each(self) -> list[NamedModel]:
        """The models of a list such as `ViTB16,ViTB16:siglip`. A path may have a comma of its own."""
        names = [self.model] if os.path.exists(os.path.expanduser(self.model)) else self.model.split(",")
        found = []
        for name in map(str.strip, names):
            variant, _, weights = name.partition(":")
            chosen = (variant, weights) if weights and variant_named(variant) else (name, self.weights)
            found.append(dataclasses.replace(self, model=chosen[0], weights=chosen[1]))
        return found

    def open(self, recipe: Recipe | None = None, **arguments: Any) -> keras.Model:
        """The model, with the constructor's `arguments`. A variant is built as `recipe` will want it."""
        variant, model = self.variant, option("model", self.model)
        if arguments.pop("regression", False):
            if self.from_text:
                raise ValueError(f"Zero-shot gives classes; leave it or {option('regression', True)} out.")
            opened = self.open(recipe, **arguments)
            is_kept = metadata_of(opened).config.regression  # A head for these very columns.
            return opened if is_kept else with_head(opened, arguments["classes"], regression=True)
        if runtimes.format_of(self.model):
            raise ValueError(
                f"{model} is an export, which only classify, embed, predict and evaluate can run."
            )
        arguments |= {name: x for name in ("resize", "pixel_max") if (x := getattr(self, name)) is not None}
        size = (recipe.image_size if recipe and variant else None) or self.image_size
        if size and (variant or self.from_text):
            arguments["input_shape"] = (*height_and_width("image_size", size), 3)
        if self.from_text:
            if given := [*self.reading, *["weights"] * bool(self.weights and not variant)]:
                raise ValueError(f"{option(given[0])} does not go with zero-shot from {model}; drop it.")
            release = variant and self.weights and find_release(variant, self.weights).source
            return self.from_text(release or variant or self.model, **arguments)
        if variant:
            return self._of_variant(variant, recipe, arguments)
        if not os.path.exists(os.path.expanduser(self.model)) and not set(self.model) & set("/\\."):
            raise ValueError(f"{model} is neither a file nor a variant; use one of {', '.join(VARIANTS)}.")
        if self.weights:
            raise ValueError(f"{model} brings its own weights; drop {option('weights')}, or name a variant.")
        loaded = self._of_checkpoint(arguments)
        return with_resolution(loaded, size) if size else loaded

    def _of_variant(self, variant: str, recipe: Recipe | None, arguments: dict[str, Any]) -> keras.Model:
        if self.reading:
            raise ValueError(
                f"{option(min(self.reading))} is for a checkpoint; give the file itself as {option('model')}."
            )
        weights = self.weights or default_tag(variant, self.default_weights)
        if weights.lower() != "none":
            return loading.CONSTRUCTORS[variant](weights=weights, **arguments)
        # Built in its final form, because weights cannot follow every change of architecture.
        config = recipe.configure(VARIANTS[variant]) if recipe else VARIANTS[variant]
        return construct(Checkpoint(config, {}), **arguments)

    def _of_checkpoint(self, arguments: dict[str, Any]) -> keras.Model:
        try:
            source = checkpoints.read(self.model, **self.reading) if self.reading else self.model
            return loading.load_pretrained(source, **arguments)
        except checkpoints.CheckpointError:
            if self.needs_head or keras_file.find(self.model):
                raise
        # A head that cannot be rebuilt is no obstacle to a command that does not use it.
        backbone = checkpoints.read(self.model, include_top=False, **self.reading)
        return loading.load_pretrained(backbone, **arguments)


FIELDS = tuple(field.name for field in dataclasses.fields(NamedModel))


def head_for(data: Any) -> dict[str, Any]:
    """The constructor's arguments for a head on the data's classes."""
    if data.regression:
        return {"classes": data.class_names, "regression": True}
    return {"classes": data.class_names, "classifier_activation": "sigmoid" if data.multi_label else "auto"}
